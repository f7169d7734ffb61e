/* The module's gated MLPs, alone and as experts. */
#include "module_mlp.h"

/* A member of a group has only some rows of each matrix, and runs the two halves apart. */
static int as_mlp(PyObject *object, Mlp *out) {
    const Matrix **m = out->matrices;
    *out = (Mlp){0};
    return PyArg_ParseTuple(object, "O&O&O&", as_matrix, &m[GATE], as_matrix, &m[UP], as_matrix,
                            &m[DOWN]) &&
           require(m[GATE]->rows == m[UP]->rows && m[GATE]->columns == m[UP]->columns,
                   "the matrices do not fit each other");
}

struct gated_mlp {
    Call call;
    const float *x;
    int tokens, stops_half_way;
    Norm norm;
    Mlp mlp;
    Activation activation;
    Output out;
};
RUNS(gated_mlp, a->stops_half_way
                    ? op_gated(c, a->x, a->tokens, a->norm, &a->mlp, a->activation, a->out.values)
                    : op_gated_mlp(c, a->x, a->tokens, a->norm, &a->mlp, a->activation, a->out))

FUNCTION(gated_mlp) {
    Context *c;
    PyObject *x, *norm, *out;
    int accumulate;
    struct gated_mlp a = {.call = CALL_OF(gated_mlp)};
    if (!PyArg_ParseTuple(args, "O&OOO&O&Opfp", as_context, &c, &x, &norm, as_mlp, &a.mlp,
                          as_activation, &a.activation, &out, &accumulate, &a.out.scale,
                          &a.stops_half_way) ||
        !(a.stops_half_way || is_whole(&a.mlp)))
        return NULL;
    Borrowed borrowed = {.count = 0};
    Py_ssize_t tokens = a.tokens = token_count(x), columns = a.mlp.matrices[GATE]->columns;
    Py_ssize_t width = a.mlp.matrices[a.stops_half_way ? GATE : DOWN]->rows;
    a.x = borrow(&borrowed, x, tokens * columns, 0);
    a.norm = borrow_norm(&borrowed, norm, (int)columns);
    a.out.values = borrow(&borrowed, out, tokens * width, PyBUF_WRITABLE);
    a.out.accumulate = accumulate;
    return submit(c, &a.call, args, &borrowed);
}

static void drop_expert_set(PyObject *capsule) {
    ExpertSet *set = PyCapsule_GetPointer(capsule, "experts");
    while (set->biases.count) PyBuffer_Release(&set->biases.views[--set->biases.count]);
    Py_DECREF(set->owner);
    PyMem_Free(set);
}

static bool fill_expert_set(ExpertSet *set, PyObject *const biases[3]) {
    for (int e = 0; e < set->count; e++) {
        PyObject *expert = PyTuple_GetItem(set->owner, e);
        if (expert != Py_None && !as_mlp(expert, &set->experts[e])) return false;
    }
    if (!require((set->like = first_held(set->experts, set->count)), "no expert is held"))
        return false;
    for (int i = GATE; i <= DOWN; i++) {
        const Matrix *first = set->like->matrices[i];
        Py_ssize_t rows = first->rows;
        const float *bias =
            biases[i] == Py_None ? NULL : borrow(&set->biases, biases[i], set->count * rows, 0);
        for (int e = 0; e < set->count; e++) {
            const Matrix *matrix = set->experts[e].matrices[i];
            if (!matrix) continue;
            require(matrix->type == first->type && matrix->rows == first->rows &&
                        matrix->columns == first->columns,
                    "the experts differ in type or shape");
            set->experts[e].biases[i] = bias ? bias + e * rows : NULL;
        }
    }
    return !PyErr_Occurred();
}

FUNCTION(expert_set) {
    PyObject *experts, *biases[3];
    Activation activation;
    if (!PyArg_ParseTuple(args, "O!(OOO)O&", &PyTuple_Type, &experts, &biases[GATE], &biases[UP],
                          &biases[DOWN], as_activation, &activation))
        return NULL;
    if (activation.kind == RELU2) biases[GATE] = biases[UP];
    Py_ssize_t count = PyTuple_Size(experts);
    if (!require(count > 0 && count <= MAX_EXPERTS, "too few or too many experts")) return NULL;
    ExpertSet *set = PyMem_Calloc(1, sizeof *set + sizeof(Mlp) * count);
    if (!set) return PyErr_NoMemory();
    *set = (ExpertSet){.owner = Py_NewRef(experts), .activation = activation, .count = (int)count};
    PyObject *capsule = PyCapsule_New(set, "experts", drop_expert_set);
    if (capsule && !fill_expert_set(set, biases)) Py_CLEAR(capsule);
    return capsule;
}

struct route {
    Call call;
    Routing routing;
    const float *logits;
    int tokens;
    int32_t *ids;
    float *weights;
};
RUNS(route, (op_route(c, &a->routing, a->logits, a->tokens, a->ids, a->weights), true))

