/* From the body of a v2 inference request to a call. */
#include "v2.h"

#include "json_tensor.h"
#include "values.h"

#include <stdlib.h>
#include <string.h>

static attn_status check_list(const json_t *list, const char *name, attn_error *error)
{
    if (json_is_array(list))
        return ATTN_OK;
    return attn_fail(error, ATTN_INVALID, name, "%s is %s, but must be an array", name,
                     describe_json(list).text);
}

/* Checks an entry of `inputs` or `outputs`, and gives its parameter `key`. Other parameters are
 * ignored, as the protocol's other servers do. */
static attn_status read_entry(json_t *entry, const char *what, const char *const keys[],
                              const char *key, const char **name, const json_t **value,
                              attn_error *error)
{
    TRY(check_keys(entry, keys, what, error));
    *name = json_string_value(json_member(entry, "name"));
    if (!*name)
        return attn_fail(error, ATTN_INVALID, "name", "%s's name is %s, but must be a string", what,
                         describe_json(json_member(entry, "name")).text);
    json_t *parameters = json_member(entry, "parameters");
    *value = json_member(parameters, key);
    if (parameters && !json_is_object(parameters))
        return attn_fail(error, ATTN_INVALID, "parameters",
                         "%s's parameters are %s, but must be an object", what,
                         describe_json(parameters).text);
    /* These two are Triton's, and would change where the data is, or what the reply means. */
    const json_t *classes = json_member(parameters, "classification");
    const char *extension = json_member(parameters, "shared_memory_region") ? "shared_memory_region"
                            : json_number_value(classes)                    ? "classification"
                                                                            : NULL;
    return extension ? attn_fail(error, ATTN_INVALID, extension,
                                 "%s has the parameter '%s', which attnd does not support", what,
                                 extension)
                     : ATTN_OK;
}

/* Takes the tensor's bytes off the front of `data`. */
static attn_status take_bytes(attn_tensor *tensor, const char *name, const json_t *size,
                              struct bytes *data, attn_error *error)
{
    size_t needed = attn_tensor_bytes(tensor);
    int64_t declared;
    if (!read_integer(size, &declared) || (size_t)declared != needed)
        return attn_fail(error, ATTN_INVALID, name,
                         "%s's binary_data_size is %s, but its datatype and shape need %zu", name,
                         describe_json(size).text, needed);
    if (needed > data->size)
        return attn_fail(error, ATTN_INVALID, name,
                         "%s needs %zu bytes, but the body has only %zu more", name, needed,
                         data->size);
    tensor->data = data->data;
    *data = (struct bytes){data->data + needed, data->size - needed};
    return ATTN_OK;
}

static attn_status read_input(struct call *call, json_t *entry, struct bytes *data,
                              attn_error *error)
{
    static const char *const keys[] = {"name", "datatype", "shape", "data", "parameters", NULL};
    const char *name;
    const json_t *size, *numbers = json_member(entry, "data");
    TRY(read_entry(entry, "an input", keys, "binary_data_size", &name, &size, error));
    const struct tensor_field *field = call_find_tensor(call, name, error);
    if (!field)
        return error->status;
    attn_tensor *tensor = call_tensor(call, field);
    if (tensor->dtype)
        return attn_fail(error, ATTN_INVALID, name, "inputs gives %s twice", name);
    TRY(read_tensor_type(json_member(entry, "datatype"), json_member(entry, "shape"), name, tensor,
                         error));
    if (call->v2.lean && field->operand && tensor->dtype != call->v2.lean)
        return attn_fail(error, ATTN_INVALID, name,
                         "%s is %s, but this model takes %s; the model 'attention' takes any float",
                         name, v2_datatype(tensor->dtype), v2_datatype(call->v2.lean));
    if (!numbers == !size)
        return attn_fail(error, ATTN_INVALID, name,
                         "%s must have either data or a binary_data_size", name);
    return numbers ? json_tensor_fill(call, field, numbers, error)
                   : take_bytes(tensor, name, size, data, error);
}

static attn_status read_inputs(struct call *call, json_t *inputs, struct bytes data,
                               attn_error *error)
{
    TRY(check_list(inputs, "inputs", error));
    for (size_t i = 0; i < json_array_size(inputs); i++)
        TRY(read_input(call, json_array_get(inputs, i), &data, error));
    if (data.size)
        return attn_fail(error, ATTN_INVALID, NULL,
                         "the body has %zu trailing bytes after its last input", data.size);
    return ATTN_OK;
}

