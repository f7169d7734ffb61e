/* The Python functions of reader.h. */
#include "module.h"
#include "reader.h"

static void drop_reader(PyObject *capsule) { reader_free(PyCapsule_GetPointer(capsule, "reader")); }

static int as_reader(PyObject *object, Reader **out) {
    return (*out = PyCapsule_GetPointer(object, "reader")) != NULL;
}

FUNCTION(reader) {
    int chunk, threads;
    if (!PyArg_ParseTuple(args, "ii", &chunk, &threads) ||
        !require(chunk > 0 && chunk % 4096 == 0 && threads > 0, "no threads, or a bad chunk"))
        return NULL;
    Reader *made = reader_new((size_t)chunk, threads);
    if (!made) return PyErr_NoMemory();
    return PyCapsule_New(made, "reader", drop_reader);
}

FUNCTION(stop_reader) {
    Reader *r;
    Borrowed none = {.count = 0};
    if (!PyArg_ParseTuple(args, "O&", as_reader, &r)) return NULL;
    return finish(&none, RUN((reader_stop(r), true)));
}

FUNCTION(serve_reader) {
    Reader *r;
    int index;
    int64_t ticket = -1;
    if (!PyArg_ParseTuple(args, "O&i", as_reader, &r, &index) ||
        !require(index >= 0 && index < reader_threads(r), "there is no such thread"))
        return NULL;
    RUN((ticket = reader_serve(r, index), true));
    return PyLong_FromLongLong(ticket);
}

FUNCTION(end_piece) {
    Reader *r;
    int index, succeeded;
    if (!PyArg_ParseTuple(args, "O&ip", as_reader, &r, &index, &succeeded) ||
        !require(index >= 0 && index < reader_threads(r), "there is no such thread"))
        return NULL;
    reader_end_piece(r, index, succeeded);
    Py_RETURN_NONE;
}

FUNCTION(totals_read) {
    Reader *r;
    if (!PyArg_ParseTuple(args, "O&", as_reader, &r)) return NULL;
    Totals totals = reader_totals(r);
    return Py_BuildValue("Ldd", (long long)totals.bytes, totals.read_s, totals.repack_s);
}

typedef struct {
    PyObject *owner; /* of the reader, the context and the matrices */
    Reader *reader;
    Fill fill;
    Placement placements[];
} OwnedFill;

static int as_fill(PyObject *object, OwnedFill **out) {
    return (*out = PyCapsule_GetPointer(object, "fill")) != NULL;
}

/* It waits with the GIL, so Python keeps a fill of its own pieces until that has an outcome. */
static void free_fill(PyObject *capsule) {
    OwnedFill *owned = PyCapsule_GetPointer(capsule, "fill");
    if (owned->fill.outcome == FILLING) {
        fill_drop(owned->reader, &owned->fill);
        fill_await(owned->reader, &owned->fill);
    }
    Py_DECREF(owned->owner);
    PyMem_Free(owned);
}

/* Queues `owned`, whose fill is set, and gives it to Python. */
static PyObject *start_owned(Reader *r, OwnedFill *owned, PyObject *args) {
    PyObject *capsule = PyErr_Occurred() ? NULL : PyCapsule_New(owned, "fill", free_fill);
    if (!capsule) {
        PyMem_Free(owned);
        return NULL;
    }
    owned->owner = Py_NewRef(args);
    owned->reader = r;
    fill_start(r, &owned->fill);
    return capsule;
}

FUNCTION(start_pieces) {
    Reader *r;
    long long ticket;
    int count, prefetch;
    if (!PyArg_ParseTuple(args, "O&Lip", as_reader, &r, &ticket, &count, &prefetch)) return NULL;
    OwnedFill *owned = PyMem_Calloc(1, sizeof *owned);
    if (!owned) return PyErr_NoMemory();
    owned->fill = (Fill){.prefetch = prefetch, .count = count, .ticket = ticket};
    return start_owned(r, owned, args);
}

FUNCTION(start_fill) {
    Reader *r;
    Context *c;
    PyObject *places;
    int prefetch;
    if (!PyArg_ParseTuple(args, "O&O&O!p", as_reader, &r, as_context, &c, &PyTuple_Type, &places,
                          &prefetch))
        return NULL;
    int count = token_count(places);
    OwnedFill *owned = PyMem_Calloc(1, sizeof *owned + sizeof(Placement) * count);
    if (!owned) return PyErr_NoMemory();
    for (int i = 0; i < count && !PyErr_Occurred(); i++) {
        Placement *p = &owned->placements[i];
        long long file = 0, offset = 0;
        if (PyArg_ParseTuple(PyTuple_GetItem(places, i), "O&LL", as_matrix, &p->matrix, &file,
                             &offset))
            require((p->offset = offset) >= 0, "the offset is negative");
        p->file = (File)file;
    }
    owned->fill = (Fill){prefetch, count, owned->placements, .kernels = c->kernels};
    return start_owned(r, owned, args);
}

FUNCTION(fill_outcome) {
    OwnedFill *owned;
    if (!PyArg_ParseTuple(args, "O&", as_fill, &owned)) return NULL;
    return PyLong_FromLong(owned->fill.outcome);
}

static PyObject *steer(PyObject *args, void action(Reader *, Fill *)) {
    OwnedFill *owned;
    Borrowed none = {.count = 0};
    if (!PyArg_ParseTuple(args, "O&", as_fill, &owned)) return NULL;
    bool over = owned->fill.outcome != FILLING;
    return finish(&none, over || RUN((action(owned->reader, &owned->fill), true)));
}
FUNCTION(hurry_fill) { return steer(args, fill_hurry); }
FUNCTION(drop_fill) { return steer(args, fill_drop); }
FUNCTION(await_fill) { return steer(args, fill_await); }

PyMethodDef reader_functions[] = {ROW(reader),       ROW(stop_reader),  ROW(serve_reader),
                                  ROW(end_piece),    ROW(totals_read),  ROW(start_fill),
                                  ROW(start_pieces), ROW(fill_outcome), ROW(hurry_fill),
                                  ROW(drop_fill),    ROW(await_fill),   {NULL, NULL, 0, NULL}};
