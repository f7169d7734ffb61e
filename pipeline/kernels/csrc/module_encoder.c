/* The module's functions for encoders. */
#include "module.h"
#include "op_encoder.h"

struct attend_both_ways {
    Call call;
    AttentionSpec spec;
    const float *qkv, *rotation;
    const int32_t *lengths;
    int count;
    float *out;
};
RUNS(attend_both_ways,
     op_attend_both_ways(c, &a->spec, a->qkv, a->rotation, a->lengths, a->count, a->out))

FUNCTION(attend_both_ways) {
    Context *c;
    PyObject *qkv, *norms[3], *rotation, *lengths, *out;
    int dim;
    struct attend_both_ways a = {.call = CALL_OF(attend_both_ways)};
    AttentionSpec *s = &a.spec;
    if (!PyArg_ParseTuple(args, "O&O(iiif)(OOO)OiOO", as_context, &c, &qkv, &s->heads, &s->kv_heads,
                          &dim, &s->scale, &norms[0], &norms[1], &norms[2], &rotation, &s->rotary,
                          &lengths, &out) ||
        !require(least(least(s->heads, s->kv_heads), dim) > 0 && s->heads % s->kv_heads == 0 &&
                     most(s->heads, dim) <= 4096,
                 "this attention shape is not supported") ||
        !require(s->rotary >= 0 && s->rotary <= dim && s->rotary % 2 == 0,
                 "the rotation does not fit a head"))
        return NULL;
    s->layout = head_layout(CACHE_F32, dim, 0);
    Borrowed borrowed = {.count = 0};
    Py_ssize_t tokens = token_count(qkv), covered = 0;
    require(tokens * s->heads <= INT32_MAX / 2, "too many tokens");
    Norm *own[] = {&s->q_norm, &s->k_norm, &s->v_norm};
    for (int i = 0; i < 3 && !PyErr_Occurred(); i++)
        *own[i] = borrow_norm(&borrowed, norms[i], dim);
    a.count = PyErr_Occurred() ? 0 : token_count(lengths);
    a.lengths = (void *)borrow(&borrowed, lengths, a.count, 0);
    for (int i = 0; a.lengths && i < a.count; covered += a.lengths[i++])
        require(a.lengths[i] > 0, "the segments do not cover the batch");
    require(covered == tokens, "the segments do not cover the batch");
    a.qkv = borrow(&borrowed, qkv, tokens * qkv_heads(s) * dim, 0);
    a.rotation = s->rotary ? borrow(&borrowed, rotation, tokens * s->rotary, 0) : NULL;
    a.out = borrow(&borrowed, out, tokens * s->heads * dim, PyBUF_WRITABLE);
    return submit(c, &a.call, args, &borrowed);
}

struct plain_mlp {
    Call call;
    const float *x;
    int tokens;
    Mlp mlp;
    Activation activation;
    Output out;
};
RUNS(plain_mlp, op_gated_mlp(c, a->x, a->tokens, (Norm){0}, &a->mlp, a->activation, a->out))

FUNCTION(plain_mlp) {
    Context *c;
    PyObject *x, *biases[3], *out;
    int kind, accumulate;
    struct plain_mlp a = {.call = CALL_OF(plain_mlp), .out.scale = 1};
    const Matrix **m = a.mlp.matrices;
    if (!PyArg_ParseTuple(args, "O&O(O&O)(O&O)iOp", as_context, &c, &x, as_matrix, &m[UP],
                          &biases[UP], as_matrix, &m[DOWN], &biases[DOWN], &kind, &out,
                          &accumulate) ||
        !require(kind >= 0 && kind <= PLAIN_RELU - PLAIN_GELU, "unknown activation") ||
        !require(m[UP]->rows == m[DOWN]->columns, "the matrices do not fit each other"))
        return NULL;
    Borrowed borrowed = {.count = 0};
    Py_ssize_t tokens = a.tokens = token_count(x);
    for (int i = UP; i <= DOWN; i++)
        if (biases[i] != Py_None) a.mlp.biases[i] = borrow(&borrowed, biases[i], m[i]->rows, 0);
    m[GATE] = m[UP], a.mlp.biases[GATE] = a.mlp.biases[UP];
    a.activation.kind = PLAIN_GELU + kind;
    a.x = borrow(&borrowed, x, tokens * m[UP]->columns, 0);
    a.out.values = borrow(&borrowed, out, tokens * m[DOWN]->rows, PyBUF_WRITABLE);
    a.out.accumulate = accumulate;
    return submit(c, &a.call, args, &borrowed);
}

struct clamp {
    Call call;
    const float *x;
    int tokens, width;
    float low, high, *out;
};
RUNS(clamp, (op_clamp(c, a->x, a->tokens, a->width, a->low, a->high, a->out), true))

FUNCTION(clamp) {
    Context *c;
    PyObject *x, *out;
    struct clamp a = {.call = CALL_OF(clamp)};
    if (!PyArg_ParseTuple(args, "O&OiffO", as_context, &c, &x, &a.width, &a.low, &a.high, &out))
        return NULL;
    Borrowed borrowed = {.count = 0};
    Py_ssize_t tokens = a.tokens = token_count(x);
    a.x = borrow(&borrowed, x, tokens * a.width, 0);
    a.out = borrow(&borrowed, out, tokens * a.width, PyBUF_WRITABLE);
    return submit(c, &a.call, args, &borrowed);
}

PyMethodDef encoder_functions[] = {
    ROW(attend_both_ways), ROW(plain_mlp), ROW(clamp), {NULL, NULL, 0, NULL}};
