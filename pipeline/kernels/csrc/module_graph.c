/* The module's graphs: the calls of one decode step, kept so that later steps need no Python. */
#include "module.h"

struct Graph {
    Call **calls;
    int count;
    PyObject *plans; /* while it is recorded: each layer's runs, by which a call finds its layer */
    PyObject *kept;  /* a list of all that the calls point into */
};

static void drop_graph(PyObject *capsule) {
    Graph *graph = PyCapsule_GetPointer(capsule, "graph");
    for (int i = 0; i < graph->count; i++) PyMem_Free(graph->calls[i]);
    PyMem_Free(graph->calls);
    Py_XDECREF(graph->plans);
    Py_XDECREF(graph->kept);
    PyMem_Free(graph);
}

/* Of a view, only the memory is kept, so that Python can tell when the step is done with it. */
static bool keep(Graph *graph, PyObject *argument) {
    bool has_base = PyObject_CheckBuffer(argument) && PyObject_HasAttrString(argument, "base");
    PyObject *base = has_base ? PyObject_GetAttrString(argument, "base") : Py_NewRef(Py_None);
    bool kept = base && !PyList_Append(graph->kept, base == Py_None ? argument : base);
    Py_XDECREF(base);
    return kept;
}

static bool record(Graph *graph, Call *call, PyObject *args) {
    Py_ssize_t layers = PyList_Size(graph->plans);
    for (int n = 0; n < 2 && call->runs[n]; n++) {
        int *layer = &call->layers[n];
        while (*layer < layers && PyList_GetItem(graph->plans, *layer) != call->runs[n]) ++*layer;
        if (!require(*layer < layers, "these runs are no layer's of the step")) return false;
    }
    for (Py_ssize_t i = 0; i < PyTuple_Size(args); i++) {
        PyObject *argument = PyTuple_GetItem(args, i);
        if (argument != call->runs[0] && argument != call->runs[1] && !keep(graph, argument))
            return false;
    }
    Call **calls = PyMem_Realloc(graph->calls, sizeof *calls * (graph->count + 1));
    if (!calls) return false;
    graph->calls = calls;
    if (!(calls[graph->count] = PyMem_Malloc(call->bytes))) return false;
    memcpy(calls[graph->count++], call, call->bytes);
    return true;
}

PyObject *submit(Context *context, Call *call, PyObject *args, Borrowed *borrowed) {
    bool done = RUN(call->run(context, call));
    if (call->unbind) call->unbind(call);
    if (done && context && context->recording) done = record(context->recording, call, args);
    return finish(borrowed, done);
}

FUNCTION(begin_graph) {
    Context *c;
    PyObject *plans;
    if (!PyArg_ParseTuple(args, "O&O!", as_context, &c, &PyList_Type, &plans) ||
        !require(!c->recording, "a graph is being recorded already"))
        return NULL;
    Graph *graph = PyMem_Calloc(1, sizeof *graph);
    if (!graph) return PyErr_NoMemory();
    *graph = (Graph){.plans = Py_NewRef(plans), .kept = PyList_New(0)};
    PyObject *capsule = PyCapsule_New(graph, "graph", drop_graph);
    if (capsule && !graph->kept) Py_CLEAR(capsule);
    if (capsule) c->recording = graph;
    return capsule;
}

FUNCTION(end_graph) {
    Context *c;
    if (!PyArg_ParseTuple(args, "O&", as_context, &c)) return NULL;
    if (c->recording) Py_CLEAR(c->recording->plans);
    c->recording = NULL;
    Py_RETURN_NONE;
}

static bool run_all(Context *context, const Graph *graph) {
    for (int i = 0; i < graph->count; i++)
        if (!graph->calls[i]->run(context, graph->calls[i])) return false;
    return true;
}

FUNCTION(replay_graph) {
    Context *c;
    PyObject *capsule, *plans;
    if (!PyArg_ParseTuple(args, "O&OO!", as_context, &c, &capsule, &PyList_Type, &plans))
        return NULL;
    const Graph *graph = PyCapsule_GetPointer(capsule, "graph");
    if (!graph) return NULL;
    int bound = 0;
    for (bool sound = true; sound && bound < graph->count; bound++) {
        Call *call = graph->calls[bound];
        for (int n = 0; sound && n < 2 && call->runs[n]; n++) {
            PyObject *runs = PyList_GetItem(plans, call->layers[n]);
            if ((sound = runs)) call->runs[n] = runs;
        }
        if (sound && call->bind) sound = call->bind(call);
    }
    bool done = RUN(run_all(c, graph));
    while (bound--)
        if (graph->calls[bound]->unbind) graph->calls[bound]->unbind(graph->calls[bound]);
    Borrowed none = {.count = 0};
    return finish(&none, done);
}

PyMethodDef graph_functions[] = {
    ROW(begin_graph), ROW(end_graph), ROW(replay_graph), {NULL, NULL, 0, NULL}};
