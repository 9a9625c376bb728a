/* The narrow kernel for ggml's blocks, q8_0 and q4_0, with products of 16-bit integers. Include an
 * instruction set's header first, and afterwards define the functions that are only declared here.
 *
 * Each 32 channels of a row have a scale of their own, and applying it to every sum would cost as
 * much as the products. So a key's codes are moved to the top of 16 bits, and multiplied there by
 * their scale over the key's largest; all its channels then add up as whole numbers. A value's
 * scales go into the weights instead, which are rounded to 16 bits once for each block.
 *
 * An operand that is not finite makes a unit NaN, and so every score or output that it touches.
 *
 *   queries [row][padded(head_dim) floats]: the 16-bit numbers, and in the last float their unit */
#ifndef ATTN_NARROW_BLOCKS_H
#define ATTN_NARROW_BLOCKS_H

#include "core/kernels/generic/narrow_products.h"

typedef int16_t shorts __attribute__((vector_size(4 * LANES), may_alias));

enum {
    PART = 2 * LANES, /* the channels of a block that the products take at a time */
    PARTS = BLOCK_CHANNELS / PART,
    MOST_BLOCKS = ATTN_MAX_HEAD_DIM / BLOCK_CHANNELS,
    KEYS_PER_BEAT = 4,
    SCALES_PER_BEAT = 16,
};

/* The part's codes, signed, in the top bits of their numbers. */
INLINE shorts key_codes(attn_dtype dtype, const char *codes, ptrdiff_t part);

/* a b / 2^15, rounded. */
INLINE shorts multiply_fractions(shorts a, shorts b);

/* Adds the products of each pair of numbers to their lane, which holds an int32. */
INLINE vec add_products(vec sum, shorts a, shorts b);

/* Gives each lane the signed codes of one channel of two keys. */
INLINE void pair_values(attn_dtype dtype, const char *even, const char *odd, ptrdiff_t part,
                        shorts pairs[2]);

/* Moves sums of those pairs so that each vector has a run of channels, and gives their places. */
INLINE void order_channels(attn_dtype dtype, ptrdiff_t part, vec sums[2], ptrdiff_t places[2]);

INLINE vec to_floats(vec sum)
{
    return __builtin_convertvector((ivec)sum, vec);
}

/* The nearest whole number, in the low bits. */
INLINE uvec rounded(vec x, vec factor)
{
    return (uvec)vec_fma(x, factor, vec_splat(0x1.8p23f));
}

INLINE void store_shorts(void *to, vec x, vec factor)
{
    half_vec numbers = __builtin_convertvector(rounded(x, factor), half_vec);
    memcpy(to, &numbers, sizeof numbers);
}

static void begin(struct tile *tile, const char *const queries[], attn_dtype dtype, float *spare)
{
    const vec *floats = (vec *)spare;
    int vectors = tile->head_dim / LANES;
    for (ptrdiff_t r = 0; r < tile->rows; r++) {
        to_f32(spare, queries[r], dtype, tile->head_dim);
        vec largest = vec_splat(1e-30f), masses[2] = {0};
        for (int v = 0; v < vectors; v++) {
            largest = vec_max(vec_abs(floats[v]), largest);
            masses[v % 2] += vec_abs(floats[v]);
        }
        /* With keys of up to 2^15, the numbers that one lane adds up must stay below 2^16. */
        vec even = masses[0] + vec_exchange(masses[0], 1),
            odd = masses[1] + vec_exchange(masses[1], 1);
        vec unit = vec_largest(
            vec_max(vec_max(even, odd) / (UINT16_MAX - ATTN_MAX_HEAD_DIM), largest / INT16_MAX));
        unit += vec_total(even + odd) * 0;
        float *row = (float *)tile->queries + r * padded(tile->head_dim);
        for (ptrdiff_t v = 0; v < vectors; v++)
            store_shorts((half_vec *)row + v, floats[v], 1 / unit);
        row[tile->head_dim - 1] = unit[0];
    }
    memset(tile->output, 0, narrow_output_bytes(tile));
}

/* The scales of a tile's keys or values. They are zero past the step's count. */
struct scales {
    vec largest[KEY_VECTORS]; /* magnitude, of each row; or NaN */
    vec of[MOST_BLOCKS][KEY_VECTORS];
};

