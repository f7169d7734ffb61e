/* The module's gated MLPs, alone and as experts. */
#include "module.h"
#include "op_experts.h"

static int as_activation(PyObject *object, Activation *out) {
    static const char *const names[] = {
        [SILU] = "silu", [GELU_TANH] = "gelu_tanh", [CLAMPED] = "clamped"};
    const char *name;
    if (!PyArg_ParseTuple(object, "sf", &name, &out->limit)) return false;
    for (out->kind = SILU; out->kind <= CLAMPED; out->kind++)
        if (!strcmp(names[out->kind], name)) return true;
    return require(false, "unknown activation");
}

static int as_mlp(PyObject *object, Mlp *out) {
    const Matrix **m = out->matrices;
    *out = (Mlp){0};
    return PyArg_ParseTuple(object, "O&O&O&", as_matrix, &m[GATE], as_matrix, &m[UP], as_matrix,
                            &m[DOWN]) &&
           require(m[GATE]->rows == m[UP]->rows && m[GATE]->columns == m[UP]->columns &&
                       m[DOWN]->rows == m[GATE]->columns && m[DOWN]->columns == m[GATE]->rows,
                   "the matrices do not fit each other");
}

FUNCTION(gated_mlp) {
    Context *c;
    PyObject *x_object, *norm_object, *out_object;
    Mlp mlp;
    Activation activation;
    int accumulate;
    float scale;
    if (!PyArg_ParseTuple(args, "O&OOO&O&Opf", as_context, &c, &x_object, &norm_object, as_mlp,
                          &mlp, as_activation, &activation, &out_object, &accumulate, &scale))
        return NULL;
    Borrowed borrowed = {.count = 0};
    int tokens = token_count(x_object), width = mlp.matrices[DOWN]->rows;
    Py_ssize_t values = (Py_ssize_t)tokens * width;
    const float *x = borrow(&borrowed, x_object, values, 0);
    Norm norm = borrow_norm(&borrowed, norm_object, width);
    Output out = {borrow(&borrowed, out_object, values, PyBUF_WRITABLE), accumulate, scale};
    return finish(&borrowed, RUN(op_gated_mlp(c, x, tokens, norm, &mlp, activation, out)));
}

/* Experts whose sizes were checked once, when they were put together. */
typedef struct {
    PyObject *owner; /* of the matrices */
    Borrowed biases;
    Activation activation;
    int count;
    const Mlp *like; /* the first that is held */
    Mlp experts[];
} ExpertSet;

static void drop_expert_set(PyObject *capsule) {
    ExpertSet *set = PyCapsule_GetPointer(capsule, "experts");
    while (set->biases.count) PyBuffer_Release(&set->biases.views[--set->biases.count]);
    Py_DECREF(set->owner);
    PyMem_Free(set);
}

static int as_expert_set(PyObject *object, const ExpertSet **out) {
    return (*out = PyCapsule_GetPointer(object, "experts")) != NULL;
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
            require(matrix->type == first->type && matrix->rows == first->rows,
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
    Py_ssize_t count = PyTuple_Size(experts);
    if (!require(count > 0 && count <= MAX_EXPERTS, "too few or too many experts")) return NULL;
    ExpertSet *set = PyMem_Calloc(1, sizeof *set + sizeof(Mlp) * count);
    if (!set) return PyErr_NoMemory();
    *set = (ExpertSet){.owner = Py_NewRef(experts), .activation = activation, .count = (int)count};
    PyObject *capsule = PyCapsule_New(set, "experts", drop_expert_set);
    if (capsule && !fill_expert_set(set, biases)) Py_CLEAR(capsule);
    return capsule;
}

FUNCTION(route) {
    Context *c;
    PyObject *logits_object, *bias_object, *ids_object, *weights_object;
    Routing r;
    int sigmoid, normalise;
    if (!PyArg_ParseTuple(args, "O&O(iippfiiO)OO", as_context, &c, &logits_object, &r.count,
                          &r.used, &sigmoid, &normalise, &r.scale, &r.groups, &r.groups_used,
                          &bias_object, &ids_object, &weights_object) ||
        !require(r.count <= MAX_EXPERTS && least(r.used, r.groups_used) > 0 &&
                     r.groups_used <= r.groups && most(r.used, r.groups) <= MAX_USED &&
                     r.count % r.groups == 0 && r.used <= r.count / r.groups * r.groups_used,
                 "this routing is not supported"))
        return NULL;
    r.sigmoid = sigmoid;
    r.normalise = normalise;
    Borrowed borrowed = {.count = 0};
    Py_ssize_t tokens = token_count(logits_object);
    const float *logits = borrow(&borrowed, logits_object, tokens * r.count, 0);
    r.choice_bias = bias_object == Py_None ? NULL : borrow(&borrowed, bias_object, r.count, 0);
    void *ids = borrow(&borrowed, ids_object, tokens * r.used, PyBUF_WRITABLE);
    float *weights = borrow(&borrowed, weights_object, tokens * r.used, PyBUF_WRITABLE);
    return finish(&borrowed, RUN((op_route(c, &r, logits, (int)tokens, ids, weights), true)));
}

/* `object` is (used, ids, weights, the span's first, its stop). */
static Choices borrow_choices(Borrowed *borrowed, PyObject *object, Py_ssize_t tokens, int count) {
    Choices c = {0};
    PyObject *ids, *weights;
    if (PyErr_Occurred() ||
        !PyArg_ParseTuple(object, "iOOii", &c.used, &ids, &weights, &c.span.first, &c.span.stop) ||
        !require(c.used > 0 && c.used <= MAX_USED, "too few or too many experts are used"))
        return c;
    c.ids = (void *)borrow(borrowed, ids, tokens * c.used, 0);
    c.weights = borrow(borrowed, weights, tokens * c.used, 0);
    for (Py_ssize_t i = 0; c.ids && i < tokens * c.used; i++)
        if (!require(c.ids[i] > (i % c.used ? c.ids[i - 1] : -1) && c.ids[i] < count,
                     "a token's experts are out of range or out of order"))
            break;
    return c;
}

FUNCTION(run_experts) {
    Context *c;
    PyObject *x_object, *choices_object, *out_object;
    const ExpertSet *set;
    if (!PyArg_ParseTuple(args, "O&OO&O!O", as_context, &c, &x_object, as_expert_set, &set,
                          &PyTuple_Type, &choices_object, &out_object))
        return NULL;
    Borrowed borrowed = {.count = 0};
    Py_ssize_t tokens = token_count(x_object), width = set->like->matrices[DOWN]->rows;
    const float *x = borrow(&borrowed, x_object, tokens * width, 0);
    Choices choices = borrow_choices(&borrowed, choices_object, tokens, set->count);
    float *out = borrow(&borrowed, out_object, tokens * width, PyBUF_WRITABLE);
    for (Py_ssize_t i = 0; out && i < tokens * choices.used; i++) {
        int id = choices.ids[i];
        bool left_out = id < choices.span.first || id >= choices.span.stop;
        if (!require(left_out || set->experts[id].matrices[GATE], "a chosen expert is not held"))
            break;
    }
    return finish(&borrowed, RUN(op_experts(c, x, (int)tokens, set->experts, set->count,
                                            set->activation, choices, out)));
}

FUNCTION(begin_mixture) {
    Context *c;
    PyObject *x_object, *choices_object;
    const ExpertSet *set;
    if (!PyArg_ParseTuple(args, "O&OO&O!", as_context, &c, &x_object, as_expert_set, &set,
                          &PyTuple_Type, &choices_object))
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
    return finish(&none, RUN(mixture_add(c, set->experts, set->count, set->activation)));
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
