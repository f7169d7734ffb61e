/* The Python module pipeline.comm._rotated, whose functions _rotated.pyi lists.
 * Every size is checked here, and the work runs without the GIL. */
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <stdlib.h>
#include <string.h>

#include "shaped.h"

/* Completes a job from its tables and its values; false with an exception if they do not fit it.
 * With `arrays` the job is a shaped one. */
static bool prepare(Job *job, Statistics *statistics, PyObject *tables, PyObject *arrays,
                    const Py_buffer *values) {
    int64_t width = job->width, rows = width > 0 ? values->len / (4 * width) : 0;
    job->tables = (const Table *)PyBytes_AsString(tables);
    job->rows = rows;
    if ((size_t)PyBytes_Size(tables) == (arrays ? 2 : 1) * TABLES * sizeof(Table) && width > 0 &&
        width <= MAX_WIDTH &&
        job->row_bytes >= (arrays ? least_shaped_bytes(width) : width / 4 + 4) &&
        job->row_bytes <= width + (arrays ? 10 : 4) && rows <= INT_MAX &&
        (!arrays ||
         find_statistics(statistics, PyBytes_AsString(arrays), PyBytes_Size(arrays), width)) &&
        values->itemsize == 4 && values->len == 4 * rows * width)
        return true;
    PyErr_SetString(PyExc_ValueError, "an array has the wrong size or type");
    return false;
}

static PyObject *outcome(int result, PyObject *if_done) {
    if (result == NO_MEMORY) return PyErr_NoMemory();
    return result == DONE ? Py_NewRef(if_done) : PyLong_FromLong(result);
}

static PyObject *encode(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *tables, *arrays = NULL, *payload = NULL, *answer = NULL;
    Py_buffer x;
    Job job = {0};
    Statistics statistics;
    if (!PyArg_ParseTuple(args, "Sy*ii|pS", &tables, &x, &job.width, &job.row_bytes, &job.portable,
                          &arrays))
        return NULL;
    if (prepare(&job, &statistics, tables, arrays, &x))
        payload = PyBytes_FromStringAndSize(NULL, (Py_ssize_t)job.rows * job.row_bytes);
    if (payload) {
        uint8_t *bytes = (uint8_t *)PyBytes_AsString(payload);
        PyThreadState *thread = PyEval_SaveThread();
        void *aligned = (uintptr_t)x.buf % 4 ? malloc(x.len + 1) : x.buf;
        if (aligned && aligned != x.buf) memcpy(aligned, x.buf, x.len);
        int result = !aligned ? NO_MEMORY
                     : arrays ? encode_shaped(&job, &statistics, aligned, bytes)
                              : encode_rows(&job, aligned, bytes);
        if (aligned != x.buf) free(aligned);
        PyEval_RestoreThread(thread);
        answer = outcome(result, payload);
        Py_DECREF(payload);
    }
    PyBuffer_Release(&x);
    return answer;
}

static PyObject *decode(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *tables, *arrays = NULL, *answer = NULL;
    Py_buffer payload, x;
    Job job = {0};
    Statistics statistics;
    if (!PyArg_ParseTuple(args, "Sy*w*ii|pS", &tables, &payload, &x, &job.width, &job.row_bytes,
                          &job.portable, &arrays))
        return NULL;
    if (prepare(&job, &statistics, tables, arrays, &x)) {
        if (payload.len == (int64_t)job.rows * job.row_bytes && (uintptr_t)x.buf % 4 == 0) {
            PyThreadState *thread = PyEval_SaveThread();
            int result = arrays ? decode_shaped(&job, &statistics, payload.buf, x.buf)
                                : decode_rows(&job, payload.buf, x.buf);
            PyEval_RestoreThread(thread);
            answer = outcome(result, Py_None);
        } else {
            PyErr_SetString(PyExc_ValueError, "an array has the wrong size or alignment");
        }
    }
    PyBuffer_Release(&payload), PyBuffer_Release(&x);
    return answer;
}

static PyMethodDef functions[] = {
    {"encode", encode, METH_VARARGS, NULL},
    {"decode", decode, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};

static PyModuleDef module = {PyModuleDef_HEAD_INIT, .m_name = "_rotated", .m_methods = functions};

PyMODINIT_FUNC PyInit__rotated(void) { return PyModuleDef_Init(&module); }
