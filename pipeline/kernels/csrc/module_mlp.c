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
    Mlp experts[];
} ExpertSet;

static void drop_expert_set(PyObject *capsule) {
    ExpertSet *set = PyCapsule_GetPointer(capsule, "experts");
    while (set->biases.count) PyBuffer_Release(&set->biases.views[--set->biases.count]);
    Py_DECREF(set->owner);
    PyMem_Free(set);
}

static bool fill_expert_set(ExpertSet *set, PyObject *const biases[3]) {
    for (int e = 0; e < set->count; e++)
        if (!as_mlp(PyTuple_GetItem(set->owner, e), &set->experts[e])) return false;
    for (int i = GATE; i <= DOWN; i++) {
        const Matrix *first = set->experts[0].matrices[i];
        Py_ssize_t rows = first->rows;
        const float *bias =
            biases[i] == Py_None ? NULL : borrow(&set->biases, biases[i], set->count * rows, 0);
        for (int e = 0; e < set->count; e++) {
            const Matrix *matrix = set->experts[e].matrices[i];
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

FUNCTION(run_experts) {
    Context *c;
    PyObject *x_object, *set_object, *ids_object, *weights_object, *out_object;
    const ExpertSet *set;
    int used;
    if (!PyArg_ParseTuple(args, "O&OOiOOO", as_context, &c, &x_object, &set_object, &used,
                          &ids_object, &weights_object, &out_object) ||
        !(set = PyCapsule_GetPointer(set_object, "experts")) ||
        !require(used > 0 && used <= MAX_USED, "too few or too many experts are used"))
        return NULL;
    Borrowed borrowed = {.count = 0};
    Py_ssize_t tokens = token_count(x_object), width = set->experts[0].matrices[DOWN]->rows;
    const float *x = borrow(&borrowed, x_object, tokens * width, 0);
    const int32_t *ids = (void *)borrow(&borrowed, ids_object, tokens * used, 0);
    const float *weights = borrow(&borrowed, weights_object, tokens * used, 0);
    float *out = borrow(&borrowed, out_object, tokens * width, PyBUF_WRITABLE);
    for (Py_ssize_t i = 0; ids && i < tokens * used; i++)
        if (!require(ids[i] > (i % used ? ids[i - 1] : -1) && ids[i] < set->count,
                     "a token's experts are out of range or out of order"))
            break;
    return finish(&borrowed, RUN(op_experts(c, x, (int)tokens, set->experts, set->count,
                                            set->activation, used, ids, weights, out)));
}

PyMethodDef mlp_functions[] = {
    ROW(gated_mlp), ROW(expert_set), ROW(route), ROW(run_experts), {NULL, NULL, 0, NULL}};