/* Without volatile, GCC 12 joins neighbours in registers, which takes twice as long. */
INLINE void copy_scale(volatile uint16_t *to, const char *block)
{
    uint16_t bits;
    memcpy(&bits, block, sizeof bits);
    *to = bits;
}

INLINE void gather_scales(attn_dtype dtype, const struct rows *rows, int count,
                          struct scales *scales, struct prefetcher *shared)
{
    struct prefetcher prefetcher = *shared;
    _Alignas(CACHE_LINE) uint16_t halves[MOST_BLOCKS][KEY_TILE];
    ptrdiff_t blocks = rows->width / BLOCK_CHANNELS, stride = rows->stride;
    if (count < KEY_TILE)
        memset(halves, 0, (size_t)blocks * sizeof *halves);
    for (ptrdiff_t b = 0; b < blocks; b++) {
        const char *from = rows->data + row_bytes(dtype, b * BLOCK_CHANNELS);
        uint16_t *to = halves[b], *end = to + count;
        NO_UNROLL
        for (; end - to >= SCALES_PER_BEAT; to += SCALES_PER_BEAT) {
            beat(&prefetcher);
            UNROLL
            for (int i = 0; i < SCALES_PER_BEAT; i++, from += stride)
                copy_scale(to + i, from);
        }
        for (; to < end; to++, from += stride)
            copy_scale(to, from);
    }
    for (ptrdiff_t v = 0; v < KEY_VECTORS; v++) {
        vec largest = vec_splat(0x1p-24f), spoiled = {0};
        for (ptrdiff_t b = 0; b < blocks; b++) {
            vec scale = scales->of[b][v] = vec_load_f16(&halves[b][v * LANES]);
            largest = vec_max(vec_abs(scale), largest);
            spoiled += scale;
        }
        scales->largest[v] = vec_fma(spoiled, vec_splat(0), largest);
    }
    *shared = prefetcher;
}

/* ---- The first product ---- */

INLINE void score_blocks(attn_dtype dtype, int rows, const struct tile *tile, struct step *step,
                         const struct scales *scales, ptrdiff_t first,
                         struct prefetcher *prefetcher)
{
    const struct rows keys = step->keys;
    int columns = block_columns(rows);
    const float *queries = (const float *)narrow_query(tile, first);
    for (int j = 0, count = step->count; j < count; j += columns) {
        vec sums[BLOCK_ROWS * MOST_COLUMNS] = {0};
        const char *key[MOST_COLUMNS] = {keys.data + j * keys.stride + BLOCK_SCALE_BYTES};
        UNROLL
        for (int i = 1; i < columns; i++)
            key[i] = key[i - 1] + (j + i < count ? keys.stride : 0);
        const float *fraction = (const float *)scales->of + j, *query = queries;
        NO_UNROLL
        for (ptrdiff_t at = 0, end = row_bytes(dtype, keys.width); at < end;
             at += row_bytes(dtype, BLOCK_CHANNELS), fraction += KEY_TILE) {
            beat(prefetcher);
            UNROLL
            for (int part = 0; part < PARTS; part++, query += LANES) {
                shorts numbers[MOST_COLUMNS];
                UNROLL
                for (int i = 0; i < columns; i++)
                    numbers[i] = multiply_fractions(key_codes(dtype, key[i] + at, part),
                                                    (shorts)vec_splat(fraction[i]));
                UNROLL
                for (ptrdiff_t r = 0; r < rows; r++) {
                    shorts factor = (shorts)in_register(*(const vec *)(query + r * keys.width));
                    UNROLL
                    for (int i = 0; i < columns; i++)
                        sums[r * columns + i] =
                            add_products(sums[r * columns + i], numbers[i], factor);
                }
            }
        }
        vec floats[BLOCK_ROWS * MOST_COLUMNS] = {0};
        UNROLL
        for (int i = 0; i < rows * columns; i++)
            floats[i] = to_floats(sums[i]);
        store_scores(rows, floats, step->scores + first * KEY_TILE + j);
    }
}

