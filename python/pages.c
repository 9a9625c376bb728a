/* One layer of a serving engine's step, in one call: it stores the new keys and values in that
 * engine's pages, and attends over them.
 *
 * A short step computes for less time than Python takes to describe it. So what belongs to a layer
 * is read once, and what belongs to a step once for all layers. */
#include "inputs.h"
#include "pytorch.h"

#include "core/plan/engine.h"
#include "core/problem/checks.h"

#include <inttypes.h>

/* Part of a call: a layer's pages and options, or a step's lengths, table and `causal`. */
struct prepared {
    struct call call;
    struct inputs inputs;
    PyObject *tensors; /* which own the memory */
};

static const char prepared_name[] = "_attnd.prepared";

static void prepared_free(PyObject *capsule)
{
    struct prepared *prepared = PyCapsule_GetPointer(capsule, prepared_name);
    inputs_close(&prepared->inputs);
    call_free(&prepared->call);
    Py_DECREF(prepared->tensors);
    free(prepared);
}

static attn_status prepare(struct prepared *prepared, PyObject *options, attn_error *error)
{
    const struct request *request = &prepared->call.request;
    TRY(inputs_read(&prepared->inputs, &prepared->call, prepared->tensors, options, error));
    if (request->k.dtype && !(request->k.rank == 4 && request->k_strides.given &&
                              request->v.rank == 4 && request->v_strides.given))
        return attn_fail(error, ATTN_INVALID, "k",
                         "pages must be [pages, heads, page, head size], with contiguous rows");
    inputs_fill_copies(&prepared->inputs);
    return ATTN_OK;
}

/* Takes the tensors and the options of inputs_read. */
PyObject *module_prepare(PyObject *Py_UNUSED(module), PyObject *given)
{
    PyObject *tensors, *options;
    if (!PyArg_ParseTuple(given, "O!O!", &PyDict_Type, &tensors, &PyDict_Type, &options))
        return NULL;
    struct prepared *prepared = malloc(sizeof *prepared);
    if (!prepared)
        return PyErr_NoMemory();
    PyObject *capsule = PyCapsule_New(prepared, prepared_name, prepared_free);
    if (!capsule) {
        free(prepared);
        return NULL;
    }
    call_init(&prepared->call, CALL_ATTENTION);
    prepared->inputs.count = 0;
    prepared->tensors = Py_NewRef(tensors);
    attn_error error;
    if (prepare(prepared, options, &error) == ATTN_OK)
        return capsule;
    if (!PyErr_Occurred())
        raise_error(&error);
    Py_DECREF(capsule);
    return NULL;
}

/* The new keys or values. The pages hold them divided by `scale`. */
struct write {
    const int64_t *shape; /* of the pages; NULL if nothing is written */
    struct view rows, pages;
    float scale;
};

struct layer_call {
    struct session session;
    attn_tensor slots; /* [tokens]: a page's number times its size, plus a row; negative for none */
    struct write writes[2];
    attn_tensor output;
};

static attn_status read_tensor(PyObject *object, const char *name, int rank, enum kind kind,
                               attn_tensor *tensor, struct strides *strides, attn_error *error)
{
    if (!pytorch_read(object, tensor, strides) || tensor->rank != rank)
        return attn_fail(error, ATTN_INVALID, name,
                         "%s must be a plain tensor of rank %d on the CPU, with no gradient", name,
                         rank);
    TRY(check_tensor(tensor, name, kind, rank, error));
    return check_strides(tensor, strides, name, error);
}