/* Leaves `*form` alone if there is no flag. */
static attn_status read_form(const json_t *binary, const char *name, enum output_form *form,
                             attn_error *error)
{
    if (binary && !json_is_boolean(binary))
        return attn_fail(error, ATTN_INVALID, name, "%s is %s, but must be true or false", name,
                         describe_json(binary).text);
    if (binary)
        *form = json_is_true(binary) ? FORM_RAW : FORM_TEXT;
    return ATTN_OK;
}

/* Moves the output that the entry names to `place`. Those before it are named already. */
static attn_status read_output(struct call *call, json_t *entry, size_t place,
                               enum output_form form, attn_error *error)
{
    static const char *const keys[] = {"name", "parameters", NULL};
    const char *name;
    const json_t *binary;
    TRY(read_entry(entry, "an output", keys, "binary_data", &name, &binary, error));
    TRY(read_form(binary, "binary_data", &form, error));
    struct output_choice *choices = call->v2.outputs;
    struct name_list valid = {0};
    for (size_t i = 0; i < MAX_CALL_OUTPUTS; i++) {
        const struct output_field *field = choices[i].field;
        name_list_add(&valid, field->name);
        if (strcmp(field->name, name) != 0)
            continue;
        if (i < place)
            return attn_fail(error, ATTN_INVALID, name, "outputs gives %s twice", name);
        choices[i] = choices[place];
        choices[place] = (struct output_choice){field, form};
        return field->option ? call_set_option(call, field->option, "true", error) : ATTN_OK;
    }
    return attn_fail(error, ATTN_INVALID, name, "unknown output '%.64s'; the outputs are: %s", name,
                     valid.text);
}

static attn_status read_outputs(struct call *call, json_t *outputs, enum output_form form,
                                attn_error *error)
{
    TRY(outputs ? check_list(outputs, "outputs", error) : ATTN_OK);
    size_t count = json_array_size(outputs);
    for (size_t i = 0; i < MAX_CALL_OUTPUTS; i++)
        call->v2.outputs[i] =
            (struct output_choice){&output_fields[i], count ? FORM_OMITTED : form};
    for (size_t i = 0; i < count; i++)
        TRY(read_output(call, json_array_get(outputs, i), i, form, error));
    return ATTN_OK;
}

/* Two parameters are Triton's own, and the others are options. */
static attn_status read_parameters(struct call *call, json_t *parameters, enum output_form *form,
                                   attn_error *error)
{
    TRY(read_form(json_member(parameters, "binary_data_output"), "binary_data_output", form,
                  error));
    const json_t *timeout = json_member(parameters, "timeout");
    if (timeout && (!json_is_number(timeout) || json_number_value(timeout) < 0))
        return attn_fail(error, ATTN_INVALID, "timeout",
                         "timeout is %s, but must be microseconds, 0 or more",
                         describe_json(timeout).text);
    if (timeout)
        call->request.options.timeout_ms = json_number_value(timeout) * 1e-3;
    json_object_del(parameters, "binary_data_output");
    json_object_del(parameters, "timeout");
    return call_set_options(call, parameters, "parameters", error);
}

static attn_status keep_id(struct call *call, const json_t *id, attn_error *error)
{
    if (!json_is_string(id))
        return attn_fail(error, ATTN_INVALID, "id", "id is %s, but must be a string",
                         describe_json(id).text);
    size_t size = json_dumpb(id, NULL, 0, JSON_ENCODE_ANY);
    char *text = call->v2.id = size ? calloc(size + 1, 1) : NULL;
    return text && json_dumpb(id, text, size, JSON_ENCODE_ANY) ? ATTN_OK : out_of_memory(error);
}

static attn_status read_request(struct call *call, json_t *root, struct bytes data,
                                attn_error *error)
{
    /* KServe's client repeats the path's model_name here. */
    static const char *const keys[] = {"inputs", "outputs", "parameters", "id", "model_name", NULL};
    TRY(check_keys(root, keys, "the body", error));
    json_t *id = json_member(root, "id"), *parameters = json_member(root, "parameters");
    enum output_form form = FORM_TEXT;
    TRY(id ? keep_id(call, id, error) : ATTN_OK);
    TRY(parameters ? read_parameters(call, parameters, &form, error) : ATTN_OK);
    TRY(read_outputs(call, json_member(root, "outputs"), form, error));
    return read_inputs(call, json_member(root, "inputs"), data, error);
}

attn_status v2_decode(struct call *call, struct bytes text, struct bytes data, attn_error *error)
{
    json_t *root;
    TRY(parse_json(text.data, text.size, "the body, up to any " V2_LENGTH_HEADER ",", &root,
                   error));
    attn_status status = read_request(call, root, data, error);
    json_decref(root);
    return status;
}