INLINE void score_keys(attn_dtype dtype, const struct tile *tile, struct step *step,
                       struct prefetcher *prefetcher)
{
    struct scales scales;
    gather_scales(dtype, &step->keys, step->count, &scales, prefetcher);
    for (int v = 0; v < KEY_VECTORS; v++) { /* each becomes a fraction, twice in its word */
        vec factor = INT16_MAX / scales.largest[v];
        for (int b = 0; b < tile->head_dim / BLOCK_CHANNELS; b++) {
            uvec fraction = rounded(scales.of[b][v], factor);
            scales.of[b][v] = (vec)((fraction & 0xffff) | fraction << 16);
        }
    }
#define score(dtype, rows, tile, step, ...)                                                        \
    score_blocks(dtype, rows, tile, step, &scales, __VA_ARGS__)
    BY_ROWS(score, dtype, tile, step, prefetcher);
#undef score
    float code_unit = 0x1p15f / INT16_MAX / (dtype == ATTN_Q8_0 ? 1 << 8 : 1 << 12);
    for (ptrdiff_t r = 0; r < tile->rows; r++) {
        float unit = ((const float *)narrow_query(tile, r))[tile->head_dim - 1];
        UNROLL
        for (int v = 0; v < KEY_VECTORS; v++) {
            vec *scores = (vec *)step->scores + r * KEY_VECTORS + v;
            *scores = *scores * (scales.largest[v] * code_unit) * unit;
        }
    }
}

/* ---- The second product ---- */

/* `weights` is the first row's pair. Each row has KEY_TILE of them. */
INLINE void add_pair(attn_dtype dtype, int rows, vec sums[][2], const char *even, const char *odd,
                     ptrdiff_t part, const int16_t *weights)
{
    shorts codes[2];
    pair_values(dtype, even, odd, part, codes);
    UNROLL
    for (int r = 0; r < rows; r++) {
        float pair;
        memcpy(&pair, weights + r * KEY_TILE, sizeof pair);
        shorts factor = (shorts)vec_splat(pair);
        sums[r][0] = add_products(sums[r][0], codes[0], factor);
        sums[r][1] = add_products(sums[r][1], codes[1], factor);
    }
}

INLINE void accumulate_part(attn_dtype dtype, int rows, struct tile *tile, const struct step *step,
                            ptrdiff_t first, ptrdiff_t d, ptrdiff_t part, const int16_t *weights,
                            const float units[], struct prefetcher *prefetcher)
{
    vec sums[BLOCK_ROWS][2] = {0};
    ptrdiff_t stride = step->values.stride, left = step->count;
    const char *even = step->values.data + row_bytes(dtype, d) + BLOCK_SCALE_BYTES;
    NO_UNROLL
    for (; left >= KEYS_PER_BEAT; left -= KEYS_PER_BEAT) {
        beat(prefetcher);
        UNROLL
        for (int i = 0; i < KEYS_PER_BEAT / 2; i++, weights += 2, even += 2 * stride)
            add_pair(dtype, rows, sums, even, even + stride, part, weights);
    }
    NO_UNROLL
    for (; left > 0;
         left -= 2, weights += 2, even += 2 * stride) /* a missing key's weight is zero */
        add_pair(dtype, rows, sums, even, even + (left > 1 ? stride : 0), part, weights);
    UNROLL
    for (int r = 0; r < rows; r++) {
        vec floats[] = {to_floats(sums[r][0]), to_floats(sums[r][1])};
        ptrdiff_t places[2];
        order_channels(dtype, part, floats, places);
        UNROLL
        for (int i = 0; i < 2; i++) {
            vec *output = (vec *)(tile->output + (first + r) * tile->value_dim + d + places[i]);
            *output = vec_fma(*output, vec_splat(step->decay[first + r]), floats[i] * units[r]);
        }
    }
}

