#include "fields.h"

#include "values.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#define TENSOR(name) #name, offsetof(struct call, request.name)
#define OPTION(name) #name, offsetof(struct call, request.options.name)
#define OUTPUT(name) #name, offsetof(attn_outputs, name)
#define CHOICES(...)                                                                               \
    (const struct choice[])                                                                        \
    {                                                                                              \
        __VA_ARGS__,                                                                               \
        {                                                                                          \
            0                                                                                      \
        }                                                                                          \
    }

enum { ALL = CALL_ATTENTION | CALL_CACHED | CALL_DIAGNOSIS };

const struct tensor_field tensor_fields[] = {
    {TENSOR(q), ATTN_F32, ALL, 4, true},
    {TENSOR(k), ATTN_F32, ALL, 4, true},
    {TENSOR(v), ATTN_F32, ALL, 4, true},
    {TENSOR(mask), ATTN_F32, ALL, 4, false},
    {TENSOR(block_mask), ATTN_I64, ALL, 4, false},
    {TENSOR(q_lens), ATTN_I64, ALL, 1, false},
    {TENSOR(kv_lens), ATTN_I64, ALL, 1, false},
    {TENSOR(sinks), ATTN_F32, ALL, 1, false},
    {TENSOR(alibi_slopes), ATTN_F32, ALL, 1, false},
    {TENSOR(candidate), ATTN_F32, CALL_DIAGNOSIS, 4, false},
    {TENSOR(scores), ATTN_F32, CALL_DIAGNOSIS, 4, false},
    {TENSOR(probs), ATTN_F32, CALL_DIAGNOSIS, 4, false},
    {TENSOR(seq_ids), ATTN_I64, CALL_CACHED, 1, false},
    {TENSOR(positions), ATTN_I64, CALL_CACHED, 1, false},
    {0},
};

_Static_assert(COUNT(tensor_fields) <= MAX_CALL_TENSORS + 1, "a call must be able to own them all");

const struct output_field output_fields[MAX_CALL_OUTPUTS + 1] = {
    {OUTPUT(output), ATTN_NO_DTYPE, 4, NULL},
    {OUTPUT(lse), ATTN_F32, 3, "return_lse"},
    {OUTPUT(block_mask), ATTN_BOOL, 4, "return_block_mask"},
};

/* Defaults and ranges are the library's. */
const struct option_field option_fields[] = {
    {OPTION(layout), OPTION_CHOICE, ALL, CHOICES({"bhld", ATTN_BHLD}, {"blhd", ATTN_BLHD})},
    {OPTION(scale), OPTION_NUMBER, ALL, NULL},
    {OPTION(causal), OPTION_FLAG, ALL, NULL},
    {OPTION(align), OPTION_CHOICE, ALL,
     CHOICES({"none", ATTN_ALIGN_UNSET}, {"top_left", ATTN_TOP_LEFT},
             {"bottom_right", ATTN_BOTTOM_RIGHT})},
    {OPTION(window_left), OPTION_INTEGER, ALL, NULL},
    {OPTION(window_right), OPTION_INTEGER, ALL, NULL},
    {OPTION(softcap), OPTION_NUMBER, ALL, NULL},
    {OPTION(softmax), OPTION_CHOICE, ALL,
     CHOICES({"accurate", ATTN_ACCURATE}, {"fast", ATTN_FAST})},
    {OPTION(precision), OPTION_CHOICE, ALL,
     CHOICES({"auto", ATTN_NO_DTYPE}, {"f64", ATTN_F64}, {"f32", ATTN_F32}, {"bf16", ATTN_BF16}, {"int8", ATTN_I8})},
    {OPTION(block_size), OPTION_INTEGER, ALL, NULL},
    {OPTION(sparse), OPTION_CHOICE, ALL,
     CHOICES({"none", ATTN_DENSE}, {"xattention", ATTN_XATTENTION})},
    {OPTION(sparse_threshold), OPTION_NUMBER, ALL, NULL},
    {OPTION(sparse_stride), OPTION_INTEGER, ALL, NULL},
    {OPTION(min_pcc), OPTION_NUMBER, ALL, NULL},
    {OPTION(max_rel_l2), OPTION_NUMBER, ALL, NULL},
    {OPTION(verify), OPTION_CHOICE, ALL,
     CHOICES({"sample", ATTN_SAMPLE}, {"full", ATTN_FULL}, {"none", ATTN_UNVERIFIED})},
    {OPTION(out_dtype), OPTION_CHOICE, ALL,
     CHOICES({"f64", ATTN_F64}, {"f32", ATTN_F32}, {"f16", ATTN_F16}, {"bf16", ATTN_BF16})},
    {OPTION(return_lse), OPTION_FLAG, ALL, NULL},
    {OPTION(return_block_mask), OPTION_FLAG, ALL, NULL},
    {OPTION(timeout_ms), OPTION_NUMBER, ALL, NULL},
    {OPTION(layer), OPTION_INTEGER, CALL_CACHED, NULL},
    {OPTION(position), OPTION_INTEGER, CALL_CACHED, NULL},
    {"encoding", offsetof(struct call, base64), OPTION_CHOICE, ALL,
     CHOICES({"data", false}, {"base64", true})},
    {0},
};

_Static_assert(sizeof(attn_layout) == sizeof(int), "a choice is stored as an int");