static attn_status read_write(struct layer_call *call, enum side side, PyObject *object,
                              attn_error *error)
{
    const struct request *request = &call->session.invocation.call.request;
    const attn_tensor *pages = side == KEYS ? &request->k : &request->v;
    const char *name = side == KEYS ? "k" : "v";
    struct write *write = &call->writes[side];
    attn_tensor rows;
    struct strides strides;
    const int64_t *shape = rows.shape, tokens = call->slots.shape[0],
                  slots = pages->shape[BATCH] * pages->shape[ROW];
    TRY(check_tensor(pages, "pages", FLOATS | FP8, 4, error));
    TRY(read_tensor(object, name, 3, FLOATS, &rows, &strides, error));
    if (shape[0] < tokens || shape[1] != pages->shape[HEAD] || shape[2] != pages->shape[COLUMN] ||
        shape[2] > ATTN_MAX_HEAD_DIM)
        return attn_fail(error, ATTN_INVALID, name,
                         "%s has shape %s, which does not fit %" PRId64 " slots in pages of %s",
                         name, format_shape(shape, 3).text, tokens,
                         format_shape(pages->shape, 4).text);
    for (int64_t t = 0; t < tokens; t++)
        if (integer_at(&call->slots, t) >= slots)
            return attn_fail(error, ATTN_INVALID, "slots",
                             "slots[%" PRId64 "] is %" PRId64 ", but the pages have only %" PRId64,
                             t, integer_at(&call->slots, t), slots);
    write->shape = pages->shape;
    write->rows = view_strided(&rows, &strides, ATTN_BLHD);
    write->pages =
        view_strided(pages, side == KEYS ? &request->k_strides : &request->v_strides, ATTN_BHLD);
    return ATTN_OK;
}

/* q and the output may have rows of padding after the step's. */
static attn_status read_queries(struct layer_call *call, const struct request *step, PyObject *q,
                                PyObject *output, attn_error *error)
{
    struct request *request = &call->session.invocation.call.request;
    request->cu_seqlens_q = step->cu_seqlens_q;
    request->kv_lens = step->kv_lens;
    request->block_table = step->block_table;
    request->options.causal = step->options.causal;
    request->options.scale *= call->writes[KEYS].scale;
    TRY(check_tensor(&step->cu_seqlens_q, "cu_seqlens_q", INTEGERS, 1, error));
    TRY(read_tensor(q, "q", 3, FLOATS, &request->q, &request->q_strides, error));
    TRY(read_tensor(output, "out", 3, FLOATS, &call->output, &request->output_strides, error));
    int64_t *shape = request->q.shape, *given = call->output.shape;
    shape[0] = min64(shape[0], integer_at(&step->cu_seqlens_q, step->cu_seqlens_q.shape[0] - 1));
    int64_t wanted[] = {shape[0], shape[1], request->v.shape[COLUMN]};
    if (given[0] < wanted[0] || given[1] != wanted[1] || given[2] != wanted[2])
        return attn_fail(error, ATTN_INVALID, "out", "out has shape %s, but the output has %s",
                         format_shape(given, 3).text, format_shape(wanted, 3).text);
    request->options.out_dtype = call->output.dtype;
    return ATTN_OK;
}

/* `to` may be `from`. */
static void divide_row(const struct row_ops *ops, char *to, attn_dtype dtype, const char *from,
                       attn_dtype from_dtype, float divisor, int width)
{
    _Alignas(CACHE_LINE) float row[ATTN_MAX_HEAD_DIM];
    ops->to_f32(row, from, from_dtype, width);
    ops->store(to, dtype, row, divisor, width);
}

static const struct row_ops *ops_of(const struct layer_call *call)
{
    return call->session.invocation.service->engine->backend.ops;
}

static void store_token(void *context, int64_t token, struct worker *Py_UNUSED(worker))
{
    const struct layer_call *call = context;
    int64_t slot = integer_at(&call->slots, token);
    for (enum side side = KEYS; side <= VALUES && slot >= 0; side++) {
        const struct write *write = &call->writes[side];
        const int64_t *shape = write->shape;
        for (int64_t head = 0; shape && head < shape[HEAD]; head++) {
            const char *from = view_row(&write->rows, 0, head, token);
            char *to = view_row(&write->pages, slot / shape[ROW], head, slot % shape[ROW]);
            if (write->pages.dtype == write->rows.dtype && write->scale == 1)
                memcpy(to, from, (size_t)row_bytes(write->rows.dtype, shape[COLUMN]));
            else
                divide_row(ops_of(call), to, write->pages.dtype, from, write->rows.dtype,
                           write->scale, (int)shape[COLUMN]);
        }
    }
}

