/* The narrow kernel for int4 rows at `precision=int8`, with vpmaddubsw.
 *
 * That multiplies pairs of bytes, and adds each pair's products in 16 bits. The codes are so small
 * that many such sums fit there too. In the first product, eight keys are transposed in registers,
 * so that a lane holds eight channels of one key and no sum crosses lanes. In the second a pair is
 * two keys, and a whole tile adds up in 16 bits.
 *
 * The state is that of narrow_int16_avx2.c, and so is the reach past a row's end. */
#include "quantise_avx2.h"

enum {
    RUN_BYTES = 16, /* of a row, which the products take at a time */
    RUN = 2 * RUN_BYTES,
    WORDS = RUN / 4,
    /* The weights' magnitudes add up to no more than this. With the codes less SHIFT, whose own are
     * at most 8, any sum then fits 16 bits. Rounding adds half a unit for each key. */
    SHIFT = 8,
    MOST_WEIGHT = INT16_MAX / SHIFT - KEY_TILE / 2 - 1,
};

struct integer_query {
    struct query_scale scale;
    int32_t words[]; /* of each eight channels, the even ones' numbers and then the odd ones' */
};

/* A step's weights, each times its value's scale. */
struct integer_weights {
    ivec pairs[KEY_VECTORS / 2]; /* a lane has the numbers of two keys, twice */
    float unit;
    int total;
};

static void begin(struct tile *tile, const char *const queries[], attn_dtype dtype, float *spare)
{
    int vectors = (int)ceil_div(tile->head_dim, LANES);
    narrow_begin(tile, queries, dtype, spare);
    for (ptrdiff_t r = 0; r < tile->rows; r++) {
        const vec *floats = narrow_query(tile, r);
        struct integer_query *query = narrow_integer_query(tile, r);
        vec unit = unit_for(floats, vectors, INT8_MAX), factor = 1 / unit;
        __m256i total = {0};
        memset(query->words, 0, (size_t)padded(tile->head_dim));
        for (ptrdiff_t v = 0; v < vectors; v++) {
            ivec numbers = (ivec)_mm256_cvtps_epi32(floats[v] * factor);
            UNROLL
            for (int i = 0; i < LANES; i++)
                ((int8_t *)query->words)[v * LANES + i % 2 * 4 + i / 2] = (int8_t)numbers[i];
            total = _mm256_add_epi32(total, (__m256i)numbers);
        }
        query->scale = (struct query_scale){unit[0], NIBBLE_MIDDLE * (float)total_of(total)};
    }
}

INLINE void split_nibbles(__m256i bytes, __m256i codes[2])
{
    codes[0] = _mm256_and_si256(bytes, _mm256_set1_epi8(15));
    codes[1] = _mm256_and_si256(_mm256_srli_epi16(bytes, 4), _mm256_set1_epi8(15));
}

INLINE __m256i add_products(__m256i sum, __m256i codes, __m256i numbers)
{
    add_i16(sum, _mm256_maddubs_epi16(codes, numbers));
    return sum;
}

/* Lane i of vector w gets bytes 4 w to 4 w + 3 of key i's run. */
INLINE void transpose_run(const char *key, ptrdiff_t stride, __m256i bytes[4])
{
    __m256i x[4];
    UNROLL
    for (int i = 0; i < 4; i++)
        x[i] = _mm256_loadu2_m128i((const void *)(key + (i + 4) * stride),
                                   (const void *)(key + i * stride));
    __m256i low[] = {_mm256_unpacklo_epi32(x[0], x[1]), _mm256_unpacklo_epi32(x[2], x[3])},
            high[] = {_mm256_unpackhi_epi32(x[0], x[1]), _mm256_unpackhi_epi32(x[2], x[3])};
    bytes[0] = _mm256_unpacklo_epi64(low[0], low[1]);
    bytes[1] = _mm256_unpackhi_epi64(low[0], low[1]);
    bytes[2] = _mm256_unpacklo_epi64(high[0], high[1]);
    bytes[3] = _mm256_unpackhi_epi64(high[0], high[1]);
}

