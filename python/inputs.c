#include "inputs.h"

#include "proto/values.h"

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

static attn_status read_options(struct call *call, PyObject *options, attn_error *error)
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

static attn_status read_tensors(struct inputs *inputs, struct call *call, PyObject *tensors,
                                attn_error *error)
{
    struct request *request = &call->request;
    PyObject *key, *description;
    for (Py_ssize_t at = 0; PyDict_Next(tensors, &at, &key, &description);) {
        const char *name = PyUnicode_AsUTF8(key);
        const struct tensor_field *field = name ? call_find_tensor(call, name, error) : NULL;
        if (!field)
            return ATTN_INVALID;
        struct memory *memory = &inputs->memories[inputs->count++];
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

attn_status inputs_read(struct inputs *inputs, struct call *call, PyObject *tensors,
                        PyObject *options, attn_error *error)
{
    TRY(read_tensors(inputs, call, tensors, error));
    return read_options(call, options, error);
}

void inputs_fill_copies(const struct inputs *inputs)
{
    for (int i = 0; i < inputs->count; i++)
        memory_fill_copy(&inputs->memories[i]);
}

void inputs_close(struct inputs *inputs)
{
    for (int i = 0; i < inputs->count; i++)
        memory_close(&inputs->memories[i]);
}
