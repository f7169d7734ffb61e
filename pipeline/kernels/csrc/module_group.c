/* The module's messages and gathers within a group of ranks. */
#include "module.h"

#include <stdlib.h>

#include "group.h"

enum { MAX_GATHERED = 2 };

static bool report(Group *g, int member, Trouble trouble, double waited_s) {
    PyGILState_STATE state = PyGILState_Ensure();
    PyObject *result = PyObject_CallFunction(g->owner, "iid", member, (int)trouble, waited_s);
    if (g->is_silent) PyErr_Clear();
    Py_XDECREF(result);
    PyGILState_Release(state);
    return result;
}

static void drop_group(PyObject *capsule) {
    Group *dropped = PyCapsule_GetPointer(capsule, "group");
    Py_DECREF((PyObject *)dropped->owner);
    group_free(dropped);
}

static int as_group(PyObject *object, Group **out) {
    return (*out = PyCapsule_GetPointer(object, "group")) != NULL;
}

static bool parse_link(PyObject *object, Link *link) {
    unsigned long long socket, seal, unseal;
    const char *keys[2];
    Py_ssize_t sizes[2];
    if (!PyArg_ParseTuple(object, "KKKy#y#", &socket, &seal, &unseal, &keys[0], &sizes[0], &keys[1],
                          &sizes[1]) ||
        !require(sizes[0] == KEY_BYTES && sizes[1] == KEY_BYTES, "a key has the wrong size"))
        return false;
    *link = (Link){(Socket)socket, (Seal *)(uintptr_t)seal, (Unseal *)(uintptr_t)unseal, {0}, {0}};
    memcpy(link->out.key, keys[0], KEY_BYTES);
    memcpy(link->in.key, keys[1], KEY_BYTES);
    return true;
}

FUNCTION(group) {
    PyObject *links, *callback;
    int own;
    if (!PyArg_ParseTuple(args, "O!iO", &PyList_Type, &links, &own, &callback)) return NULL;
    Py_ssize_t members = PyList_Size(links);
    if (!require(members <= MAX_MEMBERS && own >= 0 && own < members, "no such member"))
        return NULL;
    Group *made = calloc(1, sizeof *made + sizeof(Link) * members);
    if (!made) return PyErr_NoMemory();
    *made = (Group){(int)members, own, report, .owner = Py_NewRef(callback)};
    PyObject *capsule = PyCapsule_New(made, "group", drop_group);
    for (int i = 0; capsule && i < members; i++)
        if (i != own && !parse_link(PyList_GetItem(links, i), &made->links[i])) Py_CLEAR(capsule);
    return capsule;
}

static bool is_other(const Group *g, int member) {
    return require(member >= 0 && member < g->members && member != g->own, "no such member");
}

static bool send_bytes(Group *g, int member, const Py_buffer *data) {
    uint8_t *room = group_reserve(g, member, (size_t)data->len);
    if (room) memcpy(room, data->buf, (size_t)data->len);
    return room && group_send(g, member, (size_t)data->len);
}

FUNCTION(send_message) {
    Group *g;
    int member;
    Borrowed borrowed = {.count = 1};
    if (!PyArg_ParseTuple(args, "O&iy*", as_group, &g, &member, &borrowed.views[0])) return NULL;
    is_other(g, member);
    return finish(&borrowed, RUN(send_bytes(g, member, &borrowed.views[0])));
}

FUNCTION(flush_messages) {
    Group *g;
    Borrowed none = {.count = 0};
    return PyArg_ParseTuple(args, "O&", as_group, &g) ? finish(&none, RUN(group_flush(g))) : NULL;
}

FUNCTION(receive_message) {
    Group *g;
    int member;
    Py_ssize_t limit;
    if (!PyArg_ParseTuple(args, "O&in", as_group, &g, &member, &limit) || !is_other(g, member) ||
        !require(limit >= 0 && limit <= MAX_MESSAGE, "the limit is out of range"))
        return NULL;
    size_t bytes = (size_t)limit;
    const uint8_t *contents = NULL;
    if (!RUN((contents = group_receive(g, member, &bytes)))) return NULL;
    return PyByteArray_FromStringAndSize((const char *)contents, (Py_ssize_t)bytes);
}

FUNCTION(has_message) {
    Group *g;
    int member;
    double seconds;
    if (!PyArg_ParseTuple(args, "O&id", as_group, &g, &member, &seconds) || !is_other(g, member))
        return NULL;
    return PyBool_FromLong(RUN(group_has_message(g, member, seconds)));
}

FUNCTION(group_totals) {
    Group *g;
    if (!PyArg_ParseTuple(args, "O&", as_group, &g)) return NULL;
    return Py_BuildValue("KKd", (unsigned long long)g->gathers, (unsigned long long)g->bytes_sent,
                         g->waited_s);
}

struct gather {
    Call call;
    Group *group;
    int finishes, to, count;
    Columns arrays[MAX_GATHERED];
};
RUNS(gather, (a->finishes ? gather_finish : gather_begin)(a->group, a->arrays, a->count, a->to))

/* `object` is (own, whole, rows, edges, accumulate). Only a receiver needs the whole. */
static void borrow_columns(Borrowed *borrowed, PyObject *object, const Group *g, bool receives,
                           Columns *out) {
    PyObject *own, *whole, *edges;
    int rows, accumulate;
    if (PyErr_Occurred() ||
        !PyArg_ParseTuple(object, "OOiO!p", &own, &whole, &rows, &PyTuple_Type, &edges,
                          &accumulate) ||
        !require(rows >= 0 && PyTuple_Size(edges) == g->members + 1, "the edges do not fit"))
        return;
    *out = (Columns){.rows = (size_t)rows, .accumulate = accumulate};
    for (int i = 0; i <= g->members; i++) {
        long edge = PyLong_AsLong(PyTuple_GetItem(edges, i));
        if (!require(i ? edge >= out->edges[i - 1] && edge <= MAX_SIZE : !edge,
                     "the edges do not rise from 0"))
            return;
        out->edges[i] = (int)edge;
    }
    Py_ssize_t width = out->edges[g->own + 1] - out->edges[g->own];
    if (width) out->own = borrow(borrowed, own, rows * width, 0);
    Py_ssize_t values = (Py_ssize_t)rows * out->edges[g->members];
    if (receives) out->whole = borrow(borrowed, whole, values, PyBUF_WRITABLE);
}

FUNCTION(gather) {
    PyObject *context, *arrays;
    Context *c = NULL;
    struct gather a = {.call = CALL_OF(gather)};
    if (!PyArg_ParseTuple(args, "OO&O!ip", &context, as_group, &a.group, &PyTuple_Type, &arrays,
                          &a.to, &a.finishes) ||
        (context != Py_None && !as_context(context, &c)) ||
        !require(PyTuple_Size(arrays) <= MAX_GATHERED && a.to >= EVERYONE &&
                     a.to < a.group->members && (!a.finishes || a.group->open_gathers),
                 "there is no such gather"))
        return NULL;
    Borrowed borrowed = {.count = 0};
    bool receives = a.to == EVERYONE || a.to == a.group->own;
    for (; a.count < PyTuple_Size(arrays); a.count++)
        borrow_columns(&borrowed, PyTuple_GetItem(arrays, a.count), a.group, receives,
                       &a.arrays[a.count]);
    return submit(c, &a.call, args, &borrowed);
}

PyMethodDef group_functions[] = {ROW(group),           ROW(send_message),    ROW(flush_messages),
                                 ROW(receive_message), ROW(has_message),     ROW(group_totals),
                                 ROW(gather),          {NULL, NULL, 0, NULL}};
