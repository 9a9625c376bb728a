/* Decoding and validation: what is taken, and what each refusal says. Texts use ' for ". */
#include "core/api/engine.h"
#include "core/plan/plan.h"
#include "files.h"
#include "proto/decode.h"

#define QKV "'q':[[1,2]],'k':[[1,2],[3,4]],'v':[[5],[6]]"

/* A body that ends at a guard page. With `data` bytes or more it is safetensors, else JSON. */
static attn_tensor body_of(const char *text, int data)
{
    size_t length = strlen(text), start = data < 0 ? 0 : sizeof(uint64_t);
    attn_tensor body = TENSOR(ATTN_U8, (int64_t)(start + length) + max64(data, 0));
    char *bytes = memcpy(body.data, &(uint64_t){length}, start);
    for (size_t i = 0; i < length; i++)
        bytes[start + i] = (char)(text[i] == '\'' ? '"' : text[i]);
    return body;
}

static attn_error judge(struct call *call, attn_tensor body)
{
    attn_error error = {0};
    attn_engine *engine;
    attn_plan *plan = NULL;
    call_init(call, CALL_ATTENTION);
    ck_assert_int_eq(engine_open(&(struct engine_config){.threads = 1}, &engine, &error), ATTN_OK);
    struct bytes bytes = {body.data, attn_tensor_bytes(&body)};
    if (call_decode(call, framing_detect(bytes), bytes, &error) == ATTN_OK)
        plan_create(engine, &call->request, &plan, &error);
    attn_plan_destroy(plan);
    attn_engine_destroy(engine);
    return error;
}

enum { JSON = -1 };

#define ENTRY(name, begin, end)                                                                    \
    "'" #name "':{'dtype':'F32','shape':[1,1],'data_offsets':[" #begin "," #end "]}"

