/* The narrow kernel for int4 rows, with vpdpwssd.
 *
 * For the first product, sixteen bytes of a row are loaded into each quarter of a vector. A shift
 * and a mask then leave channel 4 i + n in 16-bit lane i of quarter n. A pair is two such lanes,
 * and the query is put in that order. In the second product a pair is two keys, and the sums are
 * put back in order.
 *
 * The state is that of narrow_int16_avx2.c, and so is the reach past a row's end. */
#include "quantise_avx512.h"
#include "sums_avx512.h"

#include "core/kernels/generic/narrow_products.h"

enum { HALVES = 2 * LANES, BLOCK_KEYS = 4 };

/* A query or a step's weights. A product with it is 2^power * (numbers . codes - middle). */
struct whole {
    float power, middle;
    _Alignas(sizeof(vec)) int16_t numbers[];
};

/* By value, since an array that assembly names is kept in memory. */
INLINE vec multiply_add(__m512i a, __m512i b, vec sum)
{
    add_dots_i16(sum, a, b);
    return sum;
}

/* Overwrites `floats`. */
INLINE void quantise_lanes(vec floats[], int vectors, struct whole *whole)
{
    const __m512i ones = _mm512_set1_epi16(1);
    vec total = {0};
    whole->power = to_integers(floats, vectors, 14);
    for (int v = 0; v < vectors / 2; v++) {
        __m512i numbers = ((__m512i *)whole->numbers)[v] = (__m512i)floats[v];
        total = multiply_add(numbers, ones, total);
    }
    whole->middle = NIBBLE_MIDDLE * vec_total(_mm512_cvtepi32_ps((__m512i)total))[0];
}

INLINE vec to_floats(vec sums, const struct whole *whole)
{
    return _mm512_scalef_ps(_mm512_cvtepi32_ps((__m512i)sums) - whole->middle,
                            vec_splat(whole->power));
}

static void begin(struct tile *tile, const char *const queries[], attn_dtype dtype, float *spare)
{
    int width = padded(tile->head_dim);
    narrow_begin(tile, queries, dtype, spare);
    for (ptrdiff_t r = 0; r < tile->rows; r++) {
        const float *query = (const float *)narrow_query(tile, r);
        for (int d = 0; d < width; d++)
            spare[d - d % HALVES + d % 4 * 8 + d % HALVES / 4] = d < tile->head_dim ? query[d] : 0;
        quantise_lanes((vec *)spare, width / LANES, narrow_integer_query(tile, r));
    }
}

INLINE __m512i load_codes(const char *from)
{
    uvec bytes = (uvec)_mm512_broadcast_i32x4(_mm_loadu_si128((const void *)from));
    return (__m512i)(bytes >> (lane_numbers() & 12) & 0x000f000f);
}

/* The next tile is a page's, and so one run of memory. This takes no registers from the products,
 * as a prefetcher would. */
INLINE void prefetch_part(const struct prefetch *next, int part, int parts, enum reach reach)
{
    int each = (next->lines + parts - 1) / parts;
    for (int line = part * each; line < (part + 1) * each && line < next->lines; line++)
        prefetch_line(next->at + (uintptr_t)line * CACHE_LINE, reach);
}

INLINE void score_codes(attn_dtype dtype, int rows, const struct tile *tile, struct step *step,
                        ptrdiff_t first, struct prefetcher *prefetcher)
{
    (void)dtype;
    (void)prefetcher;
    const struct rows keys = step->keys;
    const struct whole *query[BLOCK_ROWS];
    UNROLL
    for (int r = 0; r < rows; r++)
        query[r] = narrow_integer_query(tile, first + r);
    int count = step->count, vectors = (int)ceil_div(count, LANES);
    vec quarters[BLOCK_ROWS][KEY_TILE / BLOCK_KEYS];
    for (int j = 0; j < vectors * LANES; j += BLOCK_KEYS) { /* a page has all its rows */
        vec sums[BLOCK_ROWS][BLOCK_KEYS] = {0};
        const char *key = keys.data + j * keys.stride;
        if (first == 0)
            prefetch_part(&step->next_keys, j / BLOCK_KEYS, KEY_TILE / BLOCK_KEYS, step->reach);
        NO_UNROLL
        for (ptrdiff_t d = 0; d < keys.width; d += HALVES, key += LANES) {
            UNROLL
            for (int i = 0; i < BLOCK_KEYS; i++) {
                __m512i codes = load_codes(key + i * keys.stride);
                UNROLL
                for (int r = 0; r < rows; r++)
                    sums[r][i] =
                        multiply_add(codes, *(const __m512i *)(query[r]->numbers + d), sums[r][i]);
            }
        }
        UNROLL
        for (int r = 0; r < rows; r++)
            quarters[r][j / BLOCK_KEYS] = sum_in_quarters(ATTN_I8, sums[r]);
    }
    for (ptrdiff_t v = 0; v < vectors; v++) {
        UNROLL
        for (int r = 0; r < rows; r++)
            ((vec *)step->scores)[(first + r) * KEY_VECTORS + v] =
                to_floats(sum_of_quarters(ATTN_I8, &quarters[r][4 * v]), query[r]) *
                vec_load_bf16(keys.scales + v * LANES);
    }
}

/* A row's weights, each times its value's scale, take the place of its scores. */
INLINE struct whole *integer_weights(struct step *step, ptrdiff_t r)
{
    return (struct whole *)(step->scores + r * KEY_TILE);
}

