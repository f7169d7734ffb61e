/* The module's attention functions. */
#include "module.h"
#include "op_index.h"

static bool parse_spec(Borrowed *borrowed, PyObject *object, AttentionSpec *spec) {
    static const char *const names[] = {
        [CACHE_F32] = "f32", [CACHE_F16] = "f16", [CACHE_Q8_0] = "q8_0"};
    const char *name;
    PyObject *q_norm, *k_norm, *v_norm, *sinks;
    int dim, gated, latent, sparse, type = 0;
    if (!PyArg_ParseTuple(object, "iiifisOOOpiOfpppi", &spec->heads, &spec->kv_heads, &dim,
                          &spec->scale, &spec->window, &name, &q_norm, &k_norm, &sinks, &gated,
                          &latent, &v_norm, &spec->soft_cap, &spec->reads_only, &spec->query_scales,
                          &sparse, &spec->rate))
        return false;
    while (type <= CACHE_Q8_0 && strcmp(names[type], name)) type++;
    if (!require(type <= CACHE_Q8_0 && spec->window >= 0 &&
                     least(spec->heads, spec->kv_heads) > 0 && spec->heads % spec->kv_heads == 0 &&
                     latent >= 0 && dim > 0 && dim >= latent && (dim % 2 == 0 || dim == latent) &&
                     spec->rate > 0 && spec->rate <= 4096 && (spec->rate == 1 || !spec->window) &&
                     most(spec->heads, dim) <= 4096 && spec->soft_cap >= 0 &&
                     !(latent && (gated || v_norm != Py_None)),
                 "this attention shape is not supported"))
        return false;
    spec->layout = head_layout((CacheType)type, dim, latent);
    spec->layout.sparse = sparse;
    spec->gated = gated;
    spec->sinks = sinks == Py_None ? NULL : borrow(borrowed, sinks, spec->heads, 0);
    spec->q_norm = borrow_norm(borrowed, q_norm, spec->layout.value_dim);
    spec->k_norm = borrow_norm(borrowed, k_norm, spec->layout.value_dim);
    spec->v_norm = borrow_norm(borrowed, v_norm, spec->layout.value_dim);
    return !PyErr_Occurred();
}

/* A page is a bytearray, with room to start at a multiple of 64. */
static Py_ssize_t page_size(const AttentionSpec *spec) {
    return (Py_ssize_t)spec->layout.bytes * spec->kv_heads + 63;
}

FUNCTION(page_bytes) {
    PyObject *object;
    AttentionSpec spec;
    Borrowed borrowed = {.count = 0};
    bool parsed = PyArg_ParseTuple(args, "O", &object) && parse_spec(&borrowed, object, &spec);
    Py_XDECREF(finish(&borrowed, true));
    return parsed ? PyLong_FromSsize_t(page_size(&spec)) : NULL;
}

static bool parse_run(PyObject *object, const AttentionSpec *spec, Run *run) {
    PyObject *pages;
    if (!PyArg_ParseTuple(object, "O!ii", &PyList_Type, &pages, &run->start, &run->tokens) ||
        !require(run->start >= 0 && run->tokens > 0 && run->start <= MAX_SIZE - run->tokens,
                 "a run is out of range"))
        return false;
    int count = ceil_div(run->start + run->tokens, spec->rate * PAGE_TOKENS);
    if (!require(count <= PyList_Size(pages), "a run has too few pages")) return false;
    run->skipped = first_seen(spec, run->start) / PAGE_TOKENS;
    count -= run->skipped;
    if (!(run->pages = PyMem_Malloc(sizeof *run->pages * count))) return PyErr_NoMemory();
    for (int i = 0; i < count; i++) {
        PyObject *page = PyList_GetItem(pages, run->skipped + i);
        if (!require(PyByteArray_CheckExact(page) && PyByteArray_Size(page) == page_size(spec),
                     "a page has the wrong size or type"))
            return false;
        uint8_t *start = (uint8_t *)PyByteArray_AsString(page);
        run->pages[i] = start + -(uintptr_t)start % 64;
    }
    return true;
}

/* How each call on pages starts. The second pool, if there is one, holds entries. */
typedef struct {
    Call call;
    AttentionSpec spec;
    Run *runs[2];
    int count, tokens, entry_rate;
} Paged;