INLINE void accumulate_blocks(attn_dtype dtype, int rows, struct tile *tile, struct step *step,
                              const struct scales *scales, ptrdiff_t first,
                              struct prefetcher *prefetcher)
{
    const vec *floats = (const vec *)step->scores + first * KEY_VECTORS;
    vec factors[BLOCK_ROWS];
    float units[BLOCK_ROWS];
    UNROLL
    for (int r = 0; r < rows; r++) {
        vec peak = vec_splat(1e-33f), spoiled = {0};
        UNROLL
        for (int v = 0; v < KEY_VECTORS; v++) {
            vec weight = floats[r * KEY_VECTORS + v] * scales->largest[v];
            peak = vec_max(weight, peak);
            spoiled += weight;
        }
        peak = vec_largest(peak);
        factors[r] = INT16_MAX / peak;
        units[r] = vec_fma(vec_total(spoiled), vec_splat(0), peak * (1.0f / INT16_MAX))[0];
    }
    for (ptrdiff_t b = 0; b < tile->value_dim / BLOCK_CHANNELS; b++) {
        _Alignas(CACHE_LINE) int16_t weights[BLOCK_ROWS * KEY_TILE];
        UNROLL
        for (ptrdiff_t i = 0; i < rows * KEY_VECTORS; i++)
            store_shorts(weights + i * LANES, floats[i] * scales->of[b][i % KEY_VECTORS],
                         factors[i / KEY_VECTORS]);
        NO_UNROLL
        for (int part = 0; part < PARTS; part++)
            accumulate_part(dtype, rows, tile, step, first, b * BLOCK_CHANNELS, part, weights,
                            units, prefetcher);
    }
}

INLINE void accumulate_values(attn_dtype dtype, struct tile *tile, struct step *step,
                              struct prefetcher *prefetcher)
{
    struct scales scales;
    gather_scales(dtype, &step->values, step->count, &scales, prefetcher);
#define accumulate(dtype, rows, tile, step, ...)                                                   \
    accumulate_blocks(dtype, rows, tile, step, &scales, __VA_ARGS__)
    BY_ROWS(accumulate, dtype, tile, step, prefetcher);
#undef accumulate
}

/* ---- The kernel ---- */

/* The prefetcher takes its pace from the bytes that a pass reads, at one beat for BEAT_BYTES. */
INLINE struct prefetcher blocks_pacer(const struct tile *tile, const struct step *step)
{
    int64_t keys = tile->head_dim / BLOCK_CHANNELS * step->count,
            values = tile->value_dim / BLOCK_CHANNELS * step->count;
    int64_t beats = keys / block_columns((int)min64(tile->rows, BLOCK_ROWS)) +
                    values * (step->values.dtype == ATTN_F16 ? 2 : PARTS) / KEYS_PER_BEAT +
                    (keys + values) / SCALES_PER_BEAT / ceil_div(tile->rows, BLOCK_ROWS);
    return prefetcher_open(tile, step, beats * BEAT_BYTES);
}

static void blocks_step(struct tile *tile, struct step *step)
{
    struct prefetcher prefetcher = blocks_pacer(tile, step);
    if (step->keys.dtype == ATTN_Q8_0)
        score_keys(ATTN_Q8_0, tile, step, &prefetcher);
    else
        score_keys(ATTN_Q4_0, tile, step, &prefetcher);
    narrow_softmax(tile, step, &prefetcher);
    if (step->values.dtype == ATTN_Q8_0)
        accumulate_values(ATTN_Q8_0, tile, step, &prefetcher);
    else if (step->values.dtype == ATTN_Q4_0)
        accumulate_values(ATTN_Q4_0, tile, step, &prefetcher);
    else
        accumulate_as(ATTN_F16, tile, step, &prefetcher);
}

/* Many users quantise only the keys. */
static bool accepts(const struct work *work)
{
    return narrow_accepts(work) && row_format_of(work->keys).block_scales &&
           (row_format_of(work->values).block_scales || work->values == ATTN_F16) &&
           work->value_dim % BLOCK_CHANNELS == 0;
}

static void leave_in_place(struct rows *rows, void *buffer)
{
    (void)rows;
    (void)buffer;
}

#define NARROW_BLOCKS_KERNEL(kernel_name)                                                          \
    {                                                                                              \
        .name = (kernel_name), .precision = ATTN_BF16, .tile_rows = NARROW_ROWS,                   \
        .accepts = accepts, .begin = begin, .pack_keys = leave_in_place,                           \
        .pack_values = leave_in_place, .step = blocks_step, .end = narrow_end                      \
    }

#endif
