/* The module's attention functions. */
#include "module.h"
#include "op_attend.h"

static bool parse_spec(Borrowed *borrowed, PyObject *object, AttentionSpec *spec) {
    static const char *const names[] = {
        [CACHE_F32] = "f32", [CACHE_F16] = "f16", [CACHE_Q8_0] = "q8_0"};
    const char *name;
    PyObject *q_norm, *k_norm, *sinks;
    int dim, gated, latent, type = 0;
    if (!PyArg_ParseTuple(object, "iiifisOOOpi", &spec->heads, &spec->kv_heads, &dim, &spec->scale,
                          &spec->window, &name, &q_norm, &k_norm, &sinks, &gated, &latent))
        return false;
    while (type <= CACHE_Q8_0 && strcmp(names[type], name)) type++;
    if (!require(type <= CACHE_Q8_0 && spec->window >= 0 &&
                     least(spec->heads, spec->kv_heads) > 0 && spec->heads % spec->kv_heads == 0 &&
                     latent >= 0 && dim > latent && dim % 2 == 0 &&
                     most(spec->heads, dim) <= 4096 && !(latent && gated),
                 "this attention shape is not supported"))
        return false;
    spec->layout = head_layout((CacheType)type, dim, latent);
    spec->gated = gated;
    spec->sinks = sinks == Py_None ? NULL : borrow(borrowed, sinks, spec->heads, 0);
    spec->q_norm = borrow_norm(borrowed, q_norm, spec->layout.value_dim);
    spec->k_norm = borrow_norm(borrowed, k_norm, spec->layout.value_dim);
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

FUNCTION(attend) {
    Context *c;
    PyObject *qkv_object, *spec_object, *rotation_object, *list, *out_object;
    int rotary;
    if (!PyArg_ParseTuple(args, "O&OOOiO!O", as_context, &c, &qkv_object, &spec_object,
                          &rotation_object, &rotary, &PyList_Type, &list, &out_object))
        return NULL;
    Borrowed borrowed = {.count = 0};
    AttentionSpec spec;
    if (!parse_spec(&borrowed, spec_object, &spec)) return finish(&borrowed, false);
    const HeadLayout *layout = &spec.layout;
    int room = layout->dim - (layout->latent ? layout->value_dim : 0);
    if (!require(rotary >= 0 && rotary <= room && rotary % 2 == 0,
                 "the rotation does not fit a head"))
        return finish(&borrowed, false);
    spec.rotary = rotary;
    int count = (int)PyList_Size(list);
    Run *runs = PyMem_Calloc((size_t)count, sizeof *runs);
    if (!runs) return finish(&borrowed, false);
    Py_ssize_t tokens = 0;
    for (int i = 0; i < count && parse_run(PyList_GetItem(list, i), &spec, &runs[i]); i++)
        tokens += runs[i].tokens;
    require(tokens <= MAX_SIZE, "too many tokens");
    float *qkv =
        borrow(&borrowed, qkv_object, tokens * qkv_heads(&spec) * layout->dim, PyBUF_WRITABLE);
    const float *rotation = rotary ? borrow(&borrowed, rotation_object, tokens * rotary, 0) : NULL;
    float *out =
        borrow(&borrowed, out_object, tokens * spec.heads * layout->value_dim, PyBUF_WRITABLE);
    bool done = RUN(op_attend(c, &spec, qkv, rotation, runs, count, out));
    for (int i = 0; i < count; i++) PyMem_Free(runs[i].pages);
    PyMem_Free(runs);
    return finish(&borrowed, done);
}

FUNCTION(linear_by_head) {
    Context *c;
    const Matrix *matrix;
    PyObject *x_object, *out_object;
    int heads, carried, out_heads;
    if (!PyArg_ParseTuple(args, "O&OO&iiiO", as_context, &c, &x_object, as_matrix, &matrix, &heads,
                          &carried, &out_heads, &out_object) ||
        !require(heads > 0 && heads <= out_heads && matrix->rows % heads == 0 && carried >= 0 &&
                     most(out_heads, carried) <= 8192,
                 "the heads do not fit the matrix"))
        return NULL;
    Borrowed borrowed = {.count = 0};
    Py_ssize_t tokens = token_count(x_object);
    const float *x = borrow(&borrowed, x_object, tokens * heads * (matrix->columns + carried), 0);
    float *out = borrow(&borrowed, out_object,
                        tokens * out_heads * (matrix->rows / heads + carried), PyBUF_WRITABLE);
    return finish(&borrowed, RUN(op_linear_by_head(c, x, (int)tokens, matrix, heads, carried,
                                                   out_heads, out)));
}

PyMethodDef attention_functions[] = {
    ROW(page_bytes), ROW(attend), ROW(linear_by_head), {NULL, NULL, 0, NULL}};
