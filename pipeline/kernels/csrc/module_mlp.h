/* What the module's parts that run experts share. */
#pragma once

#include "module.h"
#include "op_experts.h"

/* Experts whose sizes were checked once, when they were put together. */
typedef struct {
    PyObject *owner; /* of the matrices */
    Borrowed biases;
    Activation activation;
    int count;
    const Mlp *like; /* the first that is held */
    Mlp experts[];
} ExpertSet;

static inline int as_expert_set(PyObject *object, const ExpertSet **out) {
    return (*out = PyCapsule_GetPointer(object, "experts")) != NULL;
}

static inline bool is_whole(const Mlp *mlp) {
    const Matrix *gate = mlp->matrices[GATE], *down = mlp->matrices[DOWN];
    return require(down->rows == gate->columns && down->columns == gate->rows,
                   "the matrices do not fit each other");
}

/* `object` is (used, ids, weights, the span's first, its stop). */
static inline Choices borrow_choices(Borrowed *borrowed, PyObject *object, Py_ssize_t tokens,
                                     int count) {
    Choices c = {0};
    PyObject *ids, *weights;
    if (PyErr_Occurred() ||
        !PyArg_ParseTuple(object, "iOOii", &c.used, &ids, &weights, &c.span.first, &c.span.stop) ||
        !require(c.used > 0 && c.used <= MAX_USED, "too few or too many experts are used"))
        return c;
    c.ids = (void *)borrow(borrowed, ids, tokens * c.used, 0);
    c.weights = borrow(borrowed, weights, tokens * c.used, 0);
    for (Py_ssize_t i = 0; c.ids && i < tokens * c.used; i++)
        if (!require(c.ids[i] > (i % c.used ? c.ids[i - 1] : -1) && c.ids[i] < count,
                     "a token's experts are out of range or out of order"))
            break;
    return c;
}
