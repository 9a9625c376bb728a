/* Random requests, with sizes that gather at the edges of tiles and vectors. */
#include "tester.h"

static const attn_dtype floats[] = {ATTN_F32, ATTN_F32, ATTN_BF16, ATTN_BF16, ATTN_F16, ATTN_F64};
static const attn_dtype integers[] = {ATTN_I32, ATTN_I64};
static const attn_dtype flags[] = {ATTN_BOOL, ATTN_BOOL, ATTN_U8, ATTN_I32, ATTN_I64};

struct sizes {
    int64_t batch, q_heads, kv_heads, q_rows, kv_rows, head_dim, value_dim;
};

static struct sizes random_sizes(struct random *random, int64_t least_q_rows, int64_t least_kv_rows)
{
    static const int64_t groups[] = {1, 1, 2, 3, 4, 7},
                         q_rows[] = {1, 1, 2, 3, 5, 16, 17, 33, 64, 65, 130, 300};
    static const int64_t kv_rows[] = {1, 2, 31, 63, 64, 65, 127, 128, 200, 257, 700, 2100};
    static const int64_t widths[] = {1, 2, 7, 8, 16, 17, 32, 33, 64, 80, 96, 128, 200, 576, 1024};
    for (;;) {
        struct sizes s;
        s.batch = random_between(random, 1, 3);
        s.kv_heads = random_between(random, 1, 2);
        s.q_heads = s.kv_heads * RANDOM_PICK(random, groups);
        s.q_rows = RANDOM_PICK(random, q_rows);
        s.kv_rows = random_chance(random, 0.3) ? s.q_rows : RANDOM_PICK(random, kv_rows);
        s.head_dim = RANDOM_PICK(random, widths);
        s.value_dim = random_chance(random, 0.6) ? s.head_dim : RANDOM_PICK(random, widths);
        if (s.q_rows >= least_q_rows && s.kv_rows >= least_kv_rows &&
            s.batch * s.q_heads * (s.q_rows + 8) * s.kv_rows * (s.head_dim + s.value_dim + 64) <
                16000000)
            return s;
    }
}

static attn_tensor operand(struct random *random, attn_dtype dtype, attn_layout layout,
                           int64_t batch, int64_t heads, int64_t rows, int64_t width)
{
    attn_tensor tensor = {
        NULL,
        random_chance(random, 0.1) ? RANDOM_PICK(random, floats) : dtype,
        4,
        {batch, layout == ATTN_BLHD ? rows : heads, layout == ATTN_BLHD ? heads : rows, width}};
    return normal(tensor_allocate(tensor, random_chance(random, 0.2)), random);
}

/* Some axes are broadcast, and some leading ones left out. Runs of equal entries hide whole tiles.
 */
static attn_tensor random_mask(struct random *random, attn_dtype dtype, const int64_t sizes[4])
{
    attn_tensor mask = {.dtype = dtype,
                        .rank = random_chance(random, 0.6) ? 4 : (int)random_between(random, 0, 3)};
    for (int axis = 0; axis < mask.rank; axis++)
        mask.shape[axis] = random_chance(random, axis == mask.rank - 1 ? 0.1 : 0.4)
                               ? 1
                               : sizes[4 - mask.rank + axis];
    mask = tensor_allocate(mask, random_chance(random, 0.2));
    static const double changes[] = {0.5, 0.5, 0.01, 0.0003};
    double change = RANDOM_PICK(random, changes);
    bool visible = true, biased = random_chance(random, 0.6);
    for (size_t i = 0, count = tensor_count(mask); i < count; i++) {
        visible ^= random_chance(random, change);
        double bias = !visible ? -INFINITY : biased ? random_normal(random) : 0;
        tensor_set(mask, i, attn_dtype_is_float(dtype) ? bias : visible);
    }
    return mask;
}

static attn_tensor random_lengths(struct random *random, int64_t batch, int64_t most)
{
    attn_tensor lengths = TENSOR(RANDOM_PICK(random, integers), batch);
    for (size_t b = 0; b < (size_t)batch; b++)
        tensor_set(lengths, b,
                   (double)clamp64(random_between(random, -most / 8, most + most / 4), 0, most));
    return lengths;
}

