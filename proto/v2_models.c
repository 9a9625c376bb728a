/* The models of the v2 protocol, which are all one computation under several names.
 *
 * perf_analyzer sends every input that a model declares, and no parameters. So the lean models
 * declare only q, k and v, and any name may go on with options: attention-bf16:causal:verify=none.
 */
#include "v2.h"

#include "values.h"

#include <string.h>

static const struct {
    const char *name;
    attn_dtype lean;
} models[] = {
    {"attention", ATTN_NO_DTYPE},
    {"attention-fp32", ATTN_F32},
    {"attention-fp16", ATTN_F16},
    {"attention-bf16", ATTN_BF16},
};

const char *v2_datatype(attn_dtype dtype)
{
    static const char *const names[] = {
        [ATTN_F64] = "FP64",  [ATTN_F32] = "FP32",  [ATTN_F16] = "FP16",
        [ATTN_BF16] = "BF16", [ATTN_BOOL] = "BOOL", [ATTN_U8] = "UINT8",
        [ATTN_I32] = "INT32", [ATTN_I64] = "INT64", [ATTN_I8] = "INT8"};
    return names[dtype];
}

static attn_status find_model(struct call *call, const char *name, attn_error *error)
{
    struct name_list valid = {0};
    for (size_t i = 0; i < COUNT(models); i++) {
        if (strcmp(models[i].name, name) == 0) {
            call->v2.lean = models[i].lean;
            return ATTN_OK;
        }
        name_list_add(&valid, models[i].name);
    }
    return attn_fail(error, ATTN_NOT_FOUND, NULL,
                     "there is no model '%s'; the models are: %s; options may follow, as in "
                     "attention-bf16:causal:softmax=fast",
                     name, valid.text);
}

attn_status v2_select_model(struct call *call, const char *name, attn_error *error)
{
    if (strlen(name) > V2_MAX_MODEL_NAME || name[strspn(name, NAME_CHARACTERS ":=+")])
        return attn_fail(error, ATTN_NOT_FOUND, NULL,
                         "there is no model '%.64s': a name is up to %d of A-Z a-z 0-9 . _ - : = +",
                         name, V2_MAX_MODEL_NAME);
    call->v2.model = name;
    char copy[V2_MAX_MODEL_NAME + 1], *rest = memcpy(copy, name, strlen(name) + 1);
    TRY(find_model(call, strsep(&rest, ":"), error));
    for (char *value; (value = strsep(&rest, ":"));) {
        const char *option = strsep(&value, "=");
        if (call_set_option(call, option, value, error) != ATTN_OK)
            return error->status = ATTN_NOT_FOUND; /* such a name is no model's */
    }
    return ATTN_OK;
}

/* The metadata and Triton's configuration list the same tensors in different words. */
typedef json_t *declaration(const char *name, const char *datatype, json_t *shape, bool optional);

static json_t *in_metadata(const char *name, const char *datatype, json_t *shape, bool optional)
{
    (void)optional;
    return json_pack("{ss ss so}", "name", name, "datatype", datatype, "shape", shape);
}

static json_t *in_config(const char *name, const char *datatype, json_t *shape, bool optional)
{
    return json_pack("{ss ss+ so so*}", "name", name, "data_type", "TYPE_", datatype, "dims", shape,
                     "optional", optional ? json_true() : NULL);
}

static json_t *any_shape(int rank)
{
    json_t *shape = json_array();
    while (rank--)
        shape = json_appended(shape, json_integer(-1));
    return shape;
}

static json_t *inputs_of(const struct call *call, declaration *declare)
{
    json_t *inputs = json_array();
    attn_dtype lean = call->v2.lean;
    for (const struct tensor_field *field = tensor_fields; field->name; field++)
        if (field->kinds & call->kind && (field->operand || !lean))
            inputs =
                json_appended(inputs, declare(field->name, v2_datatype(lean ? lean : field->bare),
                                              any_shape(field->rank), !field->operand));
    return inputs;
}

static json_t *outputs_of(const struct call *call, declaration *declare)
{
    const struct options *options = &call->request.options;
    attn_dtype lean = call->v2.lean;
    attn_dtype dtype = options->out_dtype ? options->out_dtype : lean ? lean : ATTN_F32;
    json_t *outputs = json_array();
    for (const struct output_field *field = output_fields; field->name; field++)
        if (!lean || call_returns(call, field))
            outputs = json_appended(
                outputs, declare(field->name, v2_datatype(field->dtype ? field->dtype : dtype),
                                 any_shape(field->rank), false));
    return outputs;
}

json_t *v2_server_metadata(void)
{
    return json_pack("{ss ss s[sss]}", "name", "attnd", "version", ATTN_VERSION, "extensions",
                     "binary_tensor_data", "model_configuration", "parameters");
}

json_t *v2_model_metadata(const struct call *call)
{
    return json_pack("{ss s[s] ss so so}", "name", call->v2.model, "versions", V2_MODEL_VERSION,
                     "platform", "attnd", "inputs", inputs_of(call, in_metadata), "outputs",
                     outputs_of(call, in_metadata));
}

json_t *v2_model_config(const struct call *call)
{
    return json_pack("{ss ss ss si so so}", "name", call->v2.model, "platform", "attnd", "backend",
                     "attnd", "max_batch_size", 0, "input", inputs_of(call, in_config), "output",
                     outputs_of(call, in_config));
}
