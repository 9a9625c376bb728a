/* Encoding: whatever bits go into a reply come out of it. */
#include "files.h"
#include "proto/json_tensor.h"
#include "proto/reply.h"
#include "proto/report.h"
#include "proto/values.h"

/* Random bit patterns, with one spelling of NaN, and the special values first. */
static void scramble(attn_tensor tensor, struct random *random)
{
    static const double special[] = {-0.0, INFINITY, -INFINITY, NAN};
    for (size_t i = 0; i < attn_tensor_bytes(&tensor); i++)
        ((uint8_t *)tensor.data)[i] = (uint8_t)random_between(random, 0, 255);
    for (size_t i = 0; i < tensor_count(tensor); i++)
        if (i < COUNT(special) || isnan(tensor_get(tensor, i)))
            tensor_set(tensor, i, i < COUNT(special) ? special[i] : NAN);
}

static struct bytes encode(attn_outputs *outputs, attn_dtype dtype, enum encoding encoding,
                           bool base64)
{
    struct random random = random_seeded(dtype);
    struct reply reply;
    struct control control = {0};
    struct call call = {.base64 = base64};
    *outputs =
        (attn_outputs){.output = {NULL, dtype, 2, {333, 7}}, .lse = {NULL, ATTN_F32, 1, {333}}};
    char *buffer =
        TENSOR(ATTN_U8, (int64_t)reply_plan(&reply, &call, &control, encoding, outputs)).data;
    reply_place(&reply, outputs, buffer);
    scramble(outputs->output, &random);
    scramble(outputs->lse, &random);
    return reply_finish(&reply, buffer, "{\"threads\":1}");
}

START_TEST(json_floats_round_trip_exactly)
{
    attn_outputs outputs;
    struct bytes body = encode(&outputs, ATTN_F64 + _i / 2, ENCODING_JSON, _i % 2);
    json_t *root;
    attn_error error;
    struct call call;
    call_init(&call, CALL_ATTENTION);
    ck_assert_int_eq(parse_json(body.data, body.size, "the reply", &root, &error), ATTN_OK);
    ck_assert_int_eq(json_tensor_read(&call, call_find_tensor(&call, "q", &error),
                                      json_object_get(root, "output"), &error),
                     ATTN_OK);
    ck_assert(same_bits(call.request.q, outputs.output));
    call_free(&call);
    json_decref(root);
}
END_TEST

static attn_status any_name(const void *context, const char *name, attn_error *error)
{
    (void)context, (void)name, (void)error;
    return ATTN_OK;
}

START_TEST(a_binary_reply_is_a_file_with_aligned_tensors)
{
    attn_outputs outputs;
    struct bytes body = encode(&outputs, ATTN_F16, ENCODING_SAFETENSORS, false);
    struct safetensors file;
    attn_error error;
    ck_assert_int_eq(safetensors_open(&file, body.data, body.size, any_name, NULL, &error),
                     ATTN_OK);
    ck_assert_str_eq(file.tensors[0].name, "lse");
    ck_assert_int_eq(((char *)file.tensors[0].tensor.data - body.data) % CACHE_LINE, 0);
    ck_assert_ptr_eq(file.tensors[1].tensor.data, outputs.output.data);
    ck_assert_str_eq(json_string_value(safetensors_metadata(&file, "metrics")), "{\"threads\":1}");
    safetensors_close(&file);
}
END_TEST

START_TEST(metrics_stay_json_when_nothing_is_finite)
{
    struct metrics_text metrics;
    report_metrics(&metrics,
                   &(struct metrics){.backend = "x",
                                     .kernel = "y",
                                     .verified = true,
                                     .accuracy = {.pcc = NAN, .rel_l2 = INFINITY}},
                   0);
    json_t *root = json_loads(metrics.text, 0, NULL), *accuracy = json_object_get(root, "accuracy");
    ck_assert(json_is_null(json_object_get(accuracy, "pcc")));
    ck_assert_str_eq(json_string_value(json_object_get(accuracy, "rel_l2")), "Infinity");
    json_decref(root);
}
END_TEST

START_TEST(an_error_survives_text_that_is_not_utf8)
{
    json_t *root =
        report_error(&(attn_error){ATTN_INVALID, "\xff", "unknown \xc3"}, "invalid_request");
    ck_assert_str_eq(json_string_value(json_object_get(json_object_get(root, "error"), "message")),
                     "unknown ?");
    json_decref(root);
}
END_TEST

void reply_tests(TCase *tests)
{
    tcase_add_loop_test(tests, json_floats_round_trip_exactly, 0, 8);
    tcase_add_test(tests, a_binary_reply_is_a_file_with_aligned_tensors);
    tcase_add_test(tests, metrics_stay_json_when_nothing_is_finite);
    tcase_add_test(tests, an_error_survives_text_that_is_not_utf8);
}
