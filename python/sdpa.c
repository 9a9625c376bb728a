/* The plainest calls of scaled_dot_product_attention, with no Python code in between. PyTorch takes
 * 20 microseconds over a short decode step, and the general path would spend more on its arguments.
 * Whatever is not plain, or fails, gives None and is left to that path. */
#include "binding.h"

enum name { SHAPE, STRIDE, DATA_PTR, DTYPE, IS_CPU, IS_NEG, REQUIRES_GRAD, CPU, NAMES };
enum member { TENSOR, EMPTY_LIKE, IS_AUTOCAST_ENABLED, GET_NUM_THREADS, F32, F16, BF16, MEMBERS };

static PyObject *names[NAMES], *members[MEMBERS];

static bool import_pytorch(void)
{
    static const char *const name_texts[NAMES] = {"shape",  "stride", "data_ptr",      "dtype",
                                                  "is_cpu", "is_neg", "requires_grad", "cpu"};
    static const char *const member_texts[MEMBERS] = {
        "Tensor",  "empty_like", "is_autocast_enabled", "get_num_threads", "float32",
        "float16", "bfloat16"};
    PyObject *torch = PyImport_ImportModule("torch");
    for (int i = 0; i < NAMES && !PyErr_Occurred(); i++)
        names[i] = PyUnicode_InternFromString(name_texts[i]);
    for (int i = 0; i < MEMBERS && !PyErr_Occurred(); i++)
        members[i] = PyObject_GetAttrString(torch, member_texts[i]);
    Py_XDECREF(torch);
    return members[MEMBERS - 1];
}

/* These take a new reference, which may be NULL. */

static bool is(PyObject *value, PyObject *expected)
{
    bool same = value == expected;
    Py_XDECREF(value);
    return same;
}

static int64_t to_integer(PyObject *value)
{
    int64_t integer = value ? PyLong_AsLongLong(value) : 0;
    Py_XDECREF(value);
    return integer;
}

static bool to_four_integers(PyObject *tuple, int64_t integers[4])
{
    bool four = tuple && PyTuple_Check(tuple) && PyTuple_GET_SIZE(tuple) == 4;
    for (int i = 0; four && i < 4; i++)
        integers[i] = PyLong_AsLongLong(PyTuple_GET_ITEM(tuple, i));
    Py_XDECREF(tuple);
    return four;
}

static bool locate(PyObject *object, attn_tensor *tensor, struct strides *strides)
{
    strides->given =
        to_four_integers(PyObject_CallMethodNoArgs(object, names[STRIDE]), strides->of);
    if (strides->given)
        tensor->data = (void *)to_integer(PyObject_CallMethodNoArgs(object, names[DATA_PTR]));
    return tensor->data;
}

static bool read_operand(PyObject *object, attn_tensor *tensor, struct strides *strides)
{
    if ((PyObject *)Py_TYPE(object) != members[TENSOR] ||
        !is(PyObject_GetAttr(object, names[IS_CPU]), Py_True) ||
        !is(PyObject_GetAttr(object, names[REQUIRES_GRAD]), Py_False) ||
        !is(PyObject_CallMethodNoArgs(object, names[IS_NEG]), Py_False) ||
        !to_four_integers(PyObject_GetAttr(object, names[SHAPE]), tensor->shape))
        return false;
    PyObject *dtype = PyObject_GetAttr(object, names[DTYPE]);
    tensor->rank = 4;
    tensor->dtype = dtype == members[F32]    ? ATTN_F32
                    : dtype == members[F16]  ? ATTN_F16
                    : dtype == members[BF16] ? ATTN_BF16
                                             : ATTN_NO_DTYPE;
    Py_XDECREF(dtype);
    return tensor->dtype && locate(object, tensor, strides);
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
           is(PyObject_CallOneArg(members[IS_AUTOCAST_ENABLED], names[CPU]), Py_False);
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
    if (!members[MEMBERS - 1] && !import_pytorch())
        return NULL;
    struct session session;
    if (!session_begin(&session, self, false, Py_None))
        return NULL;
    struct request *request = &session.invocation.call.request;
    request->options = options_default();
    attn_tensor made = {0};
    /* As in PyTorch, the output's axes lie in the order of the query's. */
    PyObject *output = read_request(arguments, request)
                           ? PyObject_CallOneArg(members[EMPTY_LIKE], arguments[QUERY])
                           : NULL;
    if (output && locate(output, &made, &request->output_strides)) {
        request->team = openmp_team((int)to_integer(PyObject_CallNoArgs(members[GET_NUM_THREADS])));
        session_leave(&session);
        if (session_finish(&session, compute(&session.invocation, made.data)) == ATTN_OK)
            return session_end(&session, output);
    } else if (PyErr_Occurred() && PyErr_ExceptionMatches(PyExc_Exception)) {
        PyErr_Clear();
    }
    Py_XDECREF(output);
    return session_end(&session, Py_NewRef(Py_None));
}
