/* The narrow kernel for int8 and int4 rows, with vpmaddwd.
 *
 * That multiplies pairs of 16-bit numbers, and adds each pair's products. Sixteen bits of a row
 * hold two or four channels, its parts, and a shift or two bring one part out of every lane. In the
 * first product a pair is two channels. In the second it is two keys, whose values are interleaved
 * in registers. A query, and a step's weights, are whole numbers of up to 15 bits that share a
 * unit.
 *
 * Tiles of floats, such as the bf16 copies of an int4 cache, take the f32 products. So the state is
 * the narrow layout's, and the queries as whole numbers follow those as floats.
 *
 * The last vector of a row may reach into what follows it, which a page always has. Those lanes
 * meet zeros in the query, and are left out of the output. */
#include "quantise_avx2.h"

enum { HALVES = 2 * LANES, BLOCK_KEYS = 2, MOST_PARTS = 4 };

/* A query, with its channels in the order in which the parts of a key come out. */
struct integer_query {
    struct query_scale scale;
    int parts; /* of the rows for which it is ordered; 0 until one is met */
    _Alignas(sizeof(vec)) int16_t numbers[];
};

/* A step's weights, each times its value's scale. */
struct integer_weights {
    _Alignas(sizeof(vec)) int16_t numbers[KEY_TILE];
    float unit, middle;
};

INLINE int parts_of(attn_dtype dtype)
{
    return dtype == ATTN_I4 ? 4 : 2;
}

INLINE float middle_of(attn_dtype dtype)
{
    return dtype == ATTN_I4 ? NIBBLE_MIDDLE : 0;
}

INLINE __m256i part_of(attn_dtype dtype, __m256i lanes, int part)
{
    if (dtype == ATTN_I8)
        return _mm256_srai_epi16(part ? lanes : _mm256_slli_epi16(lanes, 8), 8);
    if (part > 0)
        lanes = _mm256_srli_epi16(lanes, 4 * part);
    if (part < 3)
        lanes = _mm256_and_si256(lanes, _mm256_set1_epi16(15));
    return lanes;
}

INLINE __m256i add_products(__m256i sum, __m256i a, __m256i b)
{
    add_i32(sum, _mm256_madd_epi16(a, b));
    return sum;
}

static void begin(struct tile *tile, const char *const queries[], attn_dtype dtype, float *spare)
{
    narrow_begin(tile, queries, dtype, spare);
    ((struct integer_query *)narrow_integer_query(tile, 0))->parts = 0;
}

INLINE void order_queries(attn_dtype dtype, const struct tile *tile)
{
    int width = tile->head_dim, vectors = (int)ceil_div(width, LANES), parts = parts_of(dtype);
    if (((struct integer_query *)narrow_integer_query(tile, 0))->parts == parts)
        return;
    for (ptrdiff_t r = 0; r < tile->rows; r++) {
        const vec *floats = narrow_query(tile, r);
        struct integer_query *query = narrow_integer_query(tile, r);
        /* A dot product must fit an int32. */
        vec unit = unit_for(floats, vectors, width <= 512 ? 32000 : 16000);
        __m256i total = {0};
        memset(query->numbers, 0, sizeof(int16_t) * (size_t)round_up(width, parts * HALVES));
        for (ptrdiff_t v = 0, run = 2L * parts; v < vectors; v++) {
            ivec numbers = (ivec)_mm256_cvtps_epi32(floats[v] / unit);
            int16_t *first = query->numbers + (v - v % run) * LANES + v % run * LANES / parts;
            UNROLL
            for (int i = 0; i < LANES; i++)
                first[i % parts * HALVES + i / parts] = (int16_t)numbers[i];
            total = _mm256_add_epi32(total, (__m256i)numbers);
        }
        query->scale = (struct query_scale){unit[0], middle_of(dtype) * (float)total_of(total)};
        query->parts = parts;
    }
}

/* The sums of the lanes of eight vectors. */
INLINE __m256i sum_eight(const __m256i x[8])
{
    __m256i halves[2];
    UNROLL
    for (int i = 0; i < 2; i++, x += 4) {
        __m256i even =
            _mm256_add_epi32(_mm256_unpacklo_epi32(x[0], x[2]), _mm256_unpackhi_epi32(x[0], x[2]));
        __m256i odd =
            _mm256_add_epi32(_mm256_unpacklo_epi32(x[1], x[3]), _mm256_unpackhi_epi32(x[1], x[3]));
        halves[i] =
            _mm256_add_epi32(_mm256_unpacklo_epi32(even, odd), _mm256_unpackhi_epi32(even, odd));
    }
    return _mm256_add_epi32(_mm256_blend_epi32(halves[0], halves[1], 0xf0),
                            _mm256_permute2x128_si256(halves[0], halves[1], 0x21));
}

