/* The module's attention functions. */
#include "module.h"
#include "op_attend.h"

static bool parse_spec(Borrowed *borrowed, PyObject *object, AttentionSpec *spec) {
    static const char *const names[] = {
        [CACHE_F32] = "f32", [CACHE_F16] = "f16", [CACHE_Q8_0] = "q8_0"};
    const char *name;
    PyObject *q_norm, *k_norm, *v_norm, *sinks;
    int dim, gated, latent, type = 0;
    if (!PyArg_ParseTuple(object, "iiifisOOOpiOfpp", &spec->heads, &spec->kv_heads, &dim,
                          &spec->scale, &spec->window, &name, &q_norm, &k_norm, &sinks, &gated,
                          &latent, &v_norm, &spec->soft_cap, &spec->reads_only,
                          &spec->query_scales))
        return false;
    while (type <= CACHE_Q8_0 && strcmp(names[type], name)) type++;
    if (!require(type <= CACHE_Q8_0 && spec->window >= 0 &&
                     least(spec->heads, spec->kv_heads) > 0 && spec->heads % spec->kv_heads == 0 &&
                     latent >= 0 && dim > latent && dim % 2 == 0 &&
                     most(spec->heads, dim) <= 4096 && spec->soft_cap >= 0 &&
                     !(latent && (gated || v_norm != Py_None)),
                 "this attention shape is not supported"))
        return false;
    spec->layout = head_layout((CacheType)type, dim, latent);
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
    int count = ceil_div(run->start + run->tokens, PAGE_TOKENS);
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

struct attend {
    Call call;
    AttentionSpec spec;
    float *qkv, *out;
    const float *rotation;
    Run *runs;
    int count, tokens;
};
RUNS(attend, op_attend(c, &a->spec, a->qkv, a->rotation, a->runs, a->count, a->out))

static bool bind_runs(Call *call) {
    struct attend *a = (struct attend *)call;
    Py_ssize_t count = PyList_Size(call->runs), tokens = 0;
    if (!require(count >= 0 && count <= a->tokens, "an array has the wrong size or type"))
        return false;
    if (!(a->runs = PyMem_Calloc((size_t)count, sizeof *a->runs))) return PyErr_NoMemory();
    a->count = (int)count;
    for (int i = 0; i < count; tokens += a->runs[i++].tokens)
        if (!parse_run(PyList_GetItem(call->runs, i), &a->spec, &a->runs[i])) return false;
    return require(tokens == a->tokens, "an array has the wrong size or type");
}

static void unbind_runs(Call *call) {
    struct attend *a = (struct attend *)call;
    while (a->count) PyMem_Free(a->runs[--a->count].pages);
    PyMem_Free(a->runs);
    a->runs = NULL;
}

FUNCTION(attend) {
    Context *c;
    PyObject *qkv, *spec, *rotation, *out;
    int rotary;
    struct attend a = {.call = CALL_OF(attend)};
    if (!PyArg_ParseTuple(args, "O&OOOiO!O", as_context, &c, &qkv, &spec, &rotation, &rotary,
                          &PyList_Type, &a.call.runs, &out))
        return NULL;
    Borrowed borrowed = {.count = 0};
    if (!parse_spec(&borrowed, spec, &a.spec)) return finish(&borrowed, false);
    const HeadLayout *layout = &a.spec.layout;
    int room = layout->dim - (layout->latent ? layout->value_dim : 0);
    if (!require(rotary >= 0 && rotary <= room && rotary % 2 == 0,
                 "the rotation does not fit a head"))
        return finish(&borrowed, false);
    a.spec.rotary = rotary;
    Py_ssize_t tokens = a.tokens = token_count(qkv);
    a.call.bind = bind_runs, a.call.unbind = unbind_runs;
    if (!PyErr_Occurred()) bind_runs(&a.call);
    a.qkv = borrow(&borrowed, qkv, tokens * qkv_heads(&a.spec) * layout->dim, PyBUF_WRITABLE);
    int turns = rotary + a.spec.query_scales;
    a.rotation = turns ? borrow(&borrowed, rotation, tokens * turns, 0) : NULL;
    a.out = borrow(&borrowed, out, tokens * a.spec.heads * layout->value_dim, PyBUF_WRITABLE);
    return submit(c, &a.call, args, &borrowed);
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

PyMethodDef attention_functions[] = {
    ROW(page_bytes), ROW(attend), ROW(linear_by_head), {NULL, NULL, 0, NULL}};