void call_init(struct call *call, enum call_kind kind)
{
    *call = (struct call){.kind = kind, .request.options = attn_default_options()};
}

void call_free(struct call *call)
{
    free(call->v2.id);
    while (call->owned_count)
        free(call->owned[--call->owned_count]);
}

static const struct option_field *find_option(const struct call *call, const char *name)
{
    for (const struct option_field *field = option_fields; field->name; field++)
        if (field->kinds & call->kind && strcmp(field->name, name) == 0)
            return field;
    return NULL;
}

bool call_returns(const struct call *call, const struct output_field *field)
{
    return !field->option ||
           *(const bool *)((const char *)call + find_option(call, field->option)->offset);
}

const struct tensor_field *call_find_tensor(const struct call *call, const char *name,
                                            attn_error *error)
{
    for (const struct tensor_field *field = tensor_fields; field->name; field++)
        if (field->kinds & call->kind && strcmp(field->name, name) == 0)
            return field;
    struct name_list valid = {0};
    for (const struct tensor_field *field = tensor_fields; field->name; field++)
        if (field->kinds & call->kind)
            name_list_add(&valid, field->name);
    const char *hint = call->encoding == ENCODING_V2
                           ? " (it is an option, and belongs in \"parameters\")"
                           : " (it is an option, and belongs in \"options\")";
    attn_fail(error, ATTN_INVALID, name, "unknown tensor '%.64s'%s; the tensors are: %s", name,
              find_option(call, name) ? hint : "", valid.text);
    return NULL;
}

static attn_status unknown_option(const struct call *call, const char *name, attn_error *error)
{
    struct name_list valid = {0};
    for (const struct option_field *field = option_fields; field->name; field++)
        if (field->kinds & call->kind)
            name_list_add(&valid, field->name);
    return attn_fail(error, ATTN_INVALID, name, "unknown option '%.64s'; the options are: %s", name,
                     valid.text);
}

static attn_status bad_value(const struct option_field *field, const char *value, attn_error *error)
{
    static const char *const rules[] = {[OPTION_FLAG] = "true or false",
                                        [OPTION_INTEGER] = "a whole number",
                                        [OPTION_NUMBER] = "a finite number",
                                        [OPTION_CHOICE] = "one of: "};
    struct name_list valid = {0};
    for (const struct choice *choice = field->choices; choice && choice->name; choice++)
        name_list_add(&valid, choice->name);
    return attn_fail(error, ATTN_INVALID, field->name, "%s is '%.64s', but must be %s%s",
                     field->name, value, rules[field->type], valid.text);
}

static bool store_number(void *place, enum option_type type, double value)
{
    if (type == OPTION_FLAG && (value == 0 || value == 1))
        *(bool *)place = value == 1;
    else if (type == OPTION_NUMBER && isfinite(value))
        *(double *)place = value;
    else if (type == OPTION_INTEGER && isfinite(value) && value == trunc(value))
        *(int64_t *)place = (int64_t)fmax(fmin(value, 0x1p62), -0x1p62); /* sys.maxsize is common */
    else
        return false;
    return true;
}

static bool store_text(void *place, const struct option_field *field, const char *text)
{
    if (field->type == OPTION_CHOICE) {
        attn_dtype dtype = dtype_from_name(text);
        const char *name = dtype ? arithmetic_name(dtype) : text;
        for (const struct choice *choice = field->choices; choice->name; choice++)
            if (strcasecmp(choice->name, name) == 0) {
                memcpy(place, &choice->value, sizeof choice->value);
                return true;
            }
        return false;
    }
    bool yes = strcasecmp(text, "true") == 0;
    if (field->type == OPTION_FLAG && (yes || strcasecmp(text, "false") == 0))
        return store_number(place, OPTION_FLAG, yes);
    char *end;
    double value = strtod(text, &end);
    return end != text && !*end && store_number(place, field->type, value);
}

attn_status call_set_option(struct call *call, const char *name, const char *text,
                            attn_error *error)
{
    const struct option_field *field = find_option(call, name);
    if (!field)
        return unknown_option(call, name, error);
    if (!text)
        text = field->type == OPTION_FLAG ? "true" : "";
    if (!store_text((char *)call + field->offset, field, text))
        return bad_value(field, text, error);
    return attn_options_check(&call->request.options, error);
}

static bool store_json(void *place, const struct option_field *field, const json_t *value)
{
    if (json_is_string(value))
        return store_text(place, field, json_string_value(value));
    if (json_is_boolean(value))
        return field->type == OPTION_FLAG && store_number(place, OPTION_FLAG, json_is_true(value));
    if (json_is_number(value))
        return store_number(place, field->type, json_number_value(value));
    return json_is_null(value);
}

attn_status call_set_options(struct call *call, json_t *options, const char *what,
                             attn_error *error)
{
    if (!json_is_object(options))
        return attn_fail(error, ATTN_INVALID, what, "%s is %s, but must be an object", what,
                         describe_json(options).text);
    const char *name;
    json_t *value;
    json_object_foreach (options, name, value) {
        const struct option_field *field = find_option(call, name);
        if (!field)
            return unknown_option(call, name, error);
        if (!store_json((char *)call + field->offset, field, value))
            return bad_value(
                field, json_is_string(value) ? json_string_value(value) : describe_json(value).text,
                error);
    }
    return attn_options_check(&call->request.options, error);
}