static bool bind_runs(Call *call) {
    Paged *a = (Paged *)call;
    Py_ssize_t count = PyList_Size(call->runs[0]);
    if (!require(count >= 0 && count <= a->tokens, "an array has the wrong size or type"))
        return false;
    a->count = (int)count;
    AttentionSpec spec = a->spec;
    for (int n = 0; n < 2 && call->runs[n]; n++, spec.window = 0, spec.rate = a->entry_rate) {
        Run *runs = a->runs[n] = PyMem_Calloc((size_t)count, sizeof *runs);
        Py_ssize_t tokens = 0;
        if (!runs) return PyErr_NoMemory();
        if (!require(PyList_Size(call->runs[n]) == count, "the two pools' runs differ"))
            return false;
        for (int i = 0; i < count; tokens += runs[i++].tokens)
            if (!parse_run(PyList_GetItem(call->runs[n], i), &spec, &runs[i]) ||
                !require(runs[i].start == a->runs[0][i].start &&
                             runs[i].tokens == a->runs[0][i].tokens,
                         "the two pools' runs differ"))
                return false;
        if (!require(tokens == a->tokens, "an array has the wrong size or type")) return false;
    }
    return true;
}

static void unbind_runs(Call *call) {
    Paged *a = (Paged *)call;
    for (int n = 0; n < 2; a->runs[n++] = NULL) {
        for (int i = 0; a->runs[n] && i < a->count; i++) PyMem_Free(a->runs[n][i].pages);
        PyMem_Free(a->runs[n]);
    }
}

/* Takes in the spec and the runs. If it succeeds, the call must be submitted. */
static bool begin_paged(Paged *a, Borrowed *borrowed, PyObject *spec, PyObject *rows) {
    if (!parse_spec(borrowed, spec, &a->spec)) return false;
    a->tokens = token_count(rows);
    a->call.bind = bind_runs, a->call.unbind = unbind_runs;
    if (!PyErr_Occurred()) bind_runs(&a->call);
    return true;
}

struct attend {
    Paged p;
    float *qkv, *out;
    const float *rotation, *ahead;
    const int32_t *chosen;
    int most;
};
RUNS(attend,
     op_attend(c, &a->p.spec, a->qkv, a->rotation, a->p.runs[0], a->p.count,
               (Sight){a->chosen, a->most, a->p.runs[1], a->p.entry_rate, a->ahead}, a->out))

FUNCTION(attend) {
    Context *c;
    PyObject *qkv, *object, *rotation, *chosen, *entries, *out, *ahead = Py_None;
    int rotary;
    struct attend a = {.p.call = CALL_OF(attend)};
    if (!PyArg_ParseTuple(args, "O&OOOiO!OiOiO|O", as_context, &c, &qkv, &object, &rotation,
                          &rotary, &PyList_Type, &a.p.call.runs[0], &chosen, &a.most, &entries,
                          &a.p.entry_rate, &out, &ahead) ||
        !require(a.p.entry_rate > 0 && a.p.entry_rate <= 4096 && a.most > 0 && a.most <= MAX_SIZE,
                 "this choice is not supported"))
        return NULL;
    if (entries != Py_None) a.p.call.runs[1] = entries;
    Borrowed borrowed = {.count = 0};
    if (!begin_paged(&a.p, &borrowed, object, qkv)) return finish(&borrowed, false);
    AttentionSpec *spec = &a.p.spec;
    const HeadLayout *layout = &spec->layout;
    int room = layout->dim - (layout->latent ? layout->value_dim : 0);
    require(rotary >= 0 && rotary <= room && rotary % 2 == 0, "the rotation does not fit a head");
    require(spec->rate == 1 && (chosen == Py_None || entries != Py_None || !spec->window),
            "this attention shape is not supported");
    spec->rotary = rotary;
    Py_ssize_t tokens = a.p.tokens, turns = (Py_ssize_t)rotary + spec->query_scales;
    a.qkv = borrow(&borrowed, qkv, tokens * qkv_heads(spec) * layout->dim, PyBUF_WRITABLE);
    a.rotation = turns ? borrow(&borrowed, rotation, tokens * turns, 0) : NULL;
    a.chosen =
        chosen == Py_None ? NULL : (void *)borrow(&borrowed, chosen, tokens * (1 + a.most), 0);
    a.ahead = ahead == Py_None ? NULL : borrow(&borrowed, ahead, tokens, 0);
    a.out = borrow(&borrowed, out, tokens * spec->heads * layout->value_dim, PyBUF_WRITABLE);
    return submit(c, &a.p.call, args, &borrowed);
}

static void require_keys(const AttentionSpec *spec) {
    require(spec->layout.latent && spec->kv_heads == 1,
            "this pool holds more than one key for a position");
}

struct store {
    Paged p;
    const float *keys;
    Pooling pooling;
    float *out; /* NULL unless it also compresses */
};

static bool store_and_compress(Context *c, const struct store *a) {
    op_store(c, &a->p.spec, a->keys, a->p.runs[0], a->p.tokens);
    if (a->out) op_compress(c, &a->p.spec, a->pooling, a->p.runs[0], a->p.tokens, a->out);
    return true;
}
RUNS(store, store_and_compress(c, a))