FUNCTION(route) {
    Context *c;
    PyObject *logits_object, *bias_object, *scales, *counts, *ids_object, *weights_object;
    Routing r;
    int sigmoid, normalise, root_softplus;
    if (!PyArg_ParseTuple(args, "O&O(iippfiiOOp)OOO", as_context, &c, &logits_object, &r.count,
                          &r.used, &sigmoid, &normalise, &r.scale, &r.groups, &r.groups_used,
                          &bias_object, &scales, &root_softplus, &counts, &ids_object,
                          &weights_object) ||
        !require(r.count <= MAX_EXPERTS && least(r.used, r.groups_used) > 0 &&
                     r.groups_used <= r.groups && most(r.used, r.groups) <= MAX_USED &&
                     r.count % r.groups == 0 && r.used <= r.count / r.groups * r.groups_used,
                 "this routing is not supported"))
        return NULL;
    r.sigmoid = sigmoid;
    r.normalise = normalise;
    r.root_softplus = root_softplus;
    Borrowed borrowed = {.count = 0};
    Py_ssize_t tokens = token_count(logits_object);
    const float *logits = borrow(&borrowed, logits_object, tokens * r.count, 0);
    r.choice_bias = bias_object == Py_None ? NULL : borrow(&borrowed, bias_object, r.count, 0);
    r.expert_scales = scales == Py_None ? NULL : borrow(&borrowed, scales, r.count, 0);
    r.counts = counts == Py_None ? NULL : borrow(&borrowed, counts, tokens * r.count, 0);
    void *ids = borrow(&borrowed, ids_object, tokens * r.used, PyBUF_WRITABLE);
    float *weights = borrow(&borrowed, weights_object, tokens * r.used, PyBUF_WRITABLE);
    struct route a = {CALL_OF(route), r, logits, (int)tokens, ids, weights};
    return submit(c, &a.call, args, &borrowed);
}

enum { BOTH_HALVES, FIRST_HALF, SECOND_HALF };

struct run_experts {
    Call call;
    Source x;
    int tokens, halves;
    const ExpertSet *set;
    Choices choices;
    float *out;
};

static bool run_halves(Context *c, const struct run_experts *a) {
    const ExpertSet *set = a->set;
    for (size_t i = 0; i < (size_t)a->tokens * a->choices.used; i++) {
        int id = a->choices.ids[i];
        bool left_out = id < a->choices.span.first || id >= a->choices.span.stop;
        if (!left_out && (id >= set->count || !set->experts[id].matrices[GATE])) {
            PyGILState_STATE state = PyGILState_Ensure();
            require(false, "a chosen expert is not held");
            PyGILState_Release(state);
            return false;
        }
    }
    if (a->halves == SECOND_HALF)
        return op_sum_experts(c, a->x, a->tokens, set->experts, set->count, a->choices, a->out);
    return (a->halves == FIRST_HALF ? op_gated_experts : op_experts)(
        c, a->x.floats, a->tokens, set->experts, set->count, set->activation, a->choices, a->out);
}
RUNS(run_experts, run_halves(c, a))

FUNCTION(run_experts) {
    Context *c;
    PyObject *x, *choices, *out;
    int is_packed;
    struct run_experts a = {.call = CALL_OF(run_experts)};
    if (!PyArg_ParseTuple(args, "O&OpiO&O!Oi", as_context, &c, &x, &is_packed, &a.tokens,
                          as_expert_set, &a.set, &PyTuple_Type, &choices, &out, &a.halves) ||
        !require(a.tokens >= 0 && a.tokens <= MAX_SIZE && (!is_packed || a.halves == SECOND_HALF),
                 "these rows do not fit the experts") ||
        !(a.halves == FIRST_HALF || a.halves == SECOND_HALF || is_whole(a.set->like)))
        return NULL;
    Borrowed borrowed = {.count = 0};
    const Matrix *const *like = a.set->like->matrices;
    a.choices = borrow_choices(&borrowed, choices, a.tokens, a.set->count);
    Py_ssize_t tokens = a.tokens, uses = tokens * a.choices.used;
    a.x = a.halves == SECOND_HALF ? borrow_source(&borrowed, x, is_packed, uses, like + DOWN, 1)
                                  : borrow_source(&borrowed, x, false, tokens, like, 1);
    Py_ssize_t values =
        a.halves == FIRST_HALF ? uses * like[GATE]->rows : tokens * like[DOWN]->rows;
    a.out = borrow(&borrowed, out, values, PyBUF_WRITABLE);
    return submit(c, &a.call, args, &borrowed);
}

FUNCTION(begin_mixture) {
    Context *c;
    PyObject *x_object, *choices_object;
    const ExpertSet *set;
    if (!PyArg_ParseTuple(args, "O&OO&O!", as_context, &c, &x_object, as_expert_set, &set,
                          &PyTuple_Type, &choices_object) ||
        !is_whole(set->like))
        return NULL;
    Borrowed borrowed = {.count = 0};
    Py_ssize_t tokens = token_count(x_object), width = set->like->matrices[DOWN]->rows;
    const float *x = borrow(&borrowed, x_object, tokens * width, 0);
    Choices choices = borrow_choices(&borrowed, choices_object, tokens, set->count);
    return finish(&borrowed, RUN(mixture_begin(c, x, (int)tokens, set->like, choices)));
}

FUNCTION(add_to_mixture) {
    Context *c;
    const ExpertSet *set;
    if (!PyArg_ParseTuple(args, "O&O&", as_context, &c, as_expert_set, &set) ||
        !require(mixture_takes(c, set->like), "no mixture of such experts has begun"))
        return NULL;
    Borrowed none = {.count = 0};
    return finish(&none, RUN(mixture_add(c, set->experts, set->count, set->activation, NULL, 0)));
}

FUNCTION(finish_mixture) {
    Context *c;
    Borrowed borrowed = {.count = 1};
    Py_buffer *out = &borrowed.views[0];
    if (!PyArg_ParseTuple(args, "O&w*", as_context, &c, out)) return NULL;
    require(out->itemsize == sizeof(float) && mixture_is_whole(c, out->len / sizeof(float)),
            "a chosen expert is not held, or the sum has the wrong size");
    return finish(&borrowed, RUN((mixture_finish(c, out->buf), true)));
}

PyMethodDef mlp_functions[] = {ROW(gated_mlp),      ROW(expert_set),      ROW(route),
                               ROW(run_experts),    ROW(begin_mixture),   ROW(add_to_mixture),
                               ROW(finish_mixture), {NULL, NULL, 0, NULL}};
