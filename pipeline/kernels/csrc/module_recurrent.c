/* The module's recurrent scans. */
#include "module.h"
#include "op_scan.h"

enum {
    MAX_SCAN_SIZE = 4096 /* heads, and their dimensions */,
    MAX_CHANNELS = 1 << 20,
    MAX_RUNS = 1 << 17
};

static bool parse_spec(Borrowed *borrowed, PyObject *object, ScanSpec *s) {
    const char *rule;
    PyObject *conv, *conv_bias, *step_bias, *rate, *skip, *norm;
    if (!PyArg_ParseTuple(object, "siiiiipOOOOOOpf", &rule, &s->heads, &s->key_heads, &s->key_dim,
                          &s->value_dim, &s->taps, &s->tiled, &conv, &conv_bias, &step_bias, &rate,
                          &skip, &norm, &s->sigmoid_gate, &s->least_log))
        return false;
    s->by_row = !strcmp(rule, "kda");
    s->delta = s->by_row || !strcmp(rule, "delta");
    s->plain = !strcmp(rule, "silu_conv");
    s->conv_only = s->plain || !strcmp(rule, "conv");
    bool fits = s->conv_only
                    ? s->heads == 1 && s->key_dim == 0 && s->value_dim <= MAX_CHANNELS
                    : (s->delta ? norm != Py_None : !strcmp(rule, "mamba")) && s->key_dim > 0 &&
                          most(s->heads, most(s->key_dim, s->value_dim)) <= MAX_SCAN_SIZE;
    if (!require(fits && (!s->by_row || s->heads == s->key_heads) &&
                     (s->delta || !s->sigmoid_gate) &&
                     least(least(s->heads, s->key_heads), s->value_dim) > 0 &&
                     s->heads % s->key_heads == 0 && s->taps > s->conv_only && s->taps <= MAX_TAPS,
                 "this recurrent shape is not supported"))
        return false;
    Py_ssize_t channels = (Py_ssize_t)scan_channels(s);
    s->conv = borrow(borrowed, conv, s->taps * channels, 0);
    s->conv_bias = conv_bias == Py_None ? NULL : borrow(borrowed, conv_bias, channels, 0);
    if (s->conv_only) return !PyErr_Occurred();
    s->step_bias = borrow(borrowed, step_bias, (Py_ssize_t)scan_steps(s), 0);
    s->rate = borrow(borrowed, rate, s->heads, 0);
    s->skip = s->delta ? NULL : borrow(borrowed, skip, s->heads, 0);
    s->norm = borrow_norm(borrowed, norm, s->value_dim * (s->delta ? 1 : s->heads));
    return !PyErr_Occurred();
}

FUNCTION(scan_state_size) {
    PyObject *object;
    ScanSpec spec;
    Borrowed borrowed = {.count = 0};
    bool parsed = PyArg_ParseTuple(args, "O", &object) && parse_spec(&borrowed, object, &spec);
    Py_XDECREF(finish(&borrowed, true));
    return parsed ? PyLong_FromSize_t(scan_state_floats(&spec)) : NULL;
}

/* Leaves `view` empty, or to be released. */
static bool parse_run(PyObject *object, const ScanSpec *spec, Py_buffer *view, ScanRun *run) {
    PyObject *state;
    if (!PyArg_ParseTuple(object, "Oi", &state, &run->tokens) ||
        PyObject_GetBuffer(state, view, PyBUF_WRITABLE | PyBUF_C_CONTIGUOUS))
        return false;
    run->state = view->buf;
    return require(run->tokens > 0, "a run has no tokens") &&
           require(view->itemsize == sizeof(float) &&
                       (size_t)view->len == sizeof(float) * scan_state_floats(spec),
                   "a state has the wrong size or type");
}

struct scan {
    Call call;
    ScanSpec spec;
    const float *rows;
    float *out;
    Py_buffer *states;
    ScanRun *runs;
    int count, tokens;
};
RUNS(scan, op_scan(c, &a->spec, a->rows, a->runs, a->count, a->out))

static bool bind_runs(Call *call) {
    struct scan *a = (struct scan *)call;
    Py_ssize_t count = PyList_Size(call->runs[0]), tokens = 0;
    if (!require(count >= 0 && count <= MAX_RUNS, "too many runs")) return false;
    a->states = PyMem_Calloc((size_t)count, sizeof *a->states + sizeof *a->runs);
    if (!a->states) return PyErr_NoMemory();
    a->count = (int)count;
    a->runs = (ScanRun *)(a->states + count);
    for (int i = 0; i < count; tokens += a->runs[i++].tokens)
        if (!parse_run(PyList_GetItem(call->runs[0], i), &a->spec, &a->states[i], &a->runs[i]))
            return false;
    return require(tokens == a->tokens, "an array has the wrong size or type");
}

static void unbind_runs(Call *call) {
    struct scan *a = (struct scan *)call;
    while (a->count) PyBuffer_Release(&a->states[--a->count]);
    PyMem_Free(a->states);
    a->states = NULL;
}

FUNCTION(scan) {
    Context *c;
    PyObject *rows, *spec, *out;
    struct scan a = {.call = CALL_OF(scan)};
    if (!PyArg_ParseTuple(args, "O&OOO!O", as_context, &c, &rows, &spec, &PyList_Type,
                          &a.call.runs[0], &out))
        return NULL;
    Borrowed borrowed = {.count = 0};
    if (!parse_spec(&borrowed, spec, &a.spec)) return finish(&borrowed, false);
    Py_ssize_t tokens = a.tokens = token_count(rows);
    a.call.bind = bind_runs, a.call.unbind = unbind_runs;
    if (!PyErr_Occurred()) bind_runs(&a.call);
    a.rows = borrow(&borrowed, rows, tokens * (Py_ssize_t)scan_row_width(&a.spec), 0);
    a.out = borrow(&borrowed, out, tokens * a.spec.heads * a.spec.value_dim, PyBUF_WRITABLE);
    return submit(c, &a.call, args, &borrowed);
}

PyMethodDef recurrent_functions[] = {ROW(scan_state_size), ROW(scan), {NULL, NULL, 0, NULL}};
