/* Attention in both directions, with the arithmetic of op_attend.c.
 *
 * A task is some queries of one sequence that share a KV head. Its thread first lays that head's
 * keys and values out as pages of its own, unless its last task has left them there.
 */
#include "op_encoder.h"

#include <string.h>

#include "prefetch.h"

enum { BUNDLE = 48, SHARE = 4 * BUNDLE, SEGMENT_PAGES = 8, ROWS_AHEAD = 8 };
static const float LOG2_E = 1.44269504f;

typedef struct {
    int row, tokens; /* the sequence */
    int kv_head;
    int first; /* among its queries for this KV head, numbered token by token */
} Share;

/* One thread's memory. */
typedef struct {
    Share held; /* whose keys and values are in the pages */
    uint8_t *pages;
    float *queries, *total, *part;
} Room;

typedef struct {
    const Kernels *kernels;
    const AttentionSpec *spec;
    const float *qkv, *rotation;
    float *out;
    const Share *shares;
    Room *rooms;
} Job;

/* Head `head` of a row, normed, turned and scaled, in `out` unless it needs none of that. */
static const float *placed(const Job *job, int row, int head, Norm norm, int rotary, float scale,
                           float *restrict out) {
    int dim = job->spec->layout.dim;
    const float *x = job->qkv + ((size_t)row * qkv_heads(job->spec) + head) * dim;
    if (!norm.weight && !rotary && scale == 1) return x;
    if (norm.weight) job->kernels->rms_norm(x, norm.weight, norm.eps, dim, out);
    else if (rotary) memcpy(out, x, sizeof(float) * dim);
    if (rotary)
        job->kernels->attention.rotate(out, job->rotation + (size_t)row * rotary, rotary, scale);
    if (norm.weight || rotary)
        for (int i = rotary; i < dim; i++) out[i] *= scale;
    else
        for (int i = 0; i < dim; i++) out[i] = x[i] * scale;
    return out;
}

/* A head's rows lie too far apart for the processor to see them coming. */
ALWAYS_INLINE void prefetch_head(const Job *job, int row, int head) {
    int dim = job->spec->layout.dim;
    const uint8_t *first = (const uint8_t *)job->qkv;
    size_t at = sizeof(float) * ((size_t)row * qkv_heads(job->spec) + head) * dim;
    for (int i = 0; i < 4 * dim + 64; i += 64) prefetch(first, at + i, 1);
}

static void fill_pages(const Job *job, Share share, Room *room) {
    const AttentionSpec *spec = job->spec;
    const HeadLayout *l = &spec->layout;
    for (int t = 0, head = spec->heads + share.kv_head; t < share.tokens; t++) {
        int ahead = share.row + (t + ROWS_AHEAD) % share.tokens,
            next = t + ROWS_AHEAD >= share.tokens;
        prefetch_head(job, ahead, head + next);
        prefetch_head(job, ahead, head + next + spec->kv_heads);
        if (t < BUNDLE)
            prefetch_head(job, share.row + t, share.kv_head * spec->heads / spec->kv_heads);
        uint8_t *page = room->pages + t / PAGE_TOKENS * l->bytes;
        float *keys = (float *)page + t % PAGE_TOKENS;
        float *value = (float *)(page + l->values) + t % PAGE_TOKENS * l->padded;
        const float *x =
            placed(job, share.row + t, head, spec->k_norm, spec->rotary, 1, room->queries);
        for (int i = 0; i < l->dim; i++) keys[i * PAGE_TOKENS] = x[i];
        x = placed(job, share.row + t, head + spec->kv_heads, spec->v_norm, 0, 1, value);
        if (x != value) memcpy(value, x, sizeof(float) * l->dim);
    }
    room->held = share;
}

