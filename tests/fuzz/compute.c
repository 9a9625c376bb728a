/* Validation through compute. The input's bytes choose shapes, options and values, so that most
 * requests are valid, span several tiles, and hold every kind of number. */
#include "harness.h"

#include <assert.h>
#include <math.h>
#include <stdlib.h>

struct source {
    const uint8_t *data;
    size_t size, at;
    struct call call;
};

static int next(struct source *source, int bound)
{
    assert(bound > 0 && source->size > 0);
    return source->data[source->at++ % source->size] % bound;
}

static double number(struct source *source)
{
    static const double special[] = {0,     NAN, INFINITY, -INFINITY, 1e-300,
                                     1e-30, 6e4, -1e9,     3e38,      1e300};
    int byte = next(source, 256);
    return byte < (int)COUNT(special) ? special[byte] : (byte - 128) / 32.0;
}

/* Integers are below `bound`. Now and then an axis is 1 instead. */
static attn_tensor tensor(struct source *source, attn_tensor type, int bound)
{
    int odd = next(source, 64);
    if (odd < type.rank)
        type.shape[odd] = 1;
    type.data = source->call.owned[source->call.owned_count++] = malloc(attn_tensor_bytes(&type));
    size_t resume = source->at + 1;
    for (size_t i = 0; i < attn_tensor_bytes(&type) / attn_dtype_size(type.dtype); i++)
        attn_store(type.data, type.dtype, i,
                   attn_dtype_is_float(type.dtype) ? number(source) : next(source, bound));
    source->at = resume;
    return type;
}

static void choose_options(struct source *source, struct options *options)
{
    options->scale = next(source, 4) ? NAN : number(source);
    options->softcap = next(source, 4) ? 0 : fabs(number(source));
    options->max_rel_l2 = next(source, 4) ? NAN : pow(10, -next(source, 10));
    options->causal = next(source, 2);
    options->align = 1 + next(source, 2);
    options->window_left = next(source, 2) ? -1 : next(source, 200);
    options->window_right = next(source, 4) ? -1 : next(source, 200);
    options->softmax = next(source, 2);
    options->precision = next(source, 2)   ? ATTN_NO_DTYPE
                         : next(source, 2) ? ATTN_I8
                                           : next(source, 5);
    options->sparse = next(source, 2);
    options->sparse_stride = 1 + next(source, 8);
    options->block_size = options->sparse_stride * (1 + next(source, 16));
    options->out_dtype = next(source, 5);
    options->return_lse = options->return_block_mask = next(source, 2);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    if (size == 0)
        return 0;
    struct source source = {.data = data, .size = size}, *s = &source;
    call_init(&source.call, CALL_DIAGNOSIS);
    source.call.encoding = ENCODING_SAFETENSORS;
    struct request *request = &source.call.request;
    choose_options(s, &request->options);
    int64_t batch = 1 + next(s, 2), kv_heads = 1 + next(s, 2), heads = kv_heads * (1 + next(s, 2));
    int64_t queries = 1 + next(s, 80), keys = 1 + next(s, 140), width = 1 + next(s, 17),
            block = request->options.block_size;
    attn_dtype dtype = ATTN_F64 + next(s, 4);
    request->q = tensor(s, (attn_tensor){NULL, dtype, 4, {batch, heads, queries, width}}, 0);
    request->k = tensor(s, (attn_tensor){NULL, dtype, 4, {batch, kv_heads, keys, width}}, 0);
    request->v = tensor(s, (attn_tensor){NULL, dtype, 4, {batch, kv_heads, keys, width}}, 0);
    const struct {
        attn_tensor *place, type;
        int bound, rarity;
    } extras[] = {
        {&request->mask, {NULL, ATTN_F64 + next(s, 8), 2, {queries, keys}}, 2, 3},
        {&request->block_mask,
         {NULL, ATTN_BOOL, 3, {heads, ceil_div(queries, block), ceil_div(keys, block)}},
         3,
         4},
        {&request->q_lens, {NULL, ATTN_I32, 1, {batch}}, (int)queries + 2, 4},
        {&request->kv_lens, {NULL, ATTN_I64, 1, {batch}}, (int)keys + 2, 4},
        {&request->sinks, {NULL, ATTN_F32, 1, {heads}}, 0, 4},
        {&request->alibi_slopes, {NULL, ATTN_F16, 1, {heads}}, 0, 4},
        {&request->candidate, request->q, 0, 32},
        {&request->probs, {NULL, ATTN_F16, 4, {batch, heads, queries, keys}}, 0, 16},
    };
    for (size_t i = 0; i < COUNT(extras); i++)
        if (next(s, extras[i].rarity) == 1)
            *extras[i].place = tensor(s, extras[i].type, extras[i].bound);
    fuzz_call(fuzz_engine(size), &source.call);
    call_free(&source.call);
    return 0;
}