INLINE void multiply_keys(attn_dtype dtype, int rows, const struct integer_query *const query[],
                          const char *const key[], ptrdiff_t bytes, __m256i *sums,
                          struct prefetcher *prefetcher)
{
    __m256i own[BLOCK_ROWS][BLOCK_KEYS] = {0};
    NO_UNROLL
    for (ptrdiff_t at = 0; at < bytes; at += sizeof(vec)) {
        __m256i lanes[BLOCK_KEYS];
        if (at % (BEAT_BYTES / BLOCK_KEYS) == 0)
            beat(prefetcher);
        UNROLL
        for (int i = 0; i < BLOCK_KEYS; i++)
            lanes[i] = _mm256_loadu_si256((const void *)(key[i] + at));
        UNROLL
        for (int part = 0; part < parts_of(dtype); part++) {
            __m256i codes[] = {part_of(dtype, lanes[0], part), part_of(dtype, lanes[1], part)};
            UNROLL
            for (int r = 0; r < rows; r++) {
                const char *numbers = (const char *)query[r]->numbers + at * parts_of(dtype);
                __m256i factor = ((const __m256i *)numbers)[part];
                own[r][0] = add_products(own[r][0], codes[0], factor);
                own[r][1] = add_products(own[r][1], codes[1], factor);
            }
        }
    }
    UNROLL
    for (int i = 0; i < rows * BLOCK_KEYS; i++)
        sums[i / BLOCK_KEYS * LANES + i % BLOCK_KEYS] = own[i / BLOCK_KEYS][i % BLOCK_KEYS];
}

INLINE void score_whole_rows(attn_dtype dtype, int rows, const struct tile *tile, struct step *step,
                             ptrdiff_t first, struct prefetcher *prefetcher)
{
    const struct rows keys = step->keys;
    const struct integer_query *query[BLOCK_ROWS];
    UNROLL
    for (int r = 0; r < rows; r++)
        query[r] = narrow_integer_query(tile, first + r);
    for (int j = 0, count = step->count; j < count; j += LANES) {
        __m256i sums[BLOCK_ROWS * LANES];
        NO_UNROLL
        for (int i = 0; i < LANES; i += BLOCK_KEYS) {
            const char *key[] = {keys.data + min64(j + i, count - 1) * keys.stride,
                                 keys.data + min64(j + i + 1, count - 1) * keys.stride};
            multiply_keys(dtype, rows, query, key, row_bytes(dtype, keys.width), sums + i,
                          prefetcher);
        }
        UNROLL
        for (ptrdiff_t r = 0; r < rows; r++)
            *(vec *)(step->scores + (first + r) * KEY_TILE + j) =
                scores_of(sum_eight(sums + r * LANES), query[r]->scale, &keys, j);
    }
}

/* Sums two parts of the low or the high lanes in each half of a vector of the values. */
INLINE void multiply_values(attn_dtype dtype, int rows, const struct step *step, ptrdiff_t at,
                            bool high, int part, const struct integer_weights weights[],
                            __m256i sums[][MOST_PARTS], struct prefetcher *prefetcher)
{
    __m256i own[BLOCK_ROWS][2] = {0};
    ptrdiff_t stride = step->values.stride;
    const char *even = step->values.data + at;
    int run = BEAT_BYTES / (int)sizeof(vec) * parts_of(dtype); /* keys past `count` weigh nothing */
    NO_UNROLL
    for (int first = 0, count = step->count; first < count; first += run) {
        beat(prefetcher);
        UNROLL
        for (int i = 0; i < run; i += 2, even += 2 * stride) {
            __m256i a = _mm256_loadu_si256((const void *)even),
                    b = _mm256_loadu_si256((const void *)(even + stride));
            __m256i lanes = high ? _mm256_unpackhi_epi16(a, b) : _mm256_unpacklo_epi16(a, b);
            __m256i codes[] = {part_of(dtype, lanes, part), part_of(dtype, lanes, part + 1)};
            UNROLL
            for (int r = 0; r < rows; r++) {
                __m256i pair =
                    _mm256_broadcastd_epi32(_mm_loadu_si32(weights[r].numbers + first + i));
                own[r][0] = add_products(own[r][0], codes[0], pair);
                own[r][1] = add_products(own[r][1], codes[1], pair);
            }
        }
    }
    UNROLL
    for (int i = 0; i < 2 * rows; i++)
        sums[i / 2][part + i % 2] = own[i / 2][i % 2];
}

