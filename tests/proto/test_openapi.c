/* openapi.json says what the tables of tensors and options say, and what the library enforces. */
#include "files.h"
#include "proto/fields.h"
#include "proto/openapi.h"

static json_t *document;

/* The members that a schema lists itself. */
static json_t *properties_of(const char *schema)
{
    json_t *properties;
    if (!document)
        document = json_loads(openapi_json, JSON_REJECT_DUPLICATES, NULL);
    ck_assert_int_eq(json_unpack(document, "{s{s{s{so}}}}", "components", "schemas", schema,
                                 "properties", &properties),
                     0);
    return properties;
}

static json_t *schema_of(const struct option_field *field)
{
    json_t *schema =
        json_object_get(properties_of(field->kinds == CALL_CACHED      ? "CacheOptions"
                                      : field->kinds == CALL_DIAGNOSIS ? "DiagnosisOptions"
                                                                       : "Options"),
                        field->name);
    ck_assert_msg(schema, "%s is missing", field->name);
    return schema;
}

START_TEST(the_tensors_are_those_of_the_table)
{
    size_t count = 0;
    for (const struct tensor_field *field = tensor_fields; field->name; field++, count++) {
        const char *schema = field->kinds == CALL_CACHED      ? "CachedRequest"
                             : field->kinds == CALL_DIAGNOSIS ? "DiagnosisRequest"
                                                              : "Tensors";
        ck_assert_msg(json_object_get(properties_of(schema), field->name), "%s is missing",
                      field->name);
    }
    ck_assert_uint_eq(json_object_size(properties_of("Tensors")) +
                          json_object_size(properties_of("CachedRequest")) +
                          json_object_size(properties_of("DiagnosisRequest")),
                      count + 2 /* "options" */);
    ck_assert_str_eq(
        json_string_value(json_object_get(json_object_get(document, "info"), "version")),
        ATTN_VERSION);
}
END_TEST

START_TEST(the_options_are_those_of_the_table)
{
    static const char *const types[] = {[OPTION_FLAG] = "boolean",
                                        [OPTION_INTEGER] = "integer",
                                        [OPTION_NUMBER] = "number",
                                        [OPTION_CHOICE] = "string"};
    size_t count = 0;
    for (const struct option_field *field; (field = call_option(count)); count++) {
        json_t *schema = schema_of(field), *names = json_object_get(schema, "enum");
        ck_assert_str_eq(json_string_value(json_array_get(json_object_get(schema, "type"), 0)),
                         types[field->type]);
        size_t i = 0;
        for (; field->choices && field->choices[i].name; i++)
            ck_assert_pstr_eq(json_string_value(json_array_get(names, i)), field->choices[i].name);
        ck_assert_uint_eq(json_array_size(names), i + (i > 0) /* null */);
    }
    ck_assert_uint_eq(json_object_size(properties_of("Options")) +
                          json_object_size(properties_of("CacheOptions")) +
                          json_object_size(properties_of("DiagnosisOptions")),
                      count);
}
END_TEST

/* Starts a call with this one option. Takes the value. */
static attn_status call_with(struct call *call, const struct option_field *field, json_t *value)
{
    attn_error error;
    call_init(call, CALL_CACHED);
    json_t *options = json_pack("{so}", field->name, value);
    attn_status status = call_set_options(call, options, "options", &error);
    json_decref(options);
    return status;
}

START_TEST(a_default_changes_nothing)
{
    for (const struct option_field *field = option_fields; field->name; field++) {
        json_t *preset = json_object_get(schema_of(field), "default");
        if (!preset)
            continue;
        struct call plain, given;
        call_init(&plain, CALL_CACHED);
        ck_assert_int_eq(call_with(&given, field, json_incref(preset)), ATTN_OK);
        ck_assert_msg(option_equal(&plain, &given, field), "%s has another default", field->name);
    }
}
END_TEST

static bool refused(const struct option_field *field, double value)
{
    struct call call;
    return call_with(&call, field, json_real(value)) != ATTN_OK;
}

START_TEST(the_ranges_are_those_of_the_library)
{
    for (const struct option_field *field = option_fields; field->name; field++) {
        if (field->kinds == CALL_CACHED ||
            (field->type != OPTION_INTEGER && field->type != OPTION_NUMBER))
            continue;
        json_t *schema = schema_of(field);
        double step = field->type == OPTION_INTEGER ? 1 : 0x1p-20, least = -1e9, most = 1e9,
               above = NAN;
        json_unpack(schema, "{s?F s?F s?F}", "minimum", &least, "maximum", &most,
                    "exclusiveMinimum", &above);
        least = isnan(above) ? least : above + step;
        ck_assert_msg(!refused(field, least) && !refused(field, most) &&
                          refused(field, least - step) == (least > -1e9) &&
                          refused(field, most + step) == (most < 1e9),
                      "%s has another range", field->name);
    }
}
END_TEST

void openapi_tests(TCase *tests)
{
    tcase_add_test(tests, the_tensors_are_those_of_the_table);
    tcase_add_test(tests, the_options_are_those_of_the_table);
    tcase_add_test(tests, a_default_changes_nothing);
    tcase_add_test(tests, the_ranges_are_those_of_the_library);
}
