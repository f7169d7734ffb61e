/* The Python module pipeline.kernels._native, whose functions _native.pyi lists.
 * Every size is checked here, so the ops trust their arguments. Work runs without the GIL. */
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <string.h>

#include "ops.h"

enum { MAX_SIZE = 1 << 24 }; /* rows, columns, tokens and positions */

static bool require(bool holds, const char *what) {
    if (!holds && !PyErr_Occurred()) PyErr_SetString(PyExc_ValueError, what);
    return holds;
}

/* The buffers that one call has borrowed. */
typedef struct {
    Py_buffer views[6];
    int count;
} Borrowed;

/* The float32 values of `object`, which must number `count`; NULL with an exception if not. */
static float *borrow(Borrowed *borrowed, PyObject *object, Py_ssize_t count, int flags) {
    Py_buffer *view = &borrowed->views[borrowed->count];
    if (PyErr_Occurred() || PyObject_GetBuffer(object, view, flags | PyBUF_C_CONTIGUOUS))
        return NULL;
    borrowed->count++;
    bool fits = view->itemsize == sizeof(float) && view->len == count * view->itemsize;
    return require(fits, "an array has the wrong size or type") ? view->buf : NULL;
}

static Norm borrow_norm(Borrowed *borrowed, PyObject *norm, int size) {
    PyObject *weight;
    float eps;
    if (norm == Py_None || !PyArg_ParseTuple(norm, "Of", &weight, &eps)) return (Norm){0};
    return (Norm){borrow(borrowed, weight, size, 0), eps};
}

static PyObject *finish(Borrowed *borrowed, bool done) {
    while (borrowed->count) PyBuffer_Release(&borrowed->views[--borrowed->count]);
    if (PyErr_Occurred()) return NULL;
    return done ? Py_NewRef(Py_None) : PyErr_NoMemory();
}

/* Evaluates `call` without the GIL, unless an argument has already failed. */
#define RUN(call)                                    \
    (PyErr_Occurred() ? false : ({                   \
        PyThreadState *thread = PyEval_SaveThread(); \
        bool result = (call);                        \
        PyEval_RestoreThread(thread);                \
        result;                                      \
    }))

#define FUNCTION(name) static PyObject *name(PyObject *Py_UNUSED(module), PyObject *args)

static int as_context(PyObject *object, Context **out) {
    return (*out = PyCapsule_GetPointer(object, "context")) != NULL;
}

static int as_matrix(PyObject *object, const Matrix **out) {
    return (*out = PyCapsule_GetPointer(object, "matrix")) != NULL;
}

static int token_count(PyObject *x) {
    Py_ssize_t tokens = PyObject_Length(x);
    return require(tokens >= 0 && tokens <= MAX_SIZE, "too many tokens") ? (int)tokens : 0;
}

FUNCTION(isas) {
    if (!PyArg_ParseTuple(args, "")) return NULL;
    int count = 0;
    while (usable_kernels(count)) count++;
    PyObject *names = PyList_New(count);
    for (int i = 0; names && i < count; i++)
        PyList_SetItem(names, i, PyUnicode_FromString(usable_kernels(i)->name));
    return names;
}

static void drop_context(PyObject *capsule) {
    context_free(PyCapsule_GetPointer(capsule, "context"));
}

FUNCTION(context) {
    const char *isa;
    int threads, i = 0;
    if (!PyArg_ParseTuple(args, "si", &isa, &threads)) return NULL;
    while (usable_kernels(i) && strcmp(usable_kernels(i)->name, isa)) i++;
    if (!require(usable_kernels(i) && threads > 0, "no such instruction set, or no threads"))
        return NULL;
    Context *made = context_new(usable_kernels(i), threads);
    if (!made) return PyErr_Format(PyExc_OSError, "could not start %d threads", threads);
    return PyCapsule_New(made, "context", drop_context);
}

typedef struct {
    Matrix matrix;
    Py_buffer storage;
    int8_t grid[];
} OwnedMatrix;

static void drop_matrix(PyObject *capsule) {
    OwnedMatrix *owned = PyCapsule_GetPointer(capsule, "matrix");
    PyBuffer_Release(&owned->storage);
    PyMem_Free(owned);
}

