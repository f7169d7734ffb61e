/* What the parts of the Python module share. Every size is checked in them, so the ops trust their
 * arguments. Work runs without the GIL. */
#pragma once

#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <string.h>

#include "ops.h"

enum { MAX_SIZE = 1 << 24 }; /* rows, columns, tokens and positions */

static inline bool require(bool holds, const char *what) {
    if (!holds && !PyErr_Occurred()) PyErr_SetString(PyExc_ValueError, what);
    return holds;
}

/* The buffers that one call has borrowed. */
typedef struct {
    Py_buffer views[16];
    int count;
} Borrowed;

/* The float32 values of `object`, which must number `count`; NULL with an exception if not. */
static inline float *borrow(Borrowed *borrowed, PyObject *object, Py_ssize_t count, int flags) {
    Py_buffer *view = &borrowed->views[borrowed->count];
    if (PyErr_Occurred() || PyObject_GetBuffer(object, view, flags | PyBUF_C_CONTIGUOUS))
        return NULL;
    borrowed->count++;
    bool fits = view->itemsize == sizeof(float) && view->len == count * view->itemsize;
    return require(fits, "an array has the wrong size or type") ? view->buf : NULL;
}

static inline Py_ssize_t packed_words(int columns) {
    return columns / BLOCK * (Py_ssize_t)(sizeof(PackedBlock) / 4);
}

static inline Norm borrow_norm(Borrowed *borrowed, PyObject *norm, int size) {
    PyObject *weight;
    float eps;
    if (norm == Py_None || !PyArg_ParseTuple(norm, "Of", &weight, &eps)) return (Norm){0};
    return (Norm){borrow(borrowed, weight, size, 0), eps};
}

static inline PyObject *finish(Borrowed *borrowed, bool done) {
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

/* One call of an op with its checked arguments, which follow this in a struct of the op's own. */
typedef struct Call Call;
struct Call {
    bool (*run)(Context *context, Call *call);
    size_t bytes;
    /* For an op on sequences' state, which differs in each step: its list of runs, a function that
     * takes that in with the GIL, and one that lets it go, however far the first came. */
    PyObject *runs[2]; /* the second is for an op that reads two pools */
    int layers[2];
    bool (*bind)(Call *call);
    void (*unbind)(Call *call);
};

/* Says how `a`, a `struct name`, is run on the context `c`. */
#define RUNS(name, expression)                                               \
    static bool run_##name(__attribute__((unused)) Context *c, Call *call) { \
        struct name *a = (struct name *)call;                                \
        return expression;                                                   \
    }
#define CALL_OF(name) \
    { .run = run_##name, .bytes = sizeof(struct name) }

/* Runs the call unless an argument has failed, and keeps it if the context records a graph. */
PyObject *submit(Context *context, Call *call, PyObject *args, Borrowed *borrowed);

/* The input of these matrices: float32, or int32 that holds packed blocks. */
static inline Source borrow_source(Borrowed *borrowed, PyObject *object, int is_packed,
                                   Py_ssize_t rows, const Matrix *const matrices[], int count) {
    int columns = matrices[0]->columns;
    if (!is_packed) return (Source){borrow(borrowed, object, rows * columns, 0), NULL};
    for (int i = 0; i < count; i++)
        require(!is_float(matrices[i]->type->form), "a matrix of floats takes no packed rows");
    return (Source){NULL, (void *)borrow(borrowed, object, rows * packed_words(columns), 0)};
}

#define FUNCTION(name) static PyObject *name(PyObject *Py_UNUSED(module), PyObject *args)

static inline int as_context(PyObject *object, Context **out) {
    return (*out = PyCapsule_GetPointer(object, "context")) != NULL;
}

static inline int as_matrix(PyObject *object, const Matrix **out) {
    return (*out = PyCapsule_GetPointer(object, "matrix")) != NULL;
}

static inline int as_activation(PyObject *object, Activation *out) {
    static const char *const names[] = {[SILU] = "silu",       [GELU_TANH] = "gelu_tanh",
                                        [CLAMPED] = "clamped", [CLAMPED_SILU] = "clamped_silu",
                                        [GELU] = "gelu",       [RELU2] = "relu2"};
    const char *name;
    if (!PyArg_ParseTuple(object, "sf", &name, &out->limit)) return false;
    for (out->kind = SILU; out->kind <= RELU2; out->kind++)
        if (!strcmp(names[out->kind], name)) return true;
    return require(false, "unknown activation");
}

static inline int token_count(PyObject *x) {
    Py_ssize_t tokens = PyObject_Length(x);
    return require(tokens >= 0 && tokens <= MAX_SIZE, "too many tokens") ? (int)tokens : 0;
}

#define ROW(name) \
    { #name, name, METH_VARARGS, NULL }
extern PyMethodDef attention_functions[], encoder_functions[], graph_functions[], group_functions[],
    mlp_functions[], peer_functions[], reader_functions[], recurrent_functions[], row_functions[];
