/* Rope, the cache write and attention.
 *
 * A bundle is some consecutive queries of one run that share a KV head, and so share each page
 * that is read. Positions fall into fixed segments, each with a softmax of its own, and those are
 * merged in order. A task is a bundle. With too few bundles for the threads it is one segment of
 * a bundle instead, and with still too few the bundles are smaller. The arithmetic is the same.
 *
 * In a sparse layer each token has its own list of what it sees, so a bundle stays within a token,
 * and places in that list stand for positions.
 */
#include <stdatomic.h>
#include <string.h>

#include "op_attend.h"

enum { BUNDLE = 48, SEGMENT_PAGES = 8, SEGMENT = SEGMENT_PAGES * PAGE_TOKENS };
static const float LOG2_E = 1.44269504f;

typedef struct {
    const Run *run;
    int row; /* of the run's first token in the batch */
    int kv_head;
    int first, count; /* among the run's queries for this KV head, numbered token by token */
    atomic_int ended; /* segments, where those are tasks */
} Bundle;

typedef struct {
    Context *context;
    const AttentionSpec *spec;
    float *qkv, *out;
    const float *rotation;
    const Run *runs;
    Sight sight;
    Bundle *bundles;
    int segments;     /* the most that a bundle sees */
    size_t room;      /* floats in the softmaxes of the largest bundle */
    float *softmaxes; /* for each thread, a total and a part */
    float *parts;     /* for each bundle and segment, where segments are tasks */
    uint8_t *values;  /* for each thread, those of a latent page, and then gathered keys */
} Job;

HeadLayout head_layout(CacheType type, int dim, int latent) {
    HeadLayout l = {.type = type,
                    .latent = latent > 0,
                    .dim = dim,
                    .blocks = ceil_div(dim, BLOCK),
                    .value_dim = latent ? latent : dim};
    l.padded = round_up(l.value_dim, 16);
    size_t keys = (size_t)PAGE_TOKENS * round_up(dim, 16) * cache_bytes(type);
    size_t scales = type == CACHE_Q8_0 ? sizeof(float) * PAGE_TOKENS * l.blocks : 0;
    l.values = latent ? 0 : keys;
    l.key_scales = l.values + keys;
    l.value_scales = l.key_scales + (latent ? 0 : scales);
    l.bytes = l.value_scales + scales;
    return l;
}

/* Heads are numbered queries first, then keys, then values. A query's gate follows it. */
static float *qkv_head(const Job *job, int row, int head) {
    const AttentionSpec *spec = job->spec;
    if (spec->gated) head += least(head, spec->heads);
    return job->qkv + ((size_t)row * qkv_heads(spec) + head) * spec->layout.dim;
}

static uint8_t *cached_head(const Job *job, const Run *run, int page, int kv_head) {
    return run->pages[page - run->skipped] + kv_head * job->spec->layout.bytes;
}

static void place_token(void *argument, int row, __attribute__((unused)) int thread) {
    const Job *job = argument;
    const AttentionSpec *spec = job->spec;
    const HeadLayout *layout = &spec->layout;
    const Kernels *kernels = job->context->kernels;
    int position, unturned = layout->latent ? layout->value_dim : 0;
    const Run *run = run_of_row(job->runs, row, &position);
    const float *rotation = job->rotation;
    if (rotation) rotation += (size_t)row * (spec->rotary + spec->query_scales);
    float query_scale = spec->scale * LOG2_E * (spec->query_scales ? rotation[spec->rotary] : 1);
    for (int h = 0; h < spec->heads + (spec->reads_only ? 0 : spec->kv_heads); h++) {
        bool query = h < spec->heads;
        float *head = qkv_head(job, row, h), scale = query ? query_scale : 1;
        Norm norm = query ? spec->q_norm : spec->k_norm;
        if (norm.weight) kernels->rms_norm(head, norm.weight, norm.eps, layout->value_dim, head);
        for (int i = 0; i < unturned; i++) head[i] *= scale;
        if (spec->rotary) kernels->attention.rotate(head + unturned, rotation, spec->rotary, scale);
        for (int i = unturned + spec->rotary; i < layout->dim; i++) head[i] *= scale;
        if (query) continue;
        float *value = qkv_head(job, row, h + spec->kv_heads);
        if (spec->v_norm.weight)
            kernels->rms_norm(value, spec->v_norm.weight, spec->v_norm.eps, layout->dim, value);
        kernels->attention.cache_write(
            layout, cached_head(job, run, position / PAGE_TOKENS, h - spec->heads),
            position % PAGE_TOKENS, head, value);
    }
}

/* A token's list: `own` positions from `first` on, and then `more` of the `among` that lie in the
 * entries' pool, or else in its own. */
typedef struct {
    int first, own, more, among;
    const int32_t *chosen; /* or NULL for all */
} List;

