/* The module's experts that a rank shares with its peers. */
#include "module_mlp.h"
#include "op_expert_peers.h"

typedef struct {
    ExpertPeer peer;
    PyObject *group; /* keeps it alive */
} OwnedPeer;

static void drop_peer(PyObject *capsule) {
    OwnedPeer *owned = PyCapsule_GetPointer(capsule, "peer");
    Py_XDECREF(owned->group);
    PyMem_Free(owned);
}

static int as_peer(PyObject *object, OwnedPeer **out) {
    return (*out = PyCapsule_GetPointer(object, "peer")) != NULL;
}

FUNCTION(expert_peer) {
    if (!PyArg_ParseTuple(args, "")) return NULL;
    OwnedPeer *owned = PyMem_Calloc(1, sizeof *owned);
    return owned ? PyCapsule_New(owned, "peer", drop_peer) : PyErr_NoMemory();
}

FUNCTION(use_group) {
    OwnedPeer *owned;
    PyObject *capsule;
    if (!PyArg_ParseTuple(args, "O&O", as_peer, &owned, &capsule)) return NULL;
    Group *group = capsule == Py_None ? NULL : PyCapsule_GetPointer(capsule, "group");
    if (PyErr_Occurred() || !require(!group || (group->members == 2 && !group->own), "not a pair"))
        return NULL;
    if (group) group->is_silent = true;
    if (group && capsule != owned->group) {
        Py_XDECREF(owned->group);
        owned->group = Py_NewRef(capsule);
        owned->peer = (ExpertPeer){.jobs = owned->peer.jobs, .bytes = owned->peer.bytes};
    }
    owned->peer.group = group;
    Py_RETURN_NONE;
}

FUNCTION(peer_state) {
    OwnedPeer *owned;
    if (!PyArg_ParseTuple(args, "O&", as_peer, &owned)) return NULL;
    return Py_BuildValue("KKN", (unsigned long long)owned->peer.jobs,
                         (unsigned long long)owned->peer.bytes,
                         PyBool_FromLong(owned->peer.failed));
}

struct shared_experts {
    Call call;
    const float *x;
    int tokens, layer, count;
    const ExpertSet *set;
    Choices choices;
    Holding peers[MAX_PEERS];
    float *out;
};
RUNS(shared_experts,
     op_shared_experts(c, a->x, a->tokens, a->set->experts, a->set->count, a->set->activation,
                       a->choices, a->layer, a->peers, a->count, a->out))

FUNCTION(shared_experts) {
    Context *c;
    PyObject *x, *choices, *peers, *out;
    struct shared_experts a = {.call = CALL_OF(shared_experts)};
    if (!PyArg_ParseTuple(args, "O&OO&O!iO!O", as_context, &c, &x, as_expert_set, &a.set,
                          &PyTuple_Type, &choices, &a.layer, &PyTuple_Type, &peers, &out) ||
        !is_whole(a.set->like) ||
        !require((a.tokens = token_count(x)) > 0 && a.tokens <= MAX_JOB_TOKENS &&
                     PyTuple_Size(peers) <= MAX_PEERS,
                 "too few or too many tokens or peers"))
        return NULL;
    for (int e = 0; e < a.set->count; e++)
        if (!require(a.set->experts[e].matrices[GATE], "an expert is not held")) return NULL;
    for (int stop = 0; a.count < PyTuple_Size(peers); stop = a.peers[a.count++].held.stop) {
        OwnedPeer *owned;
        Span *held = &a.peers[a.count].held;
        if (!PyArg_ParseTuple(PyTuple_GetItem(peers, a.count), "O&ii", as_peer, &owned,
                              &held->first, &held->stop) ||
            !require(stop <= held->first && held->first < held->stop, "the ranges must ascend"))
            return NULL;
        a.peers[a.count].peer = &owned->peer;
    }
    Borrowed borrowed = {.count = 0};
    Py_ssize_t values = (Py_ssize_t)a.tokens * a.set->like->matrices[DOWN]->rows;
    a.choices = borrow_choices(&borrowed, choices, a.tokens, a.set->count);
    a.choices.span = (Span){0, MAX_EXPERTS};
    a.x = borrow(&borrowed, x, values, 0);
    a.out = borrow(&borrowed, out, values, PyBUF_WRITABLE);
    return submit(c, &a.call, args, &borrowed);
}

FUNCTION(answer_job) {
    Context *c;
    const ExpertSet *set;
    int used;
    PyObject *answer;
    Borrowed borrowed = {.count = 1};
    const Py_buffer *job = &borrowed.views[0];
    if (!PyArg_ParseTuple(args, "O&O&iy*O", as_context, &c, as_expert_set, &set, &used,
                          &borrowed.views[0], &answer))
        return NULL;
    int64_t bytes = 0;
    if (is_whole(set->like) &&
        require((size_t)job->len >= sizeof(JobHeader) && (uintptr_t)job->buf % 4 == 0 &&
                    ((const JobHeader *)job->buf)->used == (uint32_t)used,
                "a job does not fit the experts")) {
        Py_ssize_t room = 1 + (Py_ssize_t)MAX_JOB_TOKENS * used * set->like->matrices[DOWN]->rows;
        float *to = borrow(&borrowed, answer, room, PyBUF_WRITABLE);
        if (RUN((bytes = op_answer_job(c, job->buf, (size_t)job->len, set->experts, set->count,
                                       set->activation, to)) >= 0))
            require(bytes, "a job does not fit the experts");
    }
    PyObject *done = finish(&borrowed, bytes >= 0);
    Py_XDECREF(done);
    return done ? PyLong_FromLongLong(bytes) : NULL;
}

PyMethodDef peer_functions[] = {ROW(expert_peer),    ROW(use_group),  ROW(peer_state),
                                ROW(shared_experts), ROW(answer_job), {NULL, NULL, 0, NULL}};
