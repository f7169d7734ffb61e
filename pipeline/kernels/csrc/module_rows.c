/* The module's functions on rows. */
#include "module.h"
#include "op_rows.h"

/* `width` columns of an array that has `stride`, from `start` on. */
static Strided borrow_columns(Borrowed *borrowed, PyObject *array, int tokens, int stride,
                              int start, int width, int flags) {
    require(start >= 0 && width >= 0 && stride >= width && start <= stride - width,
            "the columns are out of range");
    float *values = borrow(borrowed, array, (Py_ssize_t)tokens * stride, flags);
    return (Strided){values ? values + start : NULL, (size_t)stride};
}

struct normed {
    Call call;
    Strided x, out;
    int tokens, width, accumulate;
    Norm norm;
};
RUNS(normed, op_norm(c, a->x, a->tokens, a->width, a->norm, a->accumulate, a->out))

FUNCTION(normed) {
    Context *c;
    PyObject *x, *norm, *out;
    int stride, start;
    struct normed a = {.call = CALL_OF(normed)};
    if (!PyArg_ParseTuple(args, "O&OiiiO!Op", as_context, &c, &x, &stride, &start, &a.width,
                          &PyTuple_Type, &norm, &out, &a.accumulate))
        return NULL;
    Borrowed borrowed = {.count = 0};
    a.tokens = token_count(x);
    a.x = borrow_columns(&borrowed, x, a.tokens, stride, start, a.width, 0);
    a.out = borrow_columns(&borrowed, out, a.tokens, stride, start, a.width, PyBUF_WRITABLE);
    if (!PyErr_Occurred()) a.norm = borrow_norm(&borrowed, norm, a.width);
    return submit(c, &a.call, args, &borrowed);
}

struct copy_columns {
    Call call;
    Strided x, out;
    int tokens, width;
};
RUNS(copy_columns, (op_copy_columns(a->x, a->tokens, a->width, a->out), true))

FUNCTION(copy_columns) {
    Context *c;
    PyObject *x, *out;
    int stride, start, out_stride, out_start;
    struct copy_columns a = {.call = CALL_OF(copy_columns)};
    if (!PyArg_ParseTuple(args, "O&OiiiOii", as_context, &c, &x, &stride, &start, &a.width, &out,
                          &out_stride, &out_start))
        return NULL;
    Borrowed borrowed = {.count = 0};
    a.tokens = token_count(x);
    a.x = borrow_columns(&borrowed, x, a.tokens, stride, start, a.width, 0);
    a.out =
        borrow_columns(&borrowed, out, a.tokens, out_stride, out_start, a.width, PyBUF_WRITABLE);
    return submit(c, &a.call, args, &borrowed);
}

struct combine {
    Call call;
    Rule rule;
    const float *a, *b;
    Py_ssize_t count;
    float *out;
};
RUNS(combine, (op_combine(c, a->rule, a->a, a->b, (size_t)a->count, a->out), true))

FUNCTION(combine) {
    Context *c;
    PyObject *first, *second, *out;
    int kind;
    struct combine a = {.call = CALL_OF(combine)};
    if (!PyArg_ParseTuple(args, "O&OOniO&fO", as_context, &c, &first, &second, &a.count, &kind,
                          as_activation, &a.rule.activation, &a.rule.scale, &out) ||
        !require(kind >= SUM && kind <= ACTIVATE, "unknown rule"))
        return NULL;
    a.rule.kind = kind;
    bool needs_b = kind == PRODUCT || (kind == ACTIVATE && a.rule.activation.kind != RELU2);
    Borrowed borrowed = {.count = 0};
    a.a = borrow(&borrowed, first, a.count, 0);
    a.b = second == Py_None && !needs_b ? NULL : borrow(&borrowed, second, a.count, 0);
    a.out = borrow(&borrowed, out, a.count, PyBUF_WRITABLE);
    return submit(c, &a.call, args, &borrowed);
}

PyMethodDef row_functions[] = {ROW(normed), ROW(copy_columns), ROW(combine), {NULL, NULL, 0, NULL}};