static List list_of(const Job *job, int row, int position) {
    Sight sight = job->sight;
    List list = {.first = first_seen(job->spec, position)};
    list.own = sight.chosen && !sight.entries ? 0 : position + 1 - list.first;
    list.more = list.among = sight.entries  ? (position + 1) / sight.rate
                             : sight.chosen ? position + 1
                                            : 0;
    if (!sight.chosen) return list;
    list.chosen = sight.chosen + (size_t)row * (1 + sight.most) + 1;
    list.more = most(least(list.chosen[-1], least(sight.most, list.among)), !list.own);
    return list;
}

static int list_length(const Job *job, int row, int position) {
    List list = list_of(job, row, position);
    return list.own + list.more;
}

/* Page `page` of the list of a bundle's token. Its last position fills what is left. */
static PageView gather(const Job *job, const Bundle *bundle, int page, int thread) {
    const AttentionSpec *spec = job->spec;
    const Run *run = bundle->run;
    const Run *other = job->sight.entries ? job->sight.entries + (run - job->runs) : run;
    int token = bundle->first / (spec->heads / spec->kv_heads);
    List list = list_of(job, bundle->row + token, run->start + token);
    Place places[PAGE_TOKENS];
    for (int slot = 0; slot < PAGE_TOKENS; slot++) {
        int i = least(page * PAGE_TOKENS + slot, list.own + list.more - 1) - list.own;
        int at = i < 0         ? list.first + list.own + i
                 : list.chosen ? most(least(list.chosen[i], list.among - 1), 0)
                               : i;
        places[slot] =
            (Place){cached_head(job, i < 0 ? run : other, at / PAGE_TOKENS, bundle->kv_head),
                    at % PAGE_TOKENS};
    }
    uint8_t *values = job->values + 2 * thread * spec->layout.bytes,
            *keys = values + spec->layout.bytes;
    job->context->kernels->attention.gather_page(&spec->layout, places, keys, values);
    return (PageView){page * PAGE_TOKENS, keys, values, keys, spec->soft_cap * LOG2_E};
}

static int query_head(const AttentionSpec *spec, const Bundle *bundle, int i) {
    int group = spec->heads / spec->kv_heads;
    return bundle->kv_head * group + (bundle->first + i) % group;
}

static void list_queries(const Job *job, const Bundle *bundle, Query queries[], float *outputs[]) {
    const AttentionSpec *spec = job->spec;
    int group = spec->heads / spec->kv_heads;
    for (int i = 0; i < bundle->count; i++) {
        int token = (bundle->first + i) / group, position = bundle->run->start + token;
        int row = bundle->row + token, head = query_head(spec, bundle, i);
        queries[i] = (Query){qkv_head(job, row, head), first_seen(spec, position), position};
        if (job->sight.ahead) {
            float ahead = job->sight.ahead[row];
            int left = bundle->run->tokens - 1 - token;
            queries[i].last += ahead >= left ? left : ahead > 0 ? (int)ahead : 0;
        }
        if (spec->layout.sparse)
            queries[i].first = 0, queries[i].last = list_length(job, row, position) - 1;
        outputs[i] = job->out + ((size_t)row * spec->heads + head) * spec->layout.value_dim;
    }
}

static void clear_softmaxes(int padded, int count, float *softmaxes) {
    memset(softmaxes, 0, sizeof(float) * count * (padded + SOFTMAX_EXTRA));
    for (int i = 0; i < count; i++) softmaxes[i * (padded + SOFTMAX_EXTRA) + padded + 16] = -1e30f;
}

static void attend_segment(const Job *job, const Bundle *bundle, const Query queries[], int segment,
                           int thread, float *softmaxes) {
    const HeadLayout *layout = &job->spec->layout;
    const AttentionKernels *kernels = &job->context->kernels->attention;
    const Run *run = bundle->run;
    int last = queries[bundle->count - 1].last / PAGE_TOKENS;
    int end = least(last + 1, (segment + 1) * SEGMENT_PAGES);
    clear_softmaxes(layout->padded, bundle->count, softmaxes);
    for (int p = most(queries[0].first / PAGE_TOKENS, segment * SEGMENT_PAGES); p < end; p++) {
        if (layout->sparse) {
            PageView page = gather(job, bundle, p, thread);
            kernels->attend_page(layout, &page, queries, bundle->count, softmaxes);
            continue;
        }
        /* After the last page, the next task is most likely the next KV head's first. */
        const uint8_t *next = p < last ? cached_head(job, run, p + 1, bundle->kv_head)
                                       : cached_head(job, run, run->skipped, bundle->kv_head + 1);
        const uint8_t *head = cached_head(job, run, p, bundle->kv_head);
        PageView page = {p * PAGE_TOKENS, head, head, next, job->spec->soft_cap * LOG2_E};
        if (layout->latent) {
            uint8_t *values = job->values + 2 * thread * layout->bytes;
            kernels->latent_values(layout, head, values);
            page.values = values;
        }
        kernels->attend_page(layout, &page, queries, bundle->count, softmaxes);
    }
}

