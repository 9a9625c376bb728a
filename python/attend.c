/* An attention call on Python's own memory. */
#include "memory.h"

#include "core/plan/plan.h"
#include "core/problem/checks.h"
#include "proto/values.h"

struct attending {
    struct session session;
    struct call call;
    struct named_cache *cache;
    attn_plan *plan;
    int input_count;
    struct memory inputs[MAX_CALL_TENSORS], outputs[MAX_CALL_OUTPUTS];
};

static json_t *json_of(PyObject *value)
{
    if (value == Py_None)
        return json_null();
    if (PyBool_Check(value))
        return json_boolean(value == Py_True);
    if (PyUnicode_Check(value))
        return json_string(PyUnicode_AsUTF8(value));
    return json_any_number(PyFloat_AsDouble(value));
}

attn_status read_options(struct call *call, PyObject *options, attn_error *error)
{
    json_t *object = json_object();
    int failed = !object;
    PyObject *name, *value;
    for (Py_ssize_t at = 0; !failed && PyDict_Next(options, &at, &name, &value);)
        failed =
            json_object_set_new(object, PyUnicode_AsUTF8(name), json_of(value)) || PyErr_Occurred();
    attn_status status =
        failed ? out_of_memory(error) : call_set_options(call, object, "options", error);
    json_decref(object);
    return status;
}

static attn_status read_tensors(struct attending *attending, PyObject *tensors, attn_error *error)
{
    struct request *request = &attending->call.request;
    PyObject *key, *description;
    for (Py_ssize_t at = 0; PyDict_Next(tensors, &at, &key, &description);) {
        const char *name = PyUnicode_AsUTF8(key);
        const struct tensor_field *field =
            name ? call_find_tensor(&attending->call, name, error) : NULL;
        if (!field)
            return ATTN_INVALID;
        struct memory *memory = &attending->inputs[attending->input_count++];
        *memory = (struct memory){0};
        TRY(memory_open(memory, description, name, false, error));
        attn_tensor *tensor = request_tensor(request, field);
        if (tensor == &request->mask || tensor == &request->block_mask)
            memory_unbroadcast(memory);
        if (!memory_lend(memory, false, tensor, request_strides(request, field)))
            return out_of_memory(error);
    }
    return ATTN_OK;
}

/* Without the GIL. */
static attn_status make_plan(struct attending *attending, const char *cache, attn_error *error)
{
    struct engine_object *owner = attending->session.owner;
    struct request *request = &attending->call.request;
    if (cache) {
        TRY(registry_hold(&owner->registry, cache, &(struct control){0}, &attending->cache, error));
        request->cache = attending->cache->cache;
    }
    for (int i = 0; i < attending->input_count; i++)
        memory_fill_copy(&attending->inputs[i]);
    return session_plan(&attending->session, request, &attending->plan);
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
static attn_status place_output(struct attending *attending, const struct output_field *field,
                                PyObject *place, attn_error *error)
{
    attn_plan *plan = attending->plan;
    attn_tensor *tensor = output_tensor(&plan->outputs, field);
    struct memory *memory = &attending->outputs[field - output_fields];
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
    for (int i = 0; i < attending->input_count; i++)
        apart |= memories_overlap(memory, &attending->inputs[i]);
    struct strides *strides =
        tensor == &plan->outputs.output ? &plan->request.output_strides : NULL;
    return memory_lend(memory, apart, tensor, strides) ? ATTN_OK : out_of_memory(error);
}

/* Without the GIL. */
static attn_status execute(struct attending *attending, attn_error *error)
{
    TRY(attn_plan_execute(attending->plan, error));
    for (int i = 0; i < MAX_CALL_OUTPUTS; i++)
        memory_return_copy(&attending->outputs[i]);
    attn_plan_commit(attending->plan);
    return ATTN_OK;
}

enum argument { CACHE, TENSORS, OPTIONS, PLACE, TEAM, FLAG, ARGUMENTS };

static attn_status attend(struct attending *attending, PyObject *const *arguments)
{
    struct session *session = &attending->session;
    attn_error *error = &session->error;
    const char *cache = arguments[CACHE] == Py_None ? NULL : PyUnicode_AsUTF8(arguments[CACHE]);
    call_init(&attending->call, cache ? CALL_CACHED : CALL_ATTENTION);
    attending->call.request.team = openmp_team((int)PyLong_AsLong(arguments[TEAM]));
    TRY(PyErr_Occurred() ? ATTN_INVALID : read_tensors(attending, arguments[TENSORS], error));
    TRY(read_options(&attending->call, arguments[OPTIONS], error));

    session_leave(session);
    attn_status status = make_plan(attending, cache, error);
    session_return(session);
    TRY(status);
    for (const struct output_field *field = output_fields; field->name; field++)
        if (output_tensor(&attending->plan->outputs, field)->dtype)
            TRY(place_output(attending, field, arguments[PLACE], error));

    session_leave(session);
    status = execute(attending, error);
    session_return(session);
    return status;
}

PyObject *engine_attend(PyObject *self, PyObject *const *arguments, Py_ssize_t count)
{
    if (count != ARGUMENTS)
        return PyErr_Format(PyExc_TypeError, "attend takes %d arguments", ARGUMENTS);
    struct attending attending; /* which is large, and so not zeroed whole */
    attending.cache = NULL;
    attending.plan = NULL;
    attending.input_count = 0;
    memset(attending.outputs, 0, sizeof attending.outputs);
    if (!session_begin(&attending.session, self, arguments[FLAG]))
        return NULL;
    struct engine_object *owner = attending.session.owner;
    PyObject *metrics = NULL;
    if (attend(&attending, arguments) == ATTN_OK) {
        const struct metrics *measured = &attending.plan->metrics;
        session_count(&attending.session, measured);
        metrics = PyBytes_FromStringAndSize((const char *)measured, sizeof *measured);
    }
    attn_plan_destroy(attending.plan);
    if (attending.cache)
        registry_release(&owner->registry, attending.cache, true);
    for (int i = 0; i < attending.input_count; i++)
        memory_close(&attending.inputs[i]);
    for (int i = 0; i < MAX_CALL_OUTPUTS; i++)
        memory_close(&attending.outputs[i]);
    return session_end(&attending.session, metrics);
}