/* Adds one row's sums to its output, of which `room` channels are left from the vector's first. */
INLINE void add_to_output(attn_dtype dtype, const __m256i sums[], bool high,
                          const struct integer_weights *weights, float decay, float *output,
                          ptrdiff_t room)
{
    ptrdiff_t parts = parts_of(dtype);
    __m256i ordered[MOST_PARTS] = {_mm256_unpacklo_epi32(sums[0], sums[1]),
                                   _mm256_unpackhi_epi32(sums[0], sums[1])};
    if (dtype == ATTN_I4) {
        __m256i first = _mm256_unpacklo_epi32(sums[2], sums[3]),
                second = _mm256_unpackhi_epi32(sums[2], sums[3]);
        ordered[3] = _mm256_unpackhi_epi64(ordered[1], second);
        ordered[2] = _mm256_unpacklo_epi64(ordered[1], second);
        ordered[1] = _mm256_unpackhi_epi64(ordered[0], first);
        ordered[0] = _mm256_unpacklo_epi64(ordered[0], first);
    }
    UNROLL
    for (ptrdiff_t i = 0; i < parts; i++) {
        const __m256i *pair = ordered + i / 2 * 2;
        __m256i whole = i % 2 ? _mm256_permute2x128_si256(pair[0], pair[1], 0x31)
                              : _mm256_permute2x128_si256(pair[0], pair[1], 0x20);
        ptrdiff_t d = (i % 2 * 2 + high) * 4 * parts + i / 2 * LANES;
        if (d < room)
            *(vec *)(output + d) =
                vec_fma(*(vec *)(output + d), vec_splat(decay),
                        (_mm256_cvtepi32_ps(whole) - weights->middle) * weights->unit);
    }
}

INLINE void accumulate_whole_rows(attn_dtype dtype, int rows, struct tile *tile, struct step *step,
                                  ptrdiff_t first, struct prefetcher *prefetcher)
{
    struct integer_weights weights[BLOCK_ROWS];
    NO_UNROLL
    for (int r = 0; r < rows; r++)
        weights[r].unit = unit_for(scale_weights(step, first + r), KEY_VECTORS, 32000)[0];
    NO_UNROLL
    for (int r = 0; r < rows; r++)
        weights[r].middle =
            middle_of(dtype) *
            (float)round_weights(step, first + r, weights[r].unit, (__m256i *)weights[r].numbers);
    for (ptrdiff_t d = 0; d < tile->value_dim; d += (ptrdiff_t)parts_of(dtype) * HALVES) {
        UNROLL
        for (int high = 0; high < 2; high++) {
            __m256i sums[BLOCK_ROWS][MOST_PARTS];
            UNROLL
            for (int part = 0; part < parts_of(dtype); part += 2)
                multiply_values(dtype, rows, step, row_bytes(dtype, d), high, part, weights, sums,
                                prefetcher);
            for (int r = 0; r < rows; r++)
                add_to_output(dtype, sums[r], high, &weights[r], step->decay[first + r],
                              tile->output + (first + r) * padded(tile->value_dim) + d,
                              tile->value_dim - d);
        }
    }
}

INLINE void step_as(attn_dtype dtype, struct tile *tile, struct step *step)
{
    struct prefetcher prefetcher = narrow_pacer(tile, step);
    order_queries(dtype, tile);
    BY_ROWS(score_whole_rows, dtype, tile, step, &prefetcher);
    narrow_softmax(tile, step, &prefetcher);
    BY_ROWS(accumulate_whole_rows, dtype, tile, step, &prefetcher);
}

static void step_int16(struct tile *tile, struct step *step)
{
    if (step->keys.dtype == ATTN_I4)
        step_as(ATTN_I4, tile, step);
    else if (step->keys.dtype == ATTN_I8)
        step_as(ATTN_I8, tile, step);
    else
        narrow_f32_avx2.step(tile, step);
}

static bool accepts(const struct work *work)
{
    return narrow_accepts(work) && row_format_of(work->keys).scaled;
}

const struct kernel narrow_int16_avx2 = {
    .name = "narrow_int16_avx2",
    .precision = ATTN_BF16,
    .tile_rows = NARROW_ROWS,
    .accepts = accepts,
    .begin = begin,
    .pack_keys = narrow_pack_floats,
    .pack_values = narrow_pack_floats,
    .step = step_int16,
    .end = narrow_end,
};