static void narrow_weights(const struct tile *tile, struct step *step)
{
    for (ptrdiff_t r = 0; r < tile->rows; r++) {
        vec weights[KEY_VECTORS];
        uint64_t taken = low_bits(step->count);
        UNROLL
        for (ptrdiff_t v = 0; v < KEY_VECTORS; v++, taken >>= LANES)
            weights[v] =
                _mm512_maskz_mul_ps((__mmask16)taken, ((vec *)step->scores)[r * KEY_VECTORS + v],
                                    vec_load_bf16(step->values.scales + v * LANES));
        quantise_lanes(weights, KEY_VECTORS, integer_weights(step, r));
    }
}

/* Gives each lane one channel of two keys. Of 2 HALVES channels, lane i of vector n has channel
 * 4 i + n. Of HALVES, the order is load_codes'. */
INLINE void pair_codes(int vectors, const char *even, const char *odd, __m512i pairs[4])
{
    if (vectors == 1) {
        __m512i a = load_codes(even), b = load_codes(odd);
        pairs[0] = _mm512_unpacklo_epi16(a, b);
        pairs[1] = _mm512_unpackhi_epi16(a, b);
        return;
    }
    uvec words = (uvec)_mm512_permutex2var_epi16(
        _mm512_castsi256_si512(_mm256_loadu_si256((const void *)even)),
        (__m512i)(lane_numbers() * 0x10001 + (HALVES << 16)),
        _mm512_castsi256_si512(_mm256_loadu_si256((const void *)odd)));
    UNROLL
    for (int n = 0; n < 4; n++)
        pairs[n] = (__m512i)(words >> 4 * n & 0x000f000f);
}

/* Puts sums of those pairs into the order of their channels. */
INLINE void order_channels(int vectors, vec sums[4])
{
    if (vectors == 1) {
        const __m512i order = (__m512i)(lane_numbers() % 4 * 4 + lane_numbers() / 4);
        sums[0] = _mm512_permutex2var_ps(sums[0], order, sums[0]);
        sums[1] = _mm512_permutex2var_ps(sums[1], order, sums[1]);
        return;
    }
    vec even[] = {vec_zip_low(sums[0], sums[2]), vec_zip_high(sums[0], sums[2])},
        odd[] = {vec_zip_low(sums[1], sums[3]), vec_zip_high(sums[1], sums[3])};
    UNROLL
    for (ptrdiff_t i = 0; i < 2; i++) {
        sums[2 * i] = vec_zip_low(even[i], odd[i]);
        sums[2 * i + 1] = vec_zip_high(even[i], odd[i]);
    }
}

/* Adds `vectors` of HALVES channels, from `d` on. */
INLINE void accumulate_channels(int rows, int vectors, struct tile *tile, struct step *step,
                                ptrdiff_t first, ptrdiff_t d)
{
    vec sums[BLOCK_ROWS][4] = {0};
    ptrdiff_t stride = step->values.stride;
    const char *even = step->values.data + d / 2;
    /* A pass over 2 HALVES channels has as many rounds as those have lines. */
    uintptr_t ahead = step->next_values.lines ? step->next_values.at + (uintptr_t)d * KEY_TILE / 2
                                              : (uintptr_t)even;
    NO_UNROLL
    for (int j = 0, count = step->count; j < count; j += 2, even += 2 * stride) {
        prefetch_line(ahead, step->reach);
        ahead += CACHE_LINE;
        __m512i pairs[4];
        pair_codes(vectors, even, even + stride, pairs);
        UNROLL
        for (int r = 0; r < rows; r++) {
            int32_t two;
            memcpy(&two, integer_weights(step, first + r)->numbers + j, sizeof two);
            __m512i weights = _mm512_set1_epi32(two);
            UNROLL
            for (int v = 0; v < 2 * vectors; v++)
                sums[r][v] = multiply_add(pairs[v], weights, sums[r][v]);
        }
    }
    UNROLL
    for (int r = 0; r < rows; r++) {
        order_channels(vectors, sums[r]);
        vec *output = (vec *)(tile->output + (first + r) * padded(tile->value_dim) + d);
        UNROLL
        for (int v = 0; v < 2 * vectors; v++)
            output[v] = vec_fma(output[v], vec_splat(step->decay[first + r]),
                                to_floats(sums[r][v], integer_weights(step, first + r)));
    }
}

INLINE void accumulate_codes(attn_dtype dtype, int rows, struct tile *tile, struct step *step,
                             ptrdiff_t first, struct prefetcher *prefetcher)
{
    (void)dtype;
    (void)prefetcher;
    int d = 0;
    for (; d + HALVES < tile->value_dim; d += 2 * HALVES)
        accumulate_channels(rows, 2, tile, step, first, d);
    if (d < tile->value_dim)
        accumulate_channels(rows, 1, tile, step, first, d);
}

/* Other tiles are the cache's bf16 copies, or keys that a key selection has gathered as f32. */
static void step_int4(struct tile *tile, struct step *step)
{
    if (step->keys.dtype != ATTN_I4) {
        narrow_f32_avx512.step(tile, step);
        return;
    }
    struct prefetcher idle = {0};
    BY_ROWS(score_codes, ATTN_I4, tile, step, &idle);
    narrow_softmax(tile, step, &idle);
    narrow_weights(tile, step);
    BY_ROWS(accumulate_codes, ATTN_I4, tile, step, &idle);
}

static bool accepts(const struct work *work)
{
    return narrow_accepts(work) && work->keys == ATTN_I4;
}

const struct kernel narrow_int4_avx512 = {
    .name = "narrow_int4_avx512",
    .precision = ATTN_BF16,
    .tile_rows = NARROW_ROWS,
    .accepts = accepts,
    .begin = begin,
    .pack_keys = narrow_pack_floats,
    .pack_values = narrow_pack_floats,
    .step = step_int4,
    .end = narrow_end,
};