static const struct refusal {
    const char *text;
    int data;
    const char *field, *says;
} refusals[] = {
    {"", JSON, "", "empty"},
    {"[1]", JSON, "", "must be an object"},
    {"{'q':[[1]]", JSON, "", "line 1"},
    {"{'q':[[1]],'q':[[2]]}", JSON, "", "duplicate"},
    {"{'mask':[0,-Infinity]}", JSON, "", "quote it"},
    {"{'q':[[NaN]]}", JSON, "", "quote it"},
    {"{'q':[[1]]}", JSON, "k", "k is missing"},
    {"{'query':[[1]]}", JSON, "query", "q, k, v, mask"},
    {"{" QKV ",'causal':true}", JSON, "causal", "belongs in"},
    {"{'q':[[1,2],[3]]}", JSON, "q", "ragged"},
    {"{'q':[[1,null]]}", JSON, "q", "element 1 of q is null"},
    {"{'q':[[1e39]]}", JSON, "q", "f32, cannot hold"},
    {"{'q':[[[[[1]]]]]}", JSON, "q", "rank 4"},
    {"{'q':[1]}", JSON, "q", "rank 1"},
    {"{'q':[[]]}", JSON, "q", "at least 1"},
    {"{'q':[[true]]}", JSON, "q", "dtype bool"},
    {"{'q':{'dtype':'f8','shape':[1],'data':[1]}}", JSON, "q", "\"f8\""},
    {"{'q':{'dtype':'f32','shape':[-1,16],'data':[]}}", JSON, "q", "holds -1"},
    {"{'q':{'dtype':'f32','shape':[4e9,4e9,4e9],'data':[]}}", JSON, "q", "overflows"},
    {"{'q':{'dtype':'f32','shape':[1e9,1e3],'data':[1]}}", JSON, "q", "has 1 elements"},
    {"{'q':{'dtype':'f32','shape':[1,2],'data':[[1],[2]]}}", JSON, "q", "nested as its shape"},
    {"{'q':{'dtype':'f32','shape':[1,1]}}", JSON, "q", "either data or base64"},
    {"{'q':{'dtype':'f32','shape':[1,1],'values':[1]}}", JSON, "values", "unknown key"},
    {"{'q':{'dtype':'f32','shape':[1,1],'base64':'AAA='}}", JSON, "q", "holds 2 bytes"},
    {"{'q':{'dtype':'f32','shape':[1,1],'base64':'*'}}", JSON, "q", "alphabet"},
    {"{'q':[[1]],'k':{'dtype':'f32','shape':[1,0,1,1],'data':[]}}", JSON, "k", "[1, 0, 1, 1]"},
    {"{'q':[[1]],'k':[[1,2]],'v':[[1]]}", JSON, "k", "k has head size 2, but q has 1"},
    {"{'q':[[1]],'k':[[1]],'v':[[1],[2]]}", JSON, "v", "v has length 2, but k has 1"},
    {"{'q':[[1]],'k':[[[1]],[[1]]],'v':[[[1]],[[1]]]}", JSON, "q", "not a multiple"},
    {"{" QKV ",'mask':[1,0]}", JSON, "mask", "ambiguous"},
    {"{" QKV ",'mask':[true,0.5]}", JSON, "mask", "cannot hold"},
    {"{" QKV ",'mask':[true,true,true]}", JSON, "mask", "broadcast to [1, 1, 1, 2]"},
    {"{" QKV ",'mask':{'dtype':'i32','shape':[2],'data':[0,-10000]}}", JSON, "mask",
     "holds -10000"},
    {"{" QKV ",'block_mask':[1,1]}", JSON, "block_mask", "broadcast to [1, 1, 1, 1]"},
    {"{" QKV ",'kv_lens':[3]}", JSON, "kv_lens", "kv_lens[0] is 3"},
    {"{" QKV ",'q_lens':[0.5]}", JSON, "q_lens", "0.5"},
    {"{" QKV ",'sinks':[1,2]}", JSON, "sinks", "must be [1]"},
    {"{" QKV ",'options':[]}", JSON, "options", "an array"},
    {"{" QKV ",'options':{'is_causal':true}}", JSON, "is_causal", "causal, align"},
    {"{" QKV ",'options':{'causal':true}}", JSON, "align", "bottom_right"},
    {"{" QKV ",'alibi_slopes':[1]}", JSON, "align", "top_left"},
    {"{" QKV ",'options':{'causal':2}}", JSON, "causal", "true or false"},
    {"{" QKV ",'options':{'softmax':1}}", JSON, "softmax", "accurate, fast"},
    {"{" QKV ",'options':{'scale':'NaN'}}", JSON, "scale", "finite"},
    {"{" QKV ",'options':{'softcap':-1}}", JSON, "softcap", "is -1"},
    {"{" QKV ",'options':{'window_left':-2}}", JSON, "window_left", "is -2"},
    {"{" QKV ",'options':{'block_size':0}}", JSON, "block_size", "positive"},
    {"{" QKV ",'options':{'block_size':1.5}}", JSON, "block_size", "whole"},
    {"{" QKV ",'options':{'precision':'f16'}}", JSON, "precision", "f32, int16, bf16"},
    {"[]", 0, "", "must be an object"},
    {"{" ENTRY(q, 0, 4) "}", 2, "q", "cut short"},
    {"{" ENTRY(q, 0, 4) "}", 6, "", "2 trailing bytes"},
    {"{" ENTRY(q, 0, 8) "}", 8, "q", "span 8 bytes"},
    {"{" ENTRY(q, 4, 0) "}", 4, "q", "in order"},
    {"{" ENTRY(q, 4, 8) "}", 8, "q", "holes"},
    {"{" ENTRY(q, 0, 4) "," ENTRY(k, 2, 6) "}", 6, "k", "overlap"},
    {"{" ENTRY(weight, 0, 4) "}", 4, "weight", "unknown tensor"},
    {"{'q':7}", 0, "q", "dtype is missing"},
    {"{'__metadata__':{'options':{}}}", 0, "options", "in a string"},
    {"{'__metadata__':{'options':'causal'}}", 0, "", "__metadata__.options"},
};

