/* The Python module pipeline.kernels._native, whose functions _native.pyi lists. */
#include "module.h"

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
    PyObject *grid; /* bytes */
} OwnedMatrix;

static void drop_matrix(PyObject *capsule) {
    OwnedMatrix *owned = PyCapsule_GetPointer(capsule, "matrix");
    PyBuffer_Release(&owned->storage);
    Py_DECREF(owned->grid);
    PyMem_Free(owned);
}

static bool has_type(Matrix *m, const char *name) {
    return require((m->type = weight_type(name)), "unknown weight type") &&
           require(least(m->rows, m->columns) > 0 && most(m->rows, m->columns) <= MAX_SIZE &&
                       m->columns % m->type->columns == 0,
                   "this type cannot have this shape");
}

FUNCTION(matrix) {
    const char *name;
    PyObject *grid, *allocate;
    Matrix m = {0};
    if (!PyArg_ParseTuple(args, "siiSO", &name, &m.rows, &m.columns, &grid, &allocate) ||
        !has_type(&m, name) ||
        !require(PyBytes_Size(grid) == 4 * grid_points(m.type->form),
                 "the grid has the wrong size"))
        return NULL;
    OwnedMatrix *owned = PyMem_Calloc(1, sizeof *owned);
    if (!owned) return PyErr_NoMemory();
    owned->grid = Py_NewRef(grid);
    m.points = (const uint32_t *)PyBytes_AsString(grid);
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

FUNCTION(size_of_matrix) {
    const char *name;
    Matrix m = {0};
    if (!PyArg_ParseTuple(args, "sii", &name, &m.rows, &m.columns) || !has_type(&m, name))
        return NULL;
    return PyLong_FromSize_t(matrix_bytes(&m));
}

FUNCTION(load_rows) {
    Context *c;
    const Matrix *m;
    int first, count;
    Borrowed borrowed = {.count = 1};
    Py_buffer *stored = &borrowed.views[0];
    if (!PyArg_ParseTuple(args, "O&O&iiy*", as_context, &c, as_matrix, &m, &first, &count, stored))
        return NULL;
    require(first >= 0 && count >= 0 && count <= m->rows - first && first % PANEL == 0 &&
                (count % PANEL == 0 || first + count == m->rows) &&
                (size_t)stored->len == count * stored_row_bytes(m),
            "the rows do not fit the matrix");
    return finish(&borrowed, RUN((matrix_load(c->kernels, m, first, count, stored->buf), true)));
}

FUNCTION(gpu_form) {
    const char *name;
    Matrix m = {.rows = 1, .columns = 8 * BLOCK};
    if (!PyArg_ParseTuple(args, "s", &name) || !has_type(&m, name)) return NULL;
    FormId id = m.type->form;
    Form f = is_float(id) ? (Form){.bits = 8 * float_bytes(id), .group = BLOCK} : FORMS[id];
    if (has_grid(id)) f.zero = 128; /* gpu/src/grids.h makes values of its own */
    GpuLayout l = gpu_layout(m.type);
    static const uint8_t none[16];
    return Py_BuildValue("iiiiiiify#", f.scaling, f.bits, f.group, f.zero, l.block_bytes,
                         l.header_bytes, l.chunk_blocks, m.type->unit, f.table ? f.table : none,
                         (Py_ssize_t)sizeof none);
}

FUNCTION(gpu_panels) {
    Context *c;
    const char *name;
    Matrix m = {0};
    Borrowed borrowed = {.count = 1};
    Py_buffer *stored = &borrowed.views[0];
    if (!PyArg_ParseTuple(args, "O&siiy*", as_context, &c, &name, &m.rows, &m.columns, stored))
        return NULL;
    PyObject *panels = NULL;
    if (has_type(&m, name) && require((size_t)stored->len == m.rows * stored_row_bytes(&m),
                                      "the rows do not fit the matrix"))
        panels = PyBytes_FromStringAndSize(NULL, (Py_ssize_t)gpu_matrix_bytes(&m));
    if (panels) m.data = (uint8_t *)PyBytes_AsString(panels);
    PyObject *done = finish(&borrowed, RUN(gpu_matrix_load(c->kernels, &m, stored->buf)));
    if (!done) Py_CLEAR(panels);
    Py_XDECREF(done);
    return panels;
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

struct linear {
    Call call;
    Source x;
    int tokens, count;
    Norm norm;
    const Matrix *matrices[MAX_STACKED];
    const float *bias;
    Output out;
};
RUNS(linear, op_linear(c, a->x, a->tokens, a->norm, a->matrices, a->count, a->bias, a->out))

FUNCTION(linear) {
    Context *c;
    PyObject *x, *stack, *norm, *bias, *out;
    int is_packed, accumulate;
    struct linear a = {.call = CALL_OF(linear)};
    if (!PyArg_ParseTuple(args, "O&OpO!OOOpf", as_context, &c, &x, &is_packed, &PyList_Type, &stack,
                          &norm, &bias, &out, &accumulate, &a.out.scale))
        return NULL;
    Py_ssize_t count = PyList_Size(stack), width = 0;
    if (!require(count > 0 && count <= MAX_STACKED, "too few or too many matrices") ||
        !require(!is_packed || norm == Py_None, "packed rows take no norm"))
        return NULL;
    for (; a.count < count; width += a.matrices[a.count++]->rows)
        if (!as_matrix(PyList_GetItem(stack, a.count), &a.matrices[a.count]) ||
            !require(a.matrices[a.count]->columns == a.matrices[0]->columns,
                     "the matrices differ in columns"))
            return NULL;
    Borrowed borrowed = {.count = 0};
    a.tokens = token_count(x);
    a.x = borrow_source(&borrowed, x, is_packed, a.tokens, a.matrices, a.count);
    a.norm = borrow_norm(&borrowed, norm, a.matrices[0]->columns);
    a.bias = bias == Py_None ? NULL : borrow(&borrowed, bias, width, 0);
    a.out.values = borrow(&borrowed, out, a.tokens * width, PyBUF_WRITABLE);
    a.out.accumulate = accumulate;
    return submit(c, &a.call, args, &borrowed);
}

struct pack {
    Call call;
    const float *x;
    int tokens, columns;
    PackedBlock *out;
};
RUNS(pack, op_pack(c, a->x, a->tokens, a->columns, a->out))

FUNCTION(pack) {
    Context *c;
    PyObject *x, *out;
    struct pack a = {.call = CALL_OF(pack)};
    if (!PyArg_ParseTuple(args, "O&OiO", as_context, &c, &x, &a.columns, &out) ||
        !require(a.columns % BLOCK == 0, "only whole blocks can be packed"))
        return NULL;
    Borrowed borrowed = {.count = 0};
    a.tokens = token_count(x);
    a.x = borrow(&borrowed, x, (Py_ssize_t)a.tokens * a.columns, 0);
    a.out = (void *)borrow(&borrowed, out, a.tokens * packed_words(a.columns), PyBUF_WRITABLE);
    return submit(c, &a.call, args, &borrowed);
}

FUNCTION(read_memory) {
    Context *c;
    Borrowed borrowed = {.count = 1};
    Py_buffer *data = &borrowed.views[0];
    if (!PyArg_ParseTuple(args, "O&y*", as_context, &c, data)) return NULL;
    return finish(&borrowed, RUN((op_read_memory(c, data->buf, (size_t)data->len), true)));
}

static PyMethodDef functions[] = {ROW(isas),        ROW(context),        ROW(matrix),
                                  ROW(load_rows),   ROW(take_row),       ROW(linear),
                                  ROW(read_memory), ROW(size_of_matrix), ROW(gpu_form),
                                  ROW(gpu_panels),  ROW(pack),           {NULL, NULL, 0, NULL}};

PyMODINIT_FUNC PyInit__native(void) {
    static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_native",
                                     .m_methods = functions};
    PyMethodDef *parts[] = {attention_functions, encoder_functions,   graph_functions,
                            group_functions,     mlp_functions,       peer_functions,
                            reader_functions,    recurrent_functions, row_functions};
    PyObject *module = PyModule_Create(&definition);
    for (size_t i = 0; module && i < sizeof parts / sizeof *parts; i++)
        if (PyModule_AddFunctions(module, parts[i])) Py_CLEAR(module);
    return module;
}
