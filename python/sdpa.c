/* The plainest calls of scaled_dot_product_attention, with no Python code in between. PyTorch takes
 * 20 microseconds over a short decode step, and the general path would spend more on its arguments.
 * Whatever is not plain, or fails, gives None and is left to that path. */
#include "pytorch.h"

static bool read_operand(PyObject *object, attn_tensor *tensor, struct strides *strides)
{
    return pytorch_read(object, tensor, strides) && tensor->rank == 4 &&
           attn_dtype_is_float(tensor->dtype);
}

enum argument_index { QUERY, KEY, VALUE, CAUSAL, FACTOR, GROUPED, ARGUMENTS };

static bool read_request(PyObject *const *arguments, struct request *r)
{
    r->options.align = ATTN_TOP_LEFT;
    r->options.verify = ATTN_UNVERIFIED;
    r->options.causal = arguments[CAUSAL] == Py_True;
    if (PyFloat_Check(arguments[FACTOR]))
        r->options.scale = PyFloat_AS_DOUBLE(arguments[FACTOR]);
    return PyBool_Check(arguments[CAUSAL]) &&
           (arguments[FACTOR] == Py_None || !isnan(r->options.scale)) &&
           read_operand(arguments[QUERY], &r->q, &r->q_strides) &&
           read_operand(arguments[KEY], &r->k, &r->k_strides) &&
           read_operand(arguments[VALUE], &r->v, &r->v_strides) && r->q.dtype == r->k.dtype &&
           r->q.dtype == r->v.dtype && r->q.shape[COLUMN] == r->v.shape[COLUMN] &&
           (r->q.shape[HEAD] == r->k.shape[HEAD] || arguments[GROUPED] == Py_True) &&
           pytorch_autocast_is_off();
}

/* Without the GIL. */
static attn_status compute(struct invocation *invocation, void *output)
{
    TRY(invocation_plan(invocation));
    invocation->plan->outputs.output.data = output;
    return attn_plan_execute(invocation->plan, invocation->error);
}

PyObject *engine_sdpa(PyObject *self, PyObject *const *arguments, Py_ssize_t count)
{
    if (count != ARGUMENTS)
        return PyErr_Format(PyExc_TypeError, "sdpa takes %d arguments", ARGUMENTS);
    if (!pytorch_import())
        return NULL;
    struct session session;
    if (!session_begin(&session, self, false, Py_None))
        return NULL;
    struct request *request = &session.invocation.call.request;
    request->options = options_default();
    void *data = NULL;
    /* As in PyTorch, the output's axes lie in the order of the query's. */
    PyObject *output =
        read_request(arguments, request) ? pytorch_empty_like(arguments[QUERY]) : NULL;
    if (output && pytorch_locate(output, 4, &data, &request->output_strides)) {
        request->team = pytorch_team();
        session_leave(&session);
        if (session_finish(&session, compute(&session.invocation, data)) == ATTN_OK)
            return session_end(&session, output);
    } else if (PyErr_Occurred() && PyErr_ExceptionMatches(PyExc_Exception)) {
        PyErr_Clear();
    }
    Py_XDECREF(output);
    return session_end(&session, Py_NewRef(Py_None));
}