START_TEST(a_refusal_names_its_cause)
{
    const struct refusal *refusal = &refusals[_i];
    struct call call;
    attn_error error = judge(&call, body_of(refusal->text, refusal->data));
    ck_assert_msg(error.status == ATTN_INVALID, "%s was taken", refusal->text);
    ck_assert_str_eq(error.field, refusal->field);
    assert_contains(error.message, refusal->says);
    call_free(&call);
}
END_TEST

static const char *const spellings[] = {
    "{'q':[[1,-2]]",
    "\xef\xbb\xbf{\r\n'q' : [ [ 1.0, -2e0 ] ],\r\n'mask':null,'options':{'scale':null}",
    "{'q':{'dtype':'float32','shape':[1,2],'data':[1,-2]}",
    "{'q':{'dtype':'FP32','shape':[1.0,2],'data':[[1,-2]]}",
    "{'q':{'dtype':'torch.float32','shape':[1,2],'base64':'AACAPwAA\\nAMA='}",
};

START_TEST(every_spelling_gives_the_same_tensor)
{
    char text[256];
    stpcpy(stpcpy(text, spellings[_i]), ",'k':[[1,2]],'v':[[3]]}");
    struct call call;
    attn_error error = judge(&call, body_of(text, JSON));
    ck_assert_str_eq(error.message, "");
    ck_assert(same_bits(call.request.q, VECTOR(ATTN_F32, 1, -2)));
    call_free(&call);
}
END_TEST

START_TEST(binary_tensors_stay_where_they_are)
{
    attn_tensor body =
        body_of("{" ENTRY(v, 8, 12) "," ENTRY(q, 0, 4) "," ENTRY(
                    k, 4, 8) ",'__metadata__':{'format':'pt',"
                             "'options':'{\\'causal\\':true,\\'out_dtype\\':\\'bfloat16\\'}'}}  ",
                12);
    struct call call;
    ck_assert_int_eq(judge(&call, body).status, ATTN_OK);
    ck_assert_ptr_eq(call.request.v.data, (char *)body.data + body.shape[0] - 4);
    ck_assert(call.request.options.causal && call.request.options.out_dtype == ATTN_BF16);

    attn_error error;
    ck_assert_int_eq(call_set_option(&call, "causal", "False", &error), ATTN_OK);
    ck_assert_int_eq(call_set_option(&call, "return_lse", NULL, &error), ATTN_OK);
    ck_assert(!call.request.options.causal && call.request.options.return_lse);
}
END_TEST

START_TEST(damaged_bodies_are_judged_without_a_crash)
{
    struct random random = random_seeded((uint64_t)_i);
    int refused = 0;
    for (int round = 0; round < 200; round++) {
        attn_tensor body =
            _i ? body_of("{" ENTRY(q, 0, 4) "," ENTRY(k, 4, 8) "," ENTRY(v, 8, 12) "}", 12)
               : body_of("{" QKV ",'mask':{'dtype':'u8','shape':[2],'base64':'AQE='}}", JSON);
        tensor_set(body, (size_t)random_between(&random, 0, body.shape[0] - 1),
                   (double)random_between(&random, 0, 127));
        struct call call;
        refused += judge(&call, body).message[0] != '\0';
        call_free(&call);
    }
    ck_assert_int_gt(refused, 100);
}
END_TEST

void request_tests(TCase *tests)
{
    tcase_add_loop_test(tests, a_refusal_names_its_cause, 0, COUNT(refusals));
    tcase_add_loop_test(tests, every_spelling_gives_the_same_tensor, 0, COUNT(spellings));
    tcase_add_test(tests, binary_tensors_stay_where_they_are);
    tcase_add_loop_test(tests, damaged_bodies_are_judged_without_a_crash, 0, 2);
}
