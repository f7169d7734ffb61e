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
        !require(PyBytes_Size(grid) == m.type->grid_bytes, "the grid has the wrong size"))
        return NULL;
    OwnedMatrix *owned = PyMem_Calloc(1, sizeof *owned);
    if (!owned) return PyErr_NoMemory();
    owned->grid = Py_NewRef(grid);
    if (m.type->grid_bytes) m.grid = (const int8_t *)PyBytes_AsString(grid);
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

FUNCTION(linear) {
    Context *c;
    PyObject *x_object, *stack, *norm_object, *bias_object, *out_object;
    int accumulate;
    float scale;
    if (!PyArg_ParseTuple(args, "O&OO!OOOpf", as_context, &c, &x_object, &PyList_Type, &stack,
                          &norm_object, &bias_object, &out_object, &accumulate, &scale))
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
    Output out = {borrow(&borrowed, out_object, tokens * width, PyBUF_WRITABLE), accumulate, scale};
    return finish(&borrowed, RUN(op_linear(c, x, tokens, norm, matrices, (int)count, bias, out)));
}

FUNCTION(normed) {
    Context *c;
    PyObject *x_object, *norm_object, *out_object;
    int width, accumulate;
    if (!PyArg_ParseTuple(args, "O&OiO!Op", as_context, &c, &x_object, &width, &PyTuple_Type,
                          &norm_object, &out_object, &accumulate))
        return NULL;
    Borrowed borrowed = {.count = 0};
    int tokens = token_count(x_object);
    const float *x = borrow(&borrowed, x_object, (Py_ssize_t)tokens * width, 0);
    Norm norm = borrow_norm(&borrowed, norm_object, width);
    float *out = borrow(&borrowed, out_object, (Py_ssize_t)tokens * width, PyBUF_WRITABLE);
    return finish(&borrowed, RUN(op_norm(c, x, tokens, width, norm, accumulate, out)));
}

FUNCTION(read_memory) {
    Context *c;
    Borrowed borrowed = {.count = 1};
    Py_buffer *data = &borrowed.views[0];
    if (!PyArg_ParseTuple(args, "O&y*", as_context, &c, data)) return NULL;
    return finish(&borrowed, RUN((op_read_memory(c, data->buf, (size_t)data->len), true)));
}

static PyMethodDef functions[] = {ROW(isas),      ROW(context),     ROW(matrix),
                                  ROW(load_rows), ROW(take_row),    ROW(linear),
                                  ROW(normed),    ROW(read_memory), ROW(size_of_matrix),
                                  ROW(gpu_form),  ROW(gpu_panels),  {NULL, NULL, 0, NULL}};

PyMODINIT_FUNC PyInit__native(void) {
    static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_native",
                                     .m_methods = functions};
    PyMethodDef *parts[] = {attention_functions, mlp_functions, reader_functions,
                            recurrent_functions};
    PyObject *module = PyModule_Create(&definition);
    for (size_t i = 0; module && i < sizeof parts / sizeof *parts; i++)
        if (PyModule_AddFunctions(module, parts[i])) Py_CLEAR(module);
    return module;
}
