/* The Python module pipeline.comm._rotated, whose functions _rotated.pyi lists.
 * Every size is checked here, and the work runs without the GIL. */
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include "rotated.h"

static PyObject *run(PyObject *args, bool encoding) {
    Py_buffer tables, in, out;
    int width, row_bytes, portable = 0;
    if (!PyArg_ParseTuple(args, "y*y*w*ii|p", &tables, &in, &out, &width, &row_bytes, &portable))
        return NULL;
    const Py_buffer *values = encoding ? &in : &out, *payload = encoding ? &out : &in;
    bool fits = tables.len == TABLES * sizeof(Table) && width > 0 && width <= MAX_WIDTH &&
                row_bytes >= width / 4 + 4 && row_bytes <= width + 4;
    Py_ssize_t rows = fits ? payload->len / row_bytes : 0;
    fits = fits && rows <= INT_MAX && payload->len == rows * row_bytes &&
           values->len == (int64_t)rows * width * 4 && (uintptr_t)values->buf % 4 == 0;
    int result = DONE;
    if (fits) {
        Job job = {tables.buf, rows, width, row_bytes, portable};
        PyThreadState *thread = PyEval_SaveThread();
        result = encoding ? encode_rows(&job, in.buf, out.buf) : decode_rows(&job, in.buf, out.buf);
        PyEval_RestoreThread(thread);
    }
    PyBuffer_Release(&tables), PyBuffer_Release(&in), PyBuffer_Release(&out);
    if (!fits) return PyErr_Format(PyExc_ValueError, "an array has the wrong size or alignment");
    if (result == NO_MEMORY) return PyErr_NoMemory();
    return result == DONE ? Py_NewRef(Py_None) : PyLong_FromLong(result);
}

static PyObject *encode(PyObject *Py_UNUSED(module), PyObject *args) { return run(args, true); }
static PyObject *decode(PyObject *Py_UNUSED(module), PyObject *args) { return run(args, false); }

static PyMethodDef functions[] = {
    {"encode", encode, METH_VARARGS, NULL},
    {"decode", decode, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};

static PyModuleDef module = {PyModuleDef_HEAD_INIT, .m_name = "_rotated", .m_methods = functions};

PyMODINIT_FUNC PyInit__rotated(void) { return PyModuleDef_Init(&module); }
