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

static Parts borrow_parts(Borrowed *borrowed, PyObject *x, int parts, int size) {
    int tokens = token_count(x);
    bool fits =
        require(least(parts, size) > 0 && parts <= MAX_SIZE / size, "the heads do not fill a row");
    if (!fits) return (Parts){0};
    return (Parts){borrow(borrowed, x, (Py_ssize_t)tokens * parts * size, 0), tokens, parts, size};
}

static float *borrow_like(Borrowed *borrowed, PyObject *out, Parts x, int parts) {
    return borrow(borrowed, out, (Py_ssize_t)x.tokens * parts * x.size, PyBUF_WRITABLE);
}

struct norm_parts {
    Call call;
    Parts x;
    Norm norm;
    const float *bias;
    int is_wide;
    float *out;
};
RUNS(norm_parts, (op_norm_parts(c, a->x, a->norm, a->bias, a->is_wide, a->out), true))

FUNCTION(norm_parts) {
    Context *c;
    PyObject *x, *norm, *bias, *out;
    int parts, size;
    struct norm_parts a = {.call = CALL_OF(norm_parts)};
    if (!PyArg_ParseTuple(args, "O&OiiO!OpO", as_context, &c, &x, &parts, &size, &PyTuple_Type,
                          &norm, &bias, &a.is_wide, &out))
        return NULL;
    Borrowed borrowed = {.count = 0};
    a.x = borrow_parts(&borrowed, x, parts, size);
    int weights = a.x.size * (a.is_wide ? a.x.parts : 1);
    if (!PyErr_Occurred()) a.norm = borrow_norm(&borrowed, norm, weights);
    a.bias = bias == Py_None ? NULL : borrow(&borrowed, bias, weights, 0);
    a.out = borrow_like(&borrowed, out, a.x, parts);
    return submit(c, &a.call, args, &borrowed);
}

struct rotate {
    Call call;
    Parts x;
    const float *rotation;
    int start, rotary, backwards, paired;
    float *out;
};
RUNS(rotate,
     (op_rotate(c, a->x, a->start, a->rotation, a->rotary, a->backwards, a->paired, a->out), true))

FUNCTION(rotate) {
    Context *c;
    PyObject *x, *rotation, *out;
    int parts, size;
    struct rotate a = {.call = CALL_OF(rotate)};
    if (!PyArg_ParseTuple(args, "O&OiiiOippO", as_context, &c, &x, &parts, &size, &a.start,
                          &rotation, &a.rotary, &a.backwards, &a.paired, &out))
        return NULL;
    Borrowed borrowed = {.count = 0};
    a.x = borrow_parts(&borrowed, x, parts, size);
    require(least(a.start, a.rotary) >= 0 && a.start <= a.x.size - a.rotary,
            "the rotation does not fit a head");
    a.rotation = borrow(&borrowed, rotation, (Py_ssize_t)a.x.tokens * a.rotary, 0);
    a.out = borrow_like(&borrowed, out, a.x, parts);
    return submit(c, &a.call, args, &borrowed);
}

struct stream_weights {
    Call call;
    StreamMixing mixing;
    const float *logits;
    int tokens, width;
    float *out;
};
RUNS(stream_weights,
     (op_stream_weights(c, &a->mixing, a->logits, a->tokens, a->width, a->out), true))

FUNCTION(stream_weights) {
    Context *c;
    PyObject *logits, *scale, *bias, *out;
    struct stream_weights a = {.call = CALL_OF(stream_weights)};
    StreamMixing *m = &a.mixing;
    if (!PyArg_ParseTuple(args, "O&Oi(iOOif)O", as_context, &c, &logits, &a.width, &m->streams,
                          &scale, &bias, &m->rounds, &m->eps, &out) ||
        !require(m->streams > 0 && m->streams <= MAX_STREAMS &&
                     (a.width == m->streams || a.width == m->streams * (m->streams + 2)),
                 "this mixing of streams is not supported"))
        return NULL;
    Borrowed borrowed = {.count = 0};
    Py_ssize_t tokens = a.tokens = token_count(logits);
    a.logits = borrow(&borrowed, logits, tokens * a.width, 0);
    m->scale = borrow(&borrowed, scale, a.width, 0);
    m->bias = borrow(&borrowed, bias, a.width, 0);
    a.out = borrow(&borrowed, out, tokens * a.width, PyBUF_WRITABLE);
    return submit(c, &a.call, args, &borrowed);
}

struct mix_streams {
    Call call;
    Parts x;
    Strided weights;
    int outputs, accumulate;
    float *out;
};
RUNS(mix_streams, (op_mix_streams(c, a->x, a->weights, a->outputs, a->accumulate, a->out), true))

FUNCTION(mix_streams) {
    Context *c;
    PyObject *x, *weights, *out;
    int inputs, size, stride, start;
    struct mix_streams a = {.call = CALL_OF(mix_streams)};
    if (!PyArg_ParseTuple(args, "O&O(ii)iOiiOp", as_context, &c, &x, &inputs, &a.outputs, &size,
                          &weights, &stride, &start, &out, &a.accumulate) ||
        !require(least(inputs, a.outputs) > 0 && most(inputs, a.outputs) <= MAX_STREAMS,
                 "this mixing of streams is not supported"))
        return NULL;
    Borrowed borrowed = {.count = 0};
    a.x = borrow_parts(&borrowed, x, inputs, size);
    if (weights != Py_None)
        a.weights =
            borrow_columns(&borrowed, weights, a.x.tokens, stride, start, inputs * a.outputs, 0);
    a.out = borrow_like(&borrowed, out, a.x, a.outputs);
    return submit(c, &a.call, args, &borrowed);
}

PyMethodDef row_functions[] = {ROW(normed),         ROW(norm_parts),      ROW(rotate),
                               ROW(stream_weights), ROW(mix_streams),     ROW(copy_columns),
                               ROW(combine),        {NULL, NULL, 0, NULL}};