/* Adds the products of a run of eight keys with the queries' words from `first` on. */
INLINE void multiply_run(int rows, const struct integer_query *const query[], ptrdiff_t first,
                         const __m256i bytes[4], __m256i sums[])
{
    __m256i own[BLOCK_ROWS], codes[2];
    UNROLL
    for (int w = 0; w < WORDS; w++) {
        if (w % 2 == 0)
            split_nibbles(bytes[w / 2], codes);
        UNROLL
        for (int r = 0; r < rows; r++) {
            __m256i numbers = _mm256_set1_epi32(query[r]->words[first + w]);
            own[r] = w ? add_products(own[r], codes[w % 2], numbers)
                       : _mm256_maddubs_epi16(codes[0], numbers);
        }
    }
    UNROLL
    for (int r = 0; r < rows; r++)
        add_i32(sums[r], _mm256_madd_epi16(own[r], _mm256_set1_epi16(1)));
}

INLINE void score_codes(attn_dtype dtype, int rows, const struct tile *tile, struct step *step,
                        ptrdiff_t first, struct prefetcher *prefetcher)
{
    const struct rows keys = step->keys;
    const struct integer_query *query[BLOCK_ROWS];
    UNROLL
    for (int r = 0; r < rows; r++)
        query[r] = narrow_integer_query(tile, first + r);
    for (int j = 0, count = step->count; j < count; j += LANES) { /* a page has all its rows */
        __m256i sums[BLOCK_ROWS];
        UNROLL
        for (int r = 0; r < rows; r++)
            sums[r] = _mm256_setzero_si256();
        NO_UNROLL
        for (ptrdiff_t at = 0; at < row_bytes(dtype, keys.width); at += RUN_BYTES) {
            __m256i bytes[4];
            beat(prefetcher);
            transpose_run(keys.data + j * keys.stride + at, keys.stride, bytes);
            multiply_run(rows, query, (ptrdiff_t)((size_t)at / RUN_BYTES * WORDS), bytes, sums);
        }
        UNROLL
        for (ptrdiff_t r = 0; r < rows; r++)
            *(vec *)(step->scores + (first + r) * KEY_TILE + j) =
                scores_of(sums[r], query[r]->scale, &keys, j);
    }
}

INLINE float unit_of_weights(const vec weights[KEY_VECTORS])
{
    vec mass[2] = {0};
    UNROLL
    for (int v = 0; v < KEY_VECTORS; v++)
        mass[v % 2] += vec_abs(weights[v]);
    return vec_max(vec_total(mass[0] + mass[1]) * (1.0f / MOST_WEIGHT),
                   unit_for(weights, KEY_VECTORS, INT8_MAX))[0];
}

INLINE void quantise_lanes(const struct step *step, ptrdiff_t r, struct integer_weights *to)
{
    const uvec twice = {0x02000200, 0x06040604, 0x0a080a08, 0x0e0c0e0c,
                        0x02000200, 0x06040604, 0x0a080a08, 0x0e0c0e0c};
    __m256i numbers[KEY_VECTORS / 2];
    to->total = round_weights(step, r, to->unit, numbers);
    UNROLL
    for (int v = 0; v < KEY_VECTORS / 2; v++)
        to->pairs[v] = (ivec)_mm256_shuffle_epi8(numbers[v], (__m256i)twice);
}

/* Adds one row's sums, of the even and of the odd channels, to its output. The halves of a vector
 * lie RUN channels apart. */
INLINE void add_to_output(const __m256i sums[2], const struct integer_weights *weights, float decay,
                          float *output, ptrdiff_t room)
{
    __m256i shift = _mm256_set1_epi16((int16_t)(SHIFT * (unsigned)weights->total));
    __m256i ordered[] = {_mm256_sub_epi16(_mm256_unpacklo_epi16(sums[0], sums[1]), shift),
                         _mm256_sub_epi16(_mm256_unpackhi_epi16(sums[0], sums[1]), shift)};
    vec unit = vec_splat(weights->unit),
        rest = unit * ((SHIFT - NIBBLE_MIDDLE) * (float)weights->total);
    UNROLL
    for (ptrdiff_t i = 0; i < 4; i++) {
        __m128i half = i / 2 ? _mm256_extracti128_si256(ordered[i % 2], 1)
                             : _mm256_castsi256_si128(ordered[i % 2]);
        vec *place = (vec *)(output + i / 2 * RUN + i % 2 * LANES);
        if (i / 2 * RUN < room)
            *place = vec_fma(*place, vec_splat(decay),
                             vec_fma(_mm256_cvtepi32_ps(_mm256_cvtepi16_epi32(half)), unit, rest));
    }
}

