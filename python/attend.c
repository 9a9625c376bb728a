/* The attention operations on Python's own memory, with no body to decode and no reply to encode.
 */
#include "inputs.h"

#include "core/problem/checks.h"

struct attention {
    struct session session;
    struct inputs inputs;
    struct memory outputs[MAX_CALL_OUTPUTS];
};

/* Without the GIL. */
static attn_status make_plan(struct attention *attention)
{
    struct invocation *invocation = &attention->session.invocation;
    if (invocation->message.cache)
        TRY(invocation_hold(invocation));
    inputs_fill_copies(&attention->inputs);
    return invocation_plan(invocation);
}

static attn_status check_output(const struct memory *memory, const attn_tensor *wanted,
                                attn_error *error)
{
    const attn_tensor *given = &memory->tensor;
    if (given->dtype != wanted->dtype || given->rank != wanted->rank ||
        memcmp(given->shape, wanted->shape, sizeof *given->shape * (size_t)given->rank) != 0)
        return attn_fail(
            error, ATTN_INVALID, "out", "out is %s %s, but the output is %s %s",
            attn_dtype_name(given->dtype), format_shape(given->shape, given->rank).text,
            attn_dtype_name(wanted->dtype), format_shape(wanted->shape, wanted->rank).text);
    if (memory_repeats(memory))
        return attn_fail(error, ATTN_INVALID, "out",
                         "out is broadcast, so its elements share memory");
    return ATTN_OK;
}

/* `place(name, dtype, shape)` describes where the output is to go. */
static attn_status place_output(struct attention *attention, const struct output_field *field,
                                PyObject *place, attn_error *error)
{
    attn_plan *plan = attention->session.invocation.plan;
    attn_tensor *tensor = output_tensor(&plan->outputs, field);
    struct memory *memory = &attention->outputs[field - output_fields];
    static const char formats[][ATTN_MAX_RANK + 5] = {"ss(LL)", "ss(LLL)", "ss(LLLL)"};
    const int64_t *shape = tensor->shape;
    PyObject *description = PyObject_CallFunction(
        place, formats[tensor->rank - 2], field->name, attn_dtype_name(tensor->dtype),
        (long long)shape[0], (long long)shape[1], (long long)shape[2], (long long)shape[3]);
    if (!description)
        return ATTN_INVALID;
    attn_status status = memory_open(memory, description, "out", true, error);
    Py_DECREF(description);
    TRY(status);
    TRY(check_output(memory, tensor, error));
    bool apart = false; /* inputs are still read after the first rows are written */
    for (int i = 0; i < attention->inputs.count; i++)
        apart |= memories_overlap(memory, &attention->inputs.memories[i]);
    struct strides *strides =
        tensor == &plan->outputs.output ? &plan->request.output_strides : NULL;
    return memory_lend(memory, apart, tensor, strides) ? ATTN_OK : out_of_memory(error);
}

static attn_status place_outputs(struct attention *attention, PyObject *place, attn_error *error)
{
    for (const struct output_field *field = output_fields; field->name; field++)
        if (output_tensor(&attention->session.invocation.plan->outputs, field)->dtype)
            TRY(place_output(attention, field, place, error));
    return ATTN_OK;
}

/* Without the GIL, which it takes only to place the outputs. */
static attn_status compute(struct attention *attention, PyObject *place, attn_error *error)
{
    TRY(make_plan(attention));
    session_return(&attention->session);
    attn_status status = place_outputs(attention, place, error);
    session_leave(&attention->session);
    TRY(status);
    TRY(attn_plan_execute(attention->session.invocation.plan, error));
    for (int i = 0; i < MAX_CALL_OUTPUTS; i++)
        memory_return_copy(&attention->outputs[i]);
    return ATTN_OK;
}

enum argument_index { CACHE, TENSORS, OPTIONS, PLACE, TEAM, FLAG, ARGUMENTS };

static attn_status attend_in_place(struct attention *attention, PyObject *const *arguments)
{
    struct session *session = &attention->session;
    struct call *call = &session->invocation.call;
    attn_error *error = &session->error;
    call_init(call, session->uses_caches ? CALL_CACHED : CALL_ATTENTION);
    call->request.team = openmp_team((int)PyLong_AsLong(arguments[TEAM]));
    if (PyErr_Occurred() || !PyArg_Parse(arguments[CACHE], "z", &session->invocation.message.cache))
        return ATTN_INVALID;
    TRY(inputs_read(&attention->inputs, call, arguments[TENSORS], arguments[OPTIONS], error));
    session_leave(session);
    return session_finish(session, compute(attention, arguments[PLACE], error));
}

PyObject *engine_attend(PyObject *self, PyObject *const *arguments, Py_ssize_t count)
{
    if (count != ARGUMENTS)
        return PyErr_Format(PyExc_TypeError, "attend takes %d arguments", ARGUMENTS);
    struct attention attention; /* which is large, and so not zeroed whole */
    struct session *session = &attention.session;
    attention.inputs.count = 0;
    memset(attention.outputs, 0, sizeof attention.outputs);
    if (!session_begin(session, self, arguments[CACHE] != Py_None, arguments[FLAG]))
        return NULL;
    PyObject *metrics = NULL;
    if (attend_in_place(&attention, arguments) == ATTN_OK)
        metrics = PyBytes_FromStringAndSize((char *)&session->metrics, sizeof session->metrics);
    inputs_close(&attention.inputs);
    for (int i = 0; i < MAX_CALL_OUTPUTS; i++)
        memory_close(&attention.outputs[i]);
    return session_end(session, metrics);
}