static struct options random_options(struct random *random)
{
    static const int64_t windows[] = {-1, -1, -1, -1, -1, 0, 1, 20, 64, 150},
                         blocks[] = {1, 7, 32, 64, 64, 100, 128};
    static const double scales[] = {NAN, NAN, NAN, NAN, 0.3, -0.1, 0};
    static const attn_dtype precisions[] = {
        0, 0, 0, 0, 0, ATTN_F64, ATTN_F32, ATTN_BF16, ATTN_I16, ATTN_I16, ATTN_I8, ATTN_I8};
    struct options options = options_default();
    options.layout = random_chance(random, 0.3) ? ATTN_BLHD : ATTN_BHLD;
    options.scale = RANDOM_PICK(random, scales);
    options.causal = random_chance(random, 0.4);
    options.align = random_chance(random, 0.6) ? ATTN_BOTTOM_RIGHT : ATTN_TOP_LEFT;
    options.window_left = RANDOM_PICK(random, windows);
    options.window_right = RANDOM_PICK(random, windows);
    options.softcap = random_chance(random, 0.2) ? (double)random_between(random, 1, 50) : 0;
    options.softmax = random_chance(random, 0.3) ? ATTN_FAST : ATTN_ACCURATE;
    options.precision = RANDOM_PICK(random, precisions);
    options.block_size = RANDOM_PICK(random, blocks);
    options.out_dtype = random_chance(random, 0.5) ? RANDOM_PICK(random, floats) : ATTN_NO_DTYPE;
    options.return_lse = random_chance(random, 0.6);
    return options;
}

static struct request random_operands(struct random *random, struct sizes s, struct options options)
{
    struct request request = {.options = options};
    attn_layout layout = request.options.layout;
    attn_dtype dtype = RANDOM_PICK(random, floats);
    int64_t size = request.options.block_size;
    request.q = operand(random, dtype, layout, s.batch, s.q_heads, s.q_rows, s.head_dim);
    request.k = operand(random, dtype, layout, s.batch, s.kv_heads, s.kv_rows, s.head_dim);
    request.v = operand(random, dtype, layout, s.batch, s.kv_heads, s.kv_rows, s.value_dim);
    if (random_chance(random, 0.4))
        request.mask = random_mask(random,
                                   random_chance(random, 0.5) ? RANDOM_PICK(random, flags)
                                                              : RANDOM_PICK(random, floats),
                                   (int64_t[]){s.batch, s.q_heads, s.q_rows, s.kv_rows});
    if (random_chance(random, 0.25))
        request.block_mask = random_mask(
            random, RANDOM_PICK(random, flags),
            (int64_t[]){s.batch, s.q_heads, ceil_div(s.q_rows, size), ceil_div(s.kv_rows, size)});
    if (random_chance(random, 0.25))
        request.q_lens = random_lengths(random, s.batch, s.q_rows);
    if (random_chance(random, 0.25))
        request.kv_lens = random_lengths(random, s.batch, s.kv_rows);
    if (random_chance(random, 0.2))
        request.sinks = normal(TENSOR(ATTN_F32, s.q_heads), random);
    if (random_chance(random, 0.2)) {
        request.alibi_slopes = TENSOR(RANDOM_PICK(random, floats), s.q_heads);
        for (size_t h = 0; h < (size_t)s.q_heads; h++)
            tensor_set(request.alibi_slopes, h, 0.02 * random_unit(random));
    }
    return request;
}

struct request random_request(struct random *random)
{
    return random_long_request(random, 1, 1);
}

struct request random_long_request(struct random *random, int64_t least_q_rows,
                                   int64_t least_kv_rows)
{
    struct sizes sizes = random_sizes(random, least_q_rows, least_kv_rows);
    return random_operands(random, sizes, random_options(random));
}

struct request random_token_major_step(struct random *random)
{
    static const int64_t widths[] = {8, 17, 32, 64};
    struct sizes s;
    s.batch = random_between(random, 1, 2);
    s.kv_heads = random_between(random, 2, 5);
    s.q_heads = s.kv_heads * random_between(random, 1, 3);
    s.q_rows = random_between(random, 1, 2);
    s.kv_rows = random_between(random, 512, 900);
    s.head_dim = RANDOM_PICK(random, widths);
    s.value_dim = RANDOM_PICK(random, widths);
    struct options options = random_options(random);
    options.layout = ATTN_BLHD;
    options.align = ATTN_BOTTOM_RIGHT;
    options.window_left = random_chance(random, 0.2) ? 600 : -1;
    return random_operands(random, s, options);
}
