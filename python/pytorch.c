#include "pytorch.h"

enum name { SHAPE, STRIDE, DATA_PTR, DTYPE, IS_CPU, IS_NEG, REQUIRES_GRAD, CPU, NAMES };
enum member {
    TENSOR,
    EMPTY_LIKE,
    IS_AUTOCAST_ENABLED,
    GET_NUM_THREADS,
    F32,
    F16,
    BF16,
    I64,
    MEMBERS
};

static PyObject *names[NAMES], *members[MEMBERS];

bool pytorch_import(void)
{
    static const char *const name_texts[NAMES] = {"shape",  "stride", "data_ptr",      "dtype",
                                                  "is_cpu", "is_neg", "requires_grad", "cpu"};
    static const char *const member_texts[MEMBERS] = {
        "Tensor",   "empty_like", "is_autocast_enabled", "get_num_threads", "float32", "float16",
        "bfloat16", "int64"};
    if (members[MEMBERS - 1])
        return true;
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

/* Returns their count, or 0. */
static int to_integers(PyObject *tuple, int64_t integers[ATTN_MAX_RANK])
{
    bool fits = tuple && PyTuple_Check(tuple) && PyTuple_GET_SIZE(tuple) <= ATTN_MAX_RANK;
    int count = fits ? (int)PyTuple_GET_SIZE(tuple) : 0;
    for (int i = 0; i < count; i++)
        integers[i] = PyLong_AsLongLong(PyTuple_GET_ITEM(tuple, i));
    Py_XDECREF(tuple);
    return count;
}

static attn_dtype to_dtype(PyObject *value)
{
    attn_dtype dtype = value == members[F32]    ? ATTN_F32
                       : value == members[F16]  ? ATTN_F16
                       : value == members[BF16] ? ATTN_BF16
                       : value == members[I64]  ? ATTN_I64
                                                : ATTN_NO_DTYPE;
    Py_XDECREF(value);
    return dtype;
}

bool pytorch_locate(PyObject *object, int rank, void **data, struct strides *strides)
{
    strides->given =
        to_integers(PyObject_CallMethodNoArgs(object, names[STRIDE]), strides->of) == rank;
    if (strides->given)
        *data = (void *)to_integer(PyObject_CallMethodNoArgs(object, names[DATA_PTR]));
    return strides->given && *data;
}

bool pytorch_read(PyObject *object, attn_tensor *tensor, struct strides *strides)
{
    if ((PyObject *)Py_TYPE(object) != members[TENSOR] ||
        !is(PyObject_GetAttr(object, names[IS_CPU]), Py_True) ||
        !is(PyObject_GetAttr(object, names[REQUIRES_GRAD]), Py_False) ||
        !is(PyObject_CallMethodNoArgs(object, names[IS_NEG]), Py_False))
        return false;
    tensor->rank = to_integers(PyObject_GetAttr(object, names[SHAPE]), tensor->shape);
    tensor->dtype = tensor->rank ? to_dtype(PyObject_GetAttr(object, names[DTYPE])) : ATTN_NO_DTYPE;
    return tensor->dtype && pytorch_locate(object, tensor->rank, &tensor->data, strides);
}

PyObject *pytorch_empty_like(PyObject *object)
{
    return PyObject_CallOneArg(members[EMPTY_LIKE], object);
}

bool pytorch_autocast_is_off(void)
{
    return is(PyObject_CallOneArg(members[IS_AUTOCAST_ENABLED], names[CPU]), Py_False);
}

struct team pytorch_team(void)
{
    return openmp_team((int)to_integer(PyObject_CallNoArgs(members[GET_NUM_THREADS])));
}
