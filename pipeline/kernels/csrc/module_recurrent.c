/* The module's recurrent scans. */
#include "module.h"
#include "op_scan.h"

enum { MAX_SCAN_SIZE = 4096 /* heads, and their dimensions */, MAX_RUNS = 1 << 17 };

static bool parse_spec(Borrowed *borrowed, PyObject *object, ScanSpec *s) {
    const char *rule;
    PyObject *conv, *conv_bias, *step_bias, *rate, *skip, *norm;
    if (!PyArg_ParseTuple(object, "siiiiipOOOOOO", &rule, &s->heads, &s->key_heads, &s->key_dim,
                          &s->value_dim, &s->taps, &s->tiled, &conv, &conv_bias, &step_bias, &rate,
                          &skip, &norm))
        return false;
    s->delta = !strcmp(rule, "delta");
    if (!require((s->delta || !strcmp(rule, "mamba")) && norm != Py_None &&
                     least(least(s->heads, s->key_heads), least(s->key_dim, s->value_dim)) > 0 &&
                     most(s->heads, most(s->key_dim, s->value_dim)) <= MAX_SCAN_SIZE &&
                     s->heads % s->key_heads == 0 && s->taps > 0 && s->taps <= MAX_TAPS,
                 "this recurrent shape is not supported"))
        return false;
    Py_ssize_t channels = (Py_ssize_t)scan_channels(s);
    s->conv = borrow(borrowed, conv, s->taps * channels, 0);
    s->conv_bias = conv_bias == Py_None ? NULL : borrow(borrowed, conv_bias, channels, 0);
    s->step_bias = borrow(borrowed, step_bias, s->heads, 0);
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

FUNCTION(scan) {
    Context *c;
    PyObject *rows_object, *spec_object, *list, *out_object;
    if (!PyArg_ParseTuple(args, "O&OOO!O", as_context, &c, &rows_object, &spec_object, &PyList_Type,
                          &list, &out_object) ||
        !require(PyList_Size(list) <= MAX_RUNS, "too many runs"))
        return NULL;
    Borrowed borrowed = {.count = 0};
    ScanSpec spec;
    if (!parse_spec(&borrowed, spec_object, &spec)) return finish(&borrowed, false);
    int count = (int)PyList_Size(list);
    Py_buffer *states = PyMem_Calloc((size_t)count, sizeof *states + sizeof(ScanRun));
    if (!states) return finish(&borrowed, false);
    ScanRun *runs = (ScanRun *)(states + count);
    Py_ssize_t tokens = 0;
    for (int i = 0; i < count && parse_run(PyList_GetItem(list, i), &spec, &states[i], &runs[i]);
         i++)
        tokens += runs[i].tokens;
    if (!require(tokens <= MAX_SIZE, "too many tokens")) tokens = 0;
    const float *rows =
        borrow(&borrowed, rows_object, tokens * (Py_ssize_t)scan_row_width(&spec), 0);
    float *out =
        borrow(&borrowed, out_object, tokens * spec.heads * spec.value_dim, PyBUF_WRITABLE);
    bool done = RUN(op_scan(c, &spec, rows, runs, count, out));
    for (int i = 0; i < count; i++) PyBuffer_Release(&states[i]);
    PyMem_Free(states);
    return finish(&borrowed, done);
}

PyMethodDef recurrent_functions[] = {ROW(scan_state_size), ROW(scan), {NULL, NULL, 0, NULL}};