/* Takes the low or the high eight bytes of the two runs from channel `d` on. */
INLINE void accumulate_channels(int rows, bool high, struct tile *tile, struct step *step,
                                ptrdiff_t first, ptrdiff_t d,
                                const struct integer_weights weights[],
                                struct prefetcher *prefetcher)
{
    enum { PAIRS_PER_BEAT = BEAT_BYTES / sizeof(vec) };
    __m256i sums[BLOCK_ROWS][2] = {0};
    ptrdiff_t stride = step->values.stride;
    const char *even = step->values.data + d / 2;
    NO_UNROLL
    for (ptrdiff_t pair = 0, count = step->count; 2 * pair < count; pair += PAIRS_PER_BEAT) {
        beat(prefetcher);
        UNROLL
        for (int i = 0; i < PAIRS_PER_BEAT; i++, even += 2 * stride) {
            __m256i a = _mm256_loadu_si256((const void *)even),
                    b = _mm256_loadu_si256((const void *)(even + stride)), codes[2];
            split_nibbles(high ? _mm256_unpackhi_epi8(a, b) : _mm256_unpacklo_epi8(a, b), codes);
            UNROLL
            for (int r = 0; r < rows; r++) {
                __m256i numbers = _mm256_set1_epi32(((const int32_t *)weights[r].pairs)[pair + i]);
                sums[r][0] = add_products(sums[r][0], codes[0], numbers);
                sums[r][1] = add_products(sums[r][1], codes[1], numbers);
            }
        }
    }
    UNROLL
    for (int r = 0; r < rows; r++)
        add_to_output(sums[r], &weights[r], step->decay[first + r],
                      tile->output + (first + r) * padded(tile->value_dim) + d + high * RUN / 2,
                      tile->value_dim - d);
}

INLINE void accumulate_codes(attn_dtype dtype, int rows, struct tile *tile, struct step *step,
                             ptrdiff_t first, struct prefetcher *prefetcher)
{
    (void)dtype;
    struct integer_weights weights[BLOCK_ROWS];
    NO_UNROLL
    for (int r = 0; r < rows; r++)
        weights[r].unit = unit_of_weights(scale_weights(step, first + r));
    NO_UNROLL
    for (int r = 0; r < rows; r++)
        quantise_lanes(step, first + r, &weights[r]);
    for (ptrdiff_t d = 0; d < tile->value_dim; d += 2L * RUN) {
        accumulate_channels(rows, false, tile, step, first, d, weights, prefetcher);
        accumulate_channels(rows, true, tile, step, first, d, weights, prefetcher);
    }
}

static void step_int8(struct tile *tile, struct step *step)
{
    if (!step->keys.scales) {
        narrow_f32_avx2.step(tile, step);
        return;
    }
    struct prefetcher prefetcher = narrow_pacer(tile, step);
    BY_ROWS(score_codes, ATTN_I4, tile, step, &prefetcher);
    narrow_softmax(tile, step, &prefetcher);
    BY_ROWS(accumulate_codes, ATTN_I4, tile, step, &prefetcher);
}

static bool accepts(const struct work *work)
{
    return narrow_accepts(work) && work->keys == ATTN_I4 &&
           min64(work->head_dim, work->value_dim) >= 16;
}

const struct kernel narrow_int8_avx2 = {
    .name = "narrow_int8_avx2",
    .precision = ATTN_I8,
    .tile_rows = NARROW_ROWS,
    .accepts = accepts,
    .begin = begin,
    .pack_keys = narrow_pack_floats,
    .pack_values = narrow_pack_floats,
    .step = step_int8,
    .end = narrow_end,
};
