#include "fields.h"

#include "values.h"

#include <stdlib.h>
#include <string.h>

_Static_assert(offsetof(struct call, request.options) == 0, "an option's offset serves in both");

static const struct option_field reply_fields[] = {
    {"encoding", offsetof(struct call, base64), OPTION_CHOICE, ANY_CALL,
     CHOICES({"data", false}, {"base64", true})},
    {"return_html", offsetof(struct call, return_html), OPTION_FLAG, CALL_DIAGNOSIS, NULL},
    {0},
};

const struct option_field *call_option(size_t index)
{
    const struct option_field *field = option_fields;
    for (; index && field->name; index--)
        field++;
    return field->name ? field : index < COUNT(reply_fields) - 1 ? &reply_fields[index] : NULL;
}

void call_init(struct call *call, enum call_kind kind)
{
    *call = (struct call){
        .kind = kind, .request.options = options_default(), .misplaced = options_default()};
}

void call_free(struct call *call)
{
    free(call->v2.id);
    while (call->owned_count)
        free(call->owned[--call->owned_count]);
}

static const struct option_field *find_option(const struct call *call, const char *name)
{
    const struct option_field *field = option_find(option_fields, call->kind, name);
    return field ? field : option_find(reply_fields, call->kind, name);
}

bool call_returns(const struct call *call, const struct output_field *field)
{
    return !field->option ||
           *(const bool *)((const char *)call + find_option(call, field->option)->offset);
}

const struct tensor_field *call_find_tensor(const struct call *call, const char *name,
                                            attn_error *error)
{
    const char *hint = call->encoding == ENCODING_V2
                           ? " (it is an option, and belongs in \"parameters\")"
                           : " (it is an option, and belongs in \"options\")";
    return tensor_find(call->kind, name, hint, error);
}

static attn_status unknown_option(const struct call *call, const char *name, attn_error *error)
{
    struct name_list valid = {0};
    option_list(option_fields, call->kind, &valid);
    option_list(reply_fields, call->kind, &valid);
    return attn_fail(error, ATTN_INVALID, name, "unknown option '%.64s'; the options are: %s", name,
                     valid.text);
}

attn_status call_set_option(struct call *call, const char *name, const char *text,
                            attn_error *error)
{
    const struct option_field *field = find_option(call, name);
    if (!field)
        return unknown_option(call, name, error);
    if (!text)
        text = field->type == OPTION_FLAG ? "true" : "";
    if (!option_store_text(call, field, text))
        return option_refuse(field, text, error);
    return options_check(&call->request.options, error);
}

static bool store_json(void *object, const struct option_field *field, const json_t *value)
{
    if (json_is_string(value))
        return option_store_text(object, field, json_string_value(value));
    if (json_is_boolean(value))
        return field->type == OPTION_FLAG &&
               option_store_number(object, field, json_is_true(value));
    if (json_is_number(value))
        return option_store_number(object, field, json_number_value(value));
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
        if (!store_json(call, field, value))
            return option_refuse(
                field, json_is_string(value) ? json_string_value(value) : describe_json(value).text,
                error);
    }
    return options_check(&call->request.options, error);
}

void call_note_metadata(struct call *call, const char *name, const json_t *value)
{
    const struct option_field *field =
        option_find(option_fields, call->kind, strcmp(name, "is_causal") == 0 ? "causal" : name);
    if (field)
        store_json(&call->misplaced, field, value);
}

attn_status call_check_metadata(const struct call *call, attn_error *error)
{
    const struct options plain = options_default();
    for (const struct option_field *field = option_fields; field->name; field++)
        if (!option_equal(&call->misplaced, &plain, field) &&
            option_equal(&call->request.options, &plain, field))
            return attn_fail(
                error, ATTN_INVALID, field->name,
                "the file's metadata sets %s, where it has no effect: options go in the "
                "query string, or in the metadata's \"options\", as a JSON object in a string",
                field->name);
    return ATTN_OK;
}
