#include "request.h"

#include <string.h>

#define TENSOR(name)  #name, offsetof(struct request, name)
#define STRIDED(name) offsetof(struct request, name##_strides)
#define DENSE         0
#define OPTION(name)  #name, offsetof(struct options, name)
#define OUTPUT(name)  #name, offsetof(attn_outputs, name)

const struct tensor_field tensor_fields[] = {
    {TENSOR(q), ATTN_F32, ANY_CALL, 4, true, STRIDED(q)},
    {TENSOR(k), ATTN_F32, ANY_CALL, 4, true, STRIDED(k)},
    {TENSOR(v), ATTN_F32, ANY_CALL, 4, true, STRIDED(v)},
    {TENSOR(mask), ATTN_F32, ANY_CALL, 4, false, STRIDED(mask)},
    {TENSOR(block_mask), ATTN_I64, ANY_CALL, 4, false, DENSE},
    {TENSOR(q_lens), ATTN_I64, ANY_CALL, 1, false, DENSE},
    {TENSOR(kv_lens), ATTN_I64, ANY_CALL, 1, false, DENSE},
    {TENSOR(sinks), ATTN_F32, ANY_CALL, 1, false, DENSE},
    {TENSOR(alibi_slopes), ATTN_F32, ANY_CALL, 1, false, DENSE},
    {TENSOR(cu_seqlens_q), ATTN_I64, ANY_CALL, 1, false, DENSE},
    {TENSOR(cu_seqlens_k), ATTN_I64, ANY_CALL, 1, false, DENSE},
    {TENSOR(block_table), ATTN_I64, CALL_ATTENTION | CALL_DIAGNOSIS, 2, false, DENSE},
    {TENSOR(candidate), ATTN_F32, CALL_DIAGNOSIS, 4, false, DENSE},
    {TENSOR(scores), ATTN_F32, CALL_DIAGNOSIS, 4, false, DENSE},
    {TENSOR(probs), ATTN_F32, CALL_DIAGNOSIS, 4, false, DENSE},
    {TENSOR(lse), ATTN_F32, CALL_DIAGNOSIS, 3, false, DENSE},
    {TENSOR(q_scale), ATTN_F32, CALL_DIAGNOSIS, 1, false, DENSE},
    {TENSOR(k_scale), ATTN_F32, CALL_DIAGNOSIS, 1, false, DENSE},
    {TENSOR(v_scale), ATTN_F32, CALL_DIAGNOSIS, 1, false, DENSE},
    {TENSOR(seq_ids), ATTN_I64, CALL_CACHED, 1, false, DENSE},
    {TENSOR(positions), ATTN_I64, CALL_CACHED, 1, false, DENSE},
    {0},
};

_Static_assert(COUNT(tensor_fields) <= MAX_CALL_TENSORS + 1, "a call must be able to own them all");

const struct output_field output_fields[MAX_CALL_OUTPUTS + 1] = {
    {OUTPUT(output), ATTN_NO_DTYPE, 4, NULL},
    {OUTPUT(lse), ATTN_F32, 3, "return_lse"},
    {OUTPUT(block_mask), ATTN_BOOL, 4, "return_block_mask"},
};