FUNCTION(store) {
    Context *c;
    PyObject *keys, *object, *bias, *out = Py_None;
    struct store a = {.p.call = CALL_OF(store)};
    Pooling *pooling = &a.pooling;
    if (!PyArg_ParseTuple(args, "O&OOO!|(iOp)O", as_context, &c, &keys, &object, &PyList_Type,
                          &a.p.call.runs[0], &pooling->rate, &bias, &pooling->overlaps, &out))
        return NULL;
    Borrowed borrowed = {.count = 0};
    if (!begin_paged(&a.p, &borrowed, object, keys)) return finish(&borrowed, false);
    const AttentionSpec *spec = &a.p.spec;
    Py_ssize_t tokens = a.p.tokens, dim = spec->layout.dim, rate = pooling->rate;
    require_keys(spec);
    a.keys = borrow(&borrowed, keys, tokens * dim, 0);
    if (out != Py_None) {
        require(spec->layout.sparse && spec->layout.type == CACHE_F32 && rate > 0 &&
                    spec->window == rate * (1 + pooling->overlaps) &&
                    (bias == Py_None ? !pooling->overlaps : dim % (2 << pooling->overlaps) == 0),
                "this pooling is not supported");
        pooling->bias = bias == Py_None ? NULL : borrow(&borrowed, bias, rate * dim / 2, 0);
        a.out = borrow(&borrowed, out, tokens * pooled_width(*pooling, (int)dim), PyBUF_WRITABLE);
    }
    return submit(c, &a.p.call, args, &borrowed);
}

struct choose {
    Paged p;
    const float *q, *weights;
    Choice choice;
    int32_t *out;
};
RUNS(choose,
     op_choose(c, &a->p.spec, a->q, a->weights, a->choice, a->p.runs[0], a->p.tokens, a->out))

FUNCTION(choose) {
    Context *c;
    PyObject *q, *weights, *object, *out;
    struct choose a = {.p.call = CALL_OF(choose)};
    if (!PyArg_ParseTuple(args, "O&OOOO!(ip)O", as_context, &c, &q, &weights, &object, &PyList_Type,
                          &a.p.call.runs[0], &a.choice.entries, &a.choice.as_positions, &out))
        return NULL;
    Borrowed borrowed = {.count = 0};
    if (!begin_paged(&a.p, &borrowed, object, q)) return finish(&borrowed, false);
    const AttentionSpec *spec = &a.p.spec;
    Py_ssize_t tokens = a.p.tokens, width = most_chosen(a.choice, spec->rate);
    require_keys(spec);
    require(a.choice.entries > 0 && width <= MAX_SIZE && !spec->window && !spec->layout.sparse,
            "this choice is not supported");
    a.q = borrow(&borrowed, q, tokens * spec->heads * spec->layout.dim, 0);
    a.weights = weights == Py_None ? NULL : borrow(&borrowed, weights, tokens * spec->heads, 0);
    a.out = (void *)borrow(&borrowed, out, tokens * (1 + width), PyBUF_WRITABLE);
    return submit(c, &a.p.call, args, &borrowed);
}

struct linear_by_head {
    Call call;
    const Matrix *matrix;
    const float *x, *last;
    float *out;
    int tokens, heads, carried;
};
RUNS(linear_by_head,
     op_linear_by_head(c, a->x, a->tokens, a->matrix, a->heads, a->carried, a->last, a->out))

FUNCTION(linear_by_head) {
    Context *c;
    PyObject *x, *last, *out;
    struct linear_by_head a = {.call = CALL_OF(linear_by_head)};
    if (!PyArg_ParseTuple(args, "O&OO&iiOO", as_context, &c, &x, as_matrix, &a.matrix, &a.heads,
                          &a.carried, &last, &out) ||
        !require(a.heads > 0 && a.matrix->rows % a.heads == 0 && a.carried >= 0 &&
                     most(a.heads, a.carried) <= 8192,
                 "the heads do not fit the matrix"))
        return NULL;
    Borrowed borrowed = {.count = 0};
    Py_ssize_t tokens = a.tokens = token_count(x), each = a.matrix->rows / a.heads + a.carried;
    a.x = borrow(&borrowed, x, tokens * a.heads * (a.matrix->columns + a.carried), 0);
    a.last = last == Py_None ? NULL : borrow(&borrowed, last, tokens * each, 0);
    a.out = borrow(&borrowed, out, tokens * (a.heads + (last != Py_None)) * each, PyBUF_WRITABLE);
    return submit(c, &a.call, args, &borrowed);
}

PyMethodDef attention_functions[] = {ROW(page_bytes), ROW(attend),         ROW(store),
                                     ROW(choose),     ROW(linear_by_head), {NULL, NULL, 0, NULL}};