/* This rounds the output a second time, which is little beside the rounding of scaled pages. */
static void scale_output(void *context, int64_t token, struct worker *Py_UNUSED(worker))
{
    const struct layer_call *call = context;
    const struct problem *problem = &call->session.invocation.plan->problem;
    attn_dtype dtype = problem->output.dtype;
    for (int64_t head = 0; head < problem->q_heads; head++) {
        char *row = view_row(&problem->output, 0, head, token);
        divide_row(ops_of(call), row, dtype, row, dtype, 1 / call->writes[VALUES].scale,
                   problem->value_dim);
    }
}

static void for_each_token(struct layer_call *call, void (*run)(void *, int64_t, struct worker *),
                           int64_t tokens, int64_t elements_each)
{
    const double element_ns = 0.2;
    struct invocation *invocation = &call->session.invocation;
    struct job job = {run, call, tokens, element_ns * (double)(tokens * elements_each)};
    /* Nothing can stop it, so it cannot fail. */
    pool_run(invocation->service->engine->pool, &job,
             &(struct control){.team = invocation->call.request.team});
}

/* Without the GIL. A call that is invalid stores nothing. */
static attn_status compute(struct layer_call *call)
{
    struct invocation *invocation = &call->session.invocation;
    const struct request *request = &invocation->call.request;
    const int64_t *k = request->k.shape, *v = request->v.shape, *q = request->q.shape;
    if (request->q.dtype)
        TRY(invocation_plan(invocation));
    if (call->writes[KEYS].shape)
        for_each_token(call, store_token, call->slots.shape[0], k[HEAD] * (k[COLUMN] + v[COLUMN]));
    if (!request->q.dtype)
        return ATTN_OK;
    invocation->plan->outputs.output.data = call->output.data;
    TRY(attn_plan_execute(invocation->plan, invocation->error));
    if (call->writes[VALUES].scale != 1)
        for_each_token(call, scale_output, q[0], q[1] * v[COLUMN]);
    return ATTN_OK;
}

/* LAYER and STEP are prepared, and the layer gives `scale`. With None for STEP, nothing attends;
 * for SLOTS, nothing is stored; and for V, only the keys are. */
enum argument_index { LAYER, STEP, Q, OUTPUT, SLOTS, K, V, K_SCALE, V_SCALE, ARGUMENTS };

static attn_status read_call(struct layer_call *call, PyObject *const *arguments, attn_error *error)
{
    struct request *request = &call->session.invocation.call.request;
    const struct prepared *layer = PyCapsule_GetPointer(arguments[LAYER], prepared_name);
    if (!layer)
        return ATTN_INVALID;
    *request = layer->call.request;
    request->team = pytorch_team();
    for (enum side side = KEYS; side <= VALUES; side++) {
        const char *name = side == KEYS ? "k_scale" : "v_scale";
        float scale = (float)PyFloat_AsDouble(arguments[K_SCALE + side]);
        if (!(scale > 0 && isnormal(scale)))
            return attn_fail(error, ATTN_INVALID, name, "%s must be positive and finite", name);
        call->writes[side] = (struct write){.scale = scale};
    }
    if (arguments[SLOTS] != Py_None) {
        TRY(read_tensor(arguments[SLOTS], "slots", 1, INTEGERS, &call->slots, &(struct strides){0},
                        error));
        TRY(read_write(call, KEYS, arguments[K], error));
        if (arguments[V] != Py_None)
            TRY(read_write(call, VALUES, arguments[V], error));
    }
    if (arguments[STEP] == Py_None)
        return ATTN_OK;
    const struct prepared *step = PyCapsule_GetPointer(arguments[STEP], prepared_name);
    return step ? read_queries(call, &step->call.request, arguments[Q], arguments[OUTPUT], error)
                : ATTN_INVALID;
}

PyObject *engine_attend_pages(PyObject *self, PyObject *const *arguments, Py_ssize_t count)
{
    if (count != ARGUMENTS)
        return PyErr_Format(PyExc_TypeError, "attend_pages takes %d arguments", ARGUMENTS);
    struct layer_call call;
    struct session *session = &call.session;
    if (!pytorch_import() || !session_begin(session, self, false, Py_None))
        return NULL;
    attn_status status = read_call(&call, arguments, &session->error);
    if (status == ATTN_OK) {
        session_leave(session);
        status = session_finish(session, compute(&call));
    }
    return session_end(session, status == ATTN_OK ? Py_NewRef(Py_None) : NULL);
}