const struct option_field option_fields[] = {
    {OPTION(layout), OPTION_CHOICE, ANY_CALL, CHOICES({"bhld", ATTN_BHLD}, {"blhd", ATTN_BLHD})},
    {OPTION(scale), OPTION_NUMBER, ANY_CALL, NULL},
    {OPTION(causal), OPTION_FLAG, ANY_CALL, NULL},
    {OPTION(align), OPTION_CHOICE, ANY_CALL,
     CHOICES({"none", ATTN_ALIGN_UNSET}, {"top_left", ATTN_TOP_LEFT},
             {"bottom_right", ATTN_BOTTOM_RIGHT})},
    {OPTION(window_left), OPTION_INTEGER, ANY_CALL, NULL},
    {OPTION(window_right), OPTION_INTEGER, ANY_CALL, NULL},
    {OPTION(softcap), OPTION_NUMBER, ANY_CALL, NULL},
    {OPTION(softmax), OPTION_CHOICE, ANY_CALL,
     CHOICES({"accurate", ATTN_ACCURATE}, {"fast", ATTN_FAST})},
    {OPTION(precision), OPTION_CHOICE, ANY_CALL,
     CHOICES({"auto", ATTN_NO_DTYPE}, {"f64", ATTN_F64}, {"f32", ATTN_F32}, {"int16", ATTN_I16},
             {"bf16", ATTN_BF16}, {"int8", ATTN_I8})},
    {OPTION(block_size), OPTION_INTEGER, ANY_CALL, NULL},
    {OPTION(sparse), OPTION_CHOICE, ANY_CALL,
     CHOICES({"none", ATTN_DENSE}, {"xattention", ATTN_XATTENTION}, {"sketch", ATTN_SKETCH})},
    {OPTION(sparse_threshold), OPTION_NUMBER, ANY_CALL, NULL},
    {OPTION(sparse_stride), OPTION_INTEGER, ANY_CALL, NULL},
    {OPTION(sparse_min_weight), OPTION_NUMBER, ANY_CALL, NULL},
    {OPTION(min_pcc), OPTION_NUMBER, ANY_CALL, NULL},
    {OPTION(max_rel_l2), OPTION_NUMBER, ANY_CALL, NULL},
    {OPTION(verify), OPTION_CHOICE, ANY_CALL,
     CHOICES({"sample", ATTN_SAMPLE}, {"full", ATTN_FULL}, {"none", ATTN_UNVERIFIED})},
    {OPTION(out_dtype), OPTION_CHOICE, ANY_CALL,
     CHOICES({"f64", ATTN_F64}, {"f32", ATTN_F32}, {"f16", ATTN_F16}, {"bf16", ATTN_BF16})},
    {OPTION(return_lse), OPTION_FLAG, ANY_CALL, NULL},
    {OPTION(return_block_mask), OPTION_FLAG, ANY_CALL, NULL},
    {OPTION(timeout_ms), OPTION_NUMBER, ANY_CALL, NULL},
    {OPTION(layer), OPTION_INTEGER, CALL_CACHED, NULL},
    {OPTION(position), OPTION_INTEGER, CALL_CACHED, NULL},
    {0},
};

struct options options_default(void)
{
    return (struct options){.scale = NAN,
                            .window_left = -1,
                            .window_right = -1,
                            .block_size = 64,
                            .position = ATTN_NO_POSITION,
                            .sparse_threshold = 0.9,
                            .sparse_stride = 8,
                            .sparse_min_weight = 3e-4,
                            .min_pcc = NAN,
                            .max_rel_l2 = NAN};
}

attn_status options_check(const struct options *options, attn_error *error)
{
    const struct {
        bool holds;
        const char *name;
        double value;
        const char *rule;
    } rules[] = {
        {!isinf(options->scale), "scale", options->scale, "finite"},
        {options->window_left >= -1, "window_left", (double)options->window_left,
         "0 or more, or -1 for unlimited"},
        {options->window_right >= -1, "window_right", (double)options->window_right,
         "0 or more, or -1 for unlimited"},
        {isfinite(options->softcap) && options->softcap >= 0, "softcap", options->softcap,
         "positive and finite, or 0 for off"},
        {options->block_size > 0, "block_size", (double)options->block_size, "positive"},
        {options->sparse_threshold > 0 && options->sparse_threshold <= 1, "sparse_threshold",
         options->sparse_threshold, "above 0 and at most 1"},
        {options->sparse_stride >= 1 && options->sparse_stride <= ATTN_MAX_STRIDE, "sparse_stride",
         (double)options->sparse_stride, "from 1 to 128"},
        {options->sparse_min_weight >= 0 && options->sparse_min_weight <= 1, "sparse_min_weight",
         options->sparse_min_weight, "from 0 to 1"},
        {!(fabs(options->min_pcc) > 1), "min_pcc", options->min_pcc, "from -1 to 1"},
        {!(options->max_rel_l2 < 0), "max_rel_l2", options->max_rel_l2, "0 or more"},
        {options->timeout_ms >= 0, "timeout_ms", options->timeout_ms, "0 or more"},
    };
    for (size_t i = 0; i < COUNT(rules); i++)
        if (!rules[i].holds)
            return attn_fail(error, ATTN_INVALID, rules[i].name, "%s is %.15g, but must be %s",
                             rules[i].name, rules[i].value, rules[i].rule);
    return ATTN_OK;
}

const struct tensor_field *tensor_find(unsigned kinds, const char *name, const char *hint,
                                       attn_error *error)
{
    for (const struct tensor_field *field = tensor_fields; field->name; field++)
        if (field->kinds & kinds && strcmp(field->name, name) == 0)
            return field;
    struct name_list valid = {0};
    for (const struct tensor_field *field = tensor_fields; field->name; field++)
        if (field->kinds & kinds)
            name_list_add(&valid, field->name);
    attn_fail(error, ATTN_INVALID, name, "unknown tensor '%.64s'%s; the tensors are: %s", name,
              option_find(option_fields, kinds, name) ? hint : "", valid.text);
    return NULL;
}