static void bundle_task(void *argument, int index, int thread) {
    const Job *job = argument;
    const Kernels *kernels = job->context->kernels;
    const HeadLayout *layout = &job->spec->layout;
    const Bundle *bundle = &job->bundles[index];
    Query queries[BUNDLE];
    float *outputs[BUNDLE], *total = job->softmaxes + 2 * thread * job->room;
    int stride = layout->padded + SOFTMAX_EXTRA, count = bundle->count;
    list_queries(job, bundle, queries, outputs);
    clear_softmaxes(layout->padded, count, total);
    /* A sink is a first score, with a value of zeros. */
    for (int i = 0; job->spec->sinks && i < count; i++) {
        float *weights = total + i * stride + layout->padded;
        weights[0] = 1;
        weights[16] = job->spec->sinks[query_head(job->spec, bundle, i)] * LOG2_E;
    }
    int first = queries[0].first / SEGMENT, last = queries[count - 1].last / SEGMENT;
    for (int segment = first; segment <= last; segment++) {
        float *part = total + job->room;
        if (job->parts)
            part = job->parts + ((size_t)index * job->segments + segment - first) * job->room;
        else attend_segment(job, bundle, queries, segment, thread, part);
        for (int i = 0; i < count; i++)
            kernels->attention.merge_softmax(layout->padded, total + i * stride, part + i * stride);
    }
    for (int i = 0; i < count; i++)
        kernels->attention.finish_softmax(layout, total + i * stride,
                                          job->spec->gated ? queries[i].values + layout->dim : NULL,
                                          outputs[i]);
}

/* The thread that ends a bundle's last segment merges them all, which saves a barrier. */
static void segment_task(void *argument, int index, int thread) {
    const Job *job = argument;
    Bundle *bundle = &job->bundles[index / job->segments];
    Query queries[BUNDLE];
    float *outputs[BUNDLE];
    list_queries(job, bundle, queries, outputs);
    int segment = queries[0].first / SEGMENT + index % job->segments;
    attend_segment(job, bundle, queries, segment, thread, job->parts + index * job->room);
    if (++bundle->ended == job->segments) bundle_task(argument, index / job->segments, thread);
}

/* The queries of a run that may share a bundle. */
static int sharing(const AttentionSpec *spec, const Run *run) {
    return (spec->layout.sparse ? 1 : run->tokens) * (spec->heads / spec->kv_heads);
}

static int count_bundles(const AttentionSpec *spec, const Run *runs, int count, int size) {
    int bundles = 0;
    for (const Run *run = runs; run < runs + count; run++)
        bundles += spec->kv_heads * (spec->layout.sparse ? run->tokens : 1) *
                   ceil_div(sharing(spec, run), size);
    return bundles;
}

bool op_attend(Context *context, const AttentionSpec *spec, float *qkv, const float *rotation,
               const Run *runs, int count, Sight sight, float *out) {
    Job job = {.context = context,
               .spec = spec,
               .qkv = qkv,
               .out = out,
               .rotation = rotation,
               .runs = runs,
               .sight = sight};
    int group = spec->heads / spec->kv_heads, tokens = 0, largest = 0;
    for (const Run *run = runs; run < runs + count; run++) {
        int last = (run->start + run->tokens - 1) / SEGMENT;
        if (!spec->layout.sparse)
            job.segments = most(job.segments, last - first_seen(spec, run->start) / SEGMENT + 1);
        for (int t = 0; spec->layout.sparse && t < run->tokens; t++)
            job.segments = most(job.segments,
                                ceil_div(list_length(&job, tokens + t, run->start + t), SEGMENT));
        tokens += run->tokens;
        largest = most(largest, least(sharing(spec, run), BUNDLE));
    }
    while (largest > 1 &&
           count_bundles(spec, runs, count, largest) * job.segments < context->threads)
        largest = ceil_div(largest, 2);
    int bundles = count_bundles(spec, runs, count, most(largest, 1));
    bool by_segment = context->threads > 1 && bundles < 4 * context->threads && job.segments > 1;
    job.room = (size_t)largest * (spec->layout.padded + SOFTMAX_EXTRA);
    size_t sizes[] = {
        sizeof(Bundle) * bundles, sizeof(float) * job.room * 2 * context->threads,
        by_segment ? sizeof(float) * job.room * bundles * job.segments : 0,
        spec->layout.latent || spec->layout.sparse ? 2 * spec->layout.bytes * context->threads : 0};
    void *parts[4];
    if (!context_scratch(context, 4, sizes, parts)) return false;
    job.bundles = parts[0];
    job.softmaxes = parts[1];
    job.parts = by_segment ? parts[2] : NULL;
    job.values = parts[3];

    Bundle *next = job.bundles;
    for (int r = 0, row = 0; r < count; row += runs[r++].tokens)
        for (int h = 0, each = sharing(spec, &runs[r]); h < spec->kv_heads; h++)
            for (int first = 0, size; first < runs[r].tokens * group; first += size) {
                size = least(largest, each - first % each);
                *next++ = (Bundle){&runs[r], row, h, first, size, 0};
            }

    pool_run(context->pool, tokens, place_token, &job);
    if (by_segment) pool_run(context->pool, bundles * job.segments, segment_task, &job);
    else pool_run(context->pool, bundles, bundle_task, &job);
    return true;
}