FUNCTION(matrix) {
    const char *name, *grid;
    Py_ssize_t grid_bytes;
    PyObject *allocate;
    Matrix m = {0};
    if (!PyArg_ParseTuple(args, "siiy#O", &name, &m.rows, &m.columns, &grid, &grid_bytes,
                          &allocate) ||
        !require((m.type = weight_type(name)), "unknown weight type") ||
        !require(grid_bytes == m.type->grid_bytes, "the grid has the wrong size") ||
        !require(least(m.rows, m.columns) > 0 && most(m.rows, m.columns) <= MAX_SIZE &&
                     m.columns % m.type->columns == 0,
                 "this type cannot have this shape"))
        return NULL;
    OwnedMatrix *owned = PyMem_Calloc(1, sizeof *owned + (size_t)grid_bytes);
    if (!owned) return PyErr_NoMemory();
    if (grid_bytes) m.grid = memcpy(owned->grid, grid, (size_t)grid_bytes);
    PyObject *capsule = PyCapsule_New(owned, "matrix", drop_matrix);
    Py_ssize_t bytes = (Py_ssize_t)matrix_bytes(&m);
    PyObject *storage = capsule ? PyObject_CallFunction(allocate, "n", bytes) : NULL;
    if (!storage || PyObject_GetBuffer(storage, &owned->storage, PyBUF_WRITABLE) ||
        !require(owned->storage.len == bytes, "the storage has the wrong size"))
        Py_CLEAR(capsule);
    else {
        m.data = owned->storage.buf;
        owned->matrix = m;
    }
    Py_XDECREF(storage);
    return capsule;
}

FUNCTION(load_rows) {
    const Matrix *m;
    int first, count;
    Borrowed borrowed = {.count = 1};
    Py_buffer *stored = &borrowed.views[0];
    if (!PyArg_ParseTuple(args, "O&iiy*", as_matrix, &m, &first, &count, stored)) return NULL;
    require(first >= 0 && count >= 0 && count <= m->rows - first &&
                (size_t)stored->len == count * stored_row_bytes(m),
            "the rows do not fit the matrix");
    return finish(&borrowed, RUN((matrix_load(m, first, count, stored->buf), true)));
}

FUNCTION(take_row) {
    Context *c;
    const Matrix *m;
    int row;
    PyObject *out_object;
    if (!PyArg_ParseTuple(args, "O&O&iO", as_context, &c, as_matrix, &m, &row, &out_object))
        return NULL;
    Borrowed borrowed = {.count = 0};
    require(row >= 0 && row < m->rows, "no such row");
    float *out = borrow(&borrowed, out_object, m->columns, PyBUF_WRITABLE);
    return finish(&borrowed, out && op_take_row(c, m, row, out));
}

FUNCTION(linear) {
    Context *c;
    PyObject *x_object, *stack, *norm_object, *bias_object, *out_object;
    int accumulate;
    if (!PyArg_ParseTuple(args, "O&OO!OOOp", as_context, &c, &x_object, &PyList_Type, &stack,
                          &norm_object, &bias_object, &out_object, &accumulate))
        return NULL;
    const Matrix *matrices[MAX_STACKED];
    Py_ssize_t count = PyList_Size(stack), width = 0;
    if (!require(count > 0 && count <= MAX_STACKED, "too few or too many matrices")) return NULL;
    for (int i = 0; i < count; width += matrices[i++]->rows)
        if (!as_matrix(PyList_GetItem(stack, i), &matrices[i]) ||
            !require(matrices[i]->columns == matrices[0]->columns,
                     "the matrices differ in columns"))
            return NULL;
    Borrowed borrowed = {.count = 0};
    int tokens = token_count(x_object), columns = matrices[0]->columns;
    const float *x = borrow(&borrowed, x_object, (Py_ssize_t)tokens * columns, 0);
    Norm norm = borrow_norm(&borrowed, norm_object, columns);
    const float *bias = bias_object == Py_None ? NULL : borrow(&borrowed, bias_object, width, 0);
    float *out = borrow(&borrowed, out_object, tokens * width, PyBUF_WRITABLE);
    return finish(&borrowed,
                  RUN(op_linear(c, x, tokens, norm, matrices, (int)count, bias, accumulate, out)));
}