static void attend_bundle(const Job *job, Share share, int count, const Room *room) {
    const AttentionSpec *spec = job->spec;
    const HeadLayout *l = &spec->layout;
    const AttentionKernels *kernels = &job->kernels->attention;
    int group = spec->heads / spec->kv_heads, stride = l->padded + SOFTMAX_EXTRA;
    int pages = ceil_div(share.tokens, PAGE_TOKENS);
    Query queries[BUNDLE];
    float *outputs[BUNDLE];
    for (int i = 0; i < count; i++) {
        int row = share.row + (share.first + i) / group;
        int head = share.kv_head * group + (share.first + i) % group;
        queries[i] = (Query){placed(job, row, head, spec->q_norm, spec->rotary,
                                    spec->scale * LOG2_E, room->queries + i * l->padded),
                             0, share.tokens - 1};
        outputs[i] = job->out + ((size_t)row * spec->heads + head) * l->dim;
        for (int n = 0; n < 4 * l->dim; n += 64) prefetch((const uint8_t *)outputs[i], n, 1);
        if (pages > 1) prefetch_head(job, row + BUNDLE / group, head);
    }
    for (int first = 0; first < pages; first += SEGMENT_PAGES) {
        float *softmaxes = first ? room->part : room->total; /* a merge with nothing is a copy */
        memset(softmaxes, 0, sizeof(float) * count * stride);
        for (int i = 0; i < count; i++) softmaxes[i * stride + l->padded + 16] = -1e30f;
        for (int p = first; p < least(first + SEGMENT_PAGES, pages); p++) {
            const uint8_t *page = room->pages + p * l->bytes;
            PageView view = {p * PAGE_TOKENS, page, page, room->pages + (p + 1) % pages * l->bytes,
                             0};
            kernels->attend_page(l, &view, queries, count, softmaxes);
        }
        for (int i = 0; first && i < count; i++)
            kernels->merge_softmax(l->padded, room->total + i * stride, softmaxes + i * stride);
    }
    for (int i = 0; i < count; i++)
        kernels->finish_softmax(l, room->total + i * stride, NULL, outputs[i]);
}

static void attend_share(void *argument, int index, int thread) {
    const Job *job = argument;
    Share share = job->shares[index];
    Room *room = &job->rooms[thread];
    if (room->held.row != share.row || room->held.kv_head != share.kv_head)
        fill_pages(job, share, room);
    int end = least(share.first + SHARE, share.tokens * (job->spec->heads / job->spec->kv_heads));
    for (; share.first < end; share.first += BUNDLE)
        attend_bundle(job, share, least(BUNDLE, end - share.first), room);
}

bool op_attend_both_ways(Context *context, const AttentionSpec *spec, const float *qkv,
                         const float *rotation, const int32_t *lengths, int count, float *out) {
    const HeadLayout *l = &spec->layout;
    int group = spec->heads / spec->kv_heads, longest = 0, tasks = 0;
    for (int i = 0; i < count; i++) {
        longest = most(longest, lengths[i]);
        tasks += spec->kv_heads * ceil_div(lengths[i] * group, SHARE);
    }
    size_t pages = ceil_div(longest, PAGE_TOKENS) * l->bytes, threads = (size_t)context->threads;
    size_t floats = (size_t)BUNDLE * (l->padded + SOFTMAX_EXTRA);
    size_t sizes[] = {sizeof(Share) * tasks, sizeof(Room) * threads, pages * threads,
                      sizeof(float) * 3 * floats * threads};
    void *parts[4];
    if (!context_scratch(context, 4, sizes, parts)) return false;
    Job job = {context->kernels, spec, qkv, rotation, out, parts[0], parts[1]};
    memset(parts[2], 0, sizes[2]); /* unused slots are multiplied too, and must not be subnormal */
    for (size_t t = 0; t < threads; t++) {
        float *own = (float *)parts[3] + 3 * floats * t;
        job.rooms[t] = (Room){
            {.row = -1}, (uint8_t *)parts[2] + pages * t, own, own + floats, own + 2 * floats};
    }
    Share *next = parts[0];
    for (int i = 0, row = 0; i < count; row += lengths[i++])
        for (int h = 0; h < spec->kv_heads; h++)
            for (int first = 0; first < lengths[i] * group; first += SHARE)
                *next++ = (Share){row, lengths[i], h, first};
    pool_run(context->pool, tasks, attend_share, &job);
    return true;
}

typedef struct {
    const float *x;
    size_t width;
    float low, high, *out;
} Clamping;

static void clamp_row(void *argument, int row, __attribute__((unused)) int thread) {
    Clamping job = *(const Clamping *)argument;
    for (size_t i = row * job.width; i < (row + 1) * job.width; i++) {
        float above = job.low > job.x[i] ? job.low : job.x[i];
        job.out[i] = job.high < above ? job.high : above;
    }
}

void op_clamp(Context *context, const float *x, int tokens, int width, float low, float high,
              float *out) {
    pool_run(context->pool, tokens, clamp_row, &(Clamping){x, (size_t)width, low, high, out});
}