FUNCTION(gated_mlp) {
    Context *c;
    PyObject *x_object, *norm_object;
    const Matrix *gate, *up, *down;
    if (!PyArg_ParseTuple(args, "O&OOO&O&O&", as_context, &c, &x_object, &norm_object, as_matrix,
                          &gate, as_matrix, &up, as_matrix, &down) ||
        !require(gate->rows == up->rows && gate->columns == up->columns &&
                     down->rows == gate->columns && down->columns == gate->rows,
                 "the matrices do not fit each other"))
        return NULL;
    Borrowed borrowed = {.count = 0};
    int tokens = token_count(x_object);
    float *x = borrow(&borrowed, x_object, (Py_ssize_t)tokens * down->rows, PyBUF_WRITABLE);
    Norm norm = borrow_norm(&borrowed, norm_object, down->rows);
    return finish(&borrowed, RUN(op_gated_mlp(c, x, tokens, norm, gate, up, down)));
}

FUNCTION(read_memory) {
    Context *c;
    Borrowed borrowed = {.count = 1};
    Py_buffer *data = &borrowed.views[0];
    if (!PyArg_ParseTuple(args, "O&y*", as_context, &c, data)) return NULL;
    return finish(&borrowed, RUN((op_read_memory(c, data->buf, (size_t)data->len), true)));
}

static bool parse_spec(Borrowed *borrowed, PyObject *object, AttentionSpec *spec) {
    static const char *const names[] = {
        [CACHE_F32] = "f32", [CACHE_F16] = "f16", [CACHE_Q8_0] = "q8_0"};
    const char *name;
    PyObject *q_norm, *k_norm;
    int dim, type = 0;
    if (!PyArg_ParseTuple(object, "iiifisOO", &spec->heads, &spec->kv_heads, &dim, &spec->scale,
                          &spec->window, &name, &q_norm, &k_norm))
        return false;
    while (type <= CACHE_Q8_0 && strcmp(names[type], name)) type++;
    if (!require(type <= CACHE_Q8_0 && spec->window >= 0 &&
                     least(spec->heads, spec->kv_heads) > 0 && spec->heads % spec->kv_heads == 0 &&
                     dim > 0 && dim % 2 == 0 && most(spec->heads, dim) <= 4096,
                 "this attention shape is not supported"))
        return false;
    spec->layout = head_layout((CacheType)type, dim);
    spec->q_norm = borrow_norm(borrowed, q_norm, dim);
    spec->k_norm = borrow_norm(borrowed, k_norm, dim);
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
    if (!(run->pages = PyMem_Malloc(sizeof *run->pages * count))) return PyErr_NoMemory();
    for (int i = 0; i < count; i++) {
        PyObject *page = PyList_GetItem(pages, i);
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
    if (!PyArg_ParseTuple(args, "O&OOOO!O", as_context, &c, &qkv_object, &spec_object,
                          &rotation_object, &PyList_Type, &list, &out_object))
        return NULL;
    Borrowed borrowed = {.count = 0};
    AttentionSpec spec;
    if (!parse_spec(&borrowed, spec_object, &spec)) return finish(&borrowed, false);
    int count = (int)PyList_Size(list);
    Run *runs = PyMem_Calloc((size_t)count, sizeof *runs);
    if (!runs) return finish(&borrowed, false);
    Py_ssize_t values = 0; /* of one head, over all tokens */
    for (int i = 0; i < count && parse_run(PyList_GetItem(list, i), &spec, &runs[i]); i++)
        values += (Py_ssize_t)runs[i].tokens * spec.layout.dim;
    float *qkv =
        borrow(&borrowed, qkv_object, values * (spec.heads + 2 * spec.kv_heads), PyBUF_WRITABLE);
    const float *rotation = borrow(&borrowed, rotation_object, values, 0);
    float *out = borrow(&borrowed, out_object, values * spec.heads, PyBUF_WRITABLE);
    bool done = RUN(op_attend(c, &spec, qkv, rotation, runs, count, out));
    for (int i = 0; i < count; i++) PyMem_Free(runs[i].pages);
    PyMem_Free(runs);
    return finish(&borrowed, done);
}

#define ROW(name) {#name, name, METH_VARARGS, NULL}
static PyMethodDef functions[] = {ROW(isas),      ROW(context),         ROW(matrix),
                                  ROW(load_rows), ROW(take_row),        ROW(linear),
                                  ROW(gated_mlp), ROW(read_memory),     ROW(page_bytes),
                                  ROW(attend),    {NULL, NULL, 0, NULL}};

PyMODINIT_FUNC PyInit__native(void) {
    static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_native",
                                     .m_methods = functions};
    return PyModule_Create(&definition);
}
