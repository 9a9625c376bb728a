/* Moving rows between dtypes and layouts. Include an instruction set's header first. */
#ifndef ATTN_ROWS_H
#define ATTN_ROWS_H

#include "vector_math.h"

/* Calls an inline function with `dtype` as a constant first argument, so that each dtype gets a
 * loop of its own. */
#define BY_DTYPE(dtype, function, ...)                                                             \
    ((dtype) == ATTN_F32    ? function(ATTN_F32, __VA_ARGS__)                                      \
     : (dtype) == ATTN_BF16 ? function(ATTN_BF16, __VA_ARGS__)                                     \
     : (dtype) == ATTN_F16  ? function(ATTN_F16, __VA_ARGS__)                                      \
                            : function(ATTN_F64, __VA_ARGS__))

/* The same for rows that may also be fp8. */
#define BY_FLOAT_DTYPE(dtype, function, ...)                                                       \
    ((dtype) == ATTN_F8_E4M3   ? function(ATTN_F8_E4M3, __VA_ARGS__)                               \
     : (dtype) == ATTN_F8_E5M2 ? function(ATTN_F8_E5M2, __VA_ARGS__)                               \
                               : BY_DTYPE(dtype, function, __VA_ARGS__))

/* The same for keys and values, which may also be int8 or int4. */
#define BY_STORED_DTYPE(dtype, function, ...)                                                      \
    ((dtype) == ATTN_I8   ? function(ATTN_I8, __VA_ARGS__)                                         \
     : (dtype) == ATTN_I4 ? function(ATTN_I4, __VA_ARGS__)                                         \
                          : BY_FLOAT_DTYPE(dtype, function, __VA_ARGS__))

/* For a dtype whose blocks are single elements. */
INLINE ptrdiff_t size_of(attn_dtype dtype)
{
    return row_format_of(dtype).block_bytes;
}

INLINE vec vec_load_i4(const void *from)
{
    uint32_t words[2] = {0};
    memcpy(words, from, LANES / 2);
    uvec bits = (uvec)vec_select(lane_numbers() < 8, (vec)((uvec){0} + words[0]),
                                 (vec)((uvec){0} + words[1]));
    return __builtin_convertvector((ivec)(bits >> lane_numbers() % 8 * 4 & 15), vec) -
           NIBBLE_MIDDLE;
}

/* e5m2 is the high byte of an f16. One bit lower, e4m3 is an f16 of 1/256 of its value, once the
 * top bit of the exponent is set for NaN alone: only NaN's seven ones carry into that bit. */
INLINE vec vec_load_fp8(attn_dtype dtype, const void *from)
{
    half_vec halves = vec_load_i8_halves(from) << (dtype == ATTN_F8_E5M2 ? 8 : 7);
    if (dtype == ATTN_F8_E5M2)
        return vec_load_f16(&halves);
    halves ^= (halves + 0x80) & 0x4000;
    return vec_load_f16(&halves) * 256;
}

INLINE vec vec_load(attn_dtype dtype, const void *from)
{
    vec floats;
    double_vec doubles;
    switch (dtype) {
    case ATTN_F16: return vec_load_f16(from);
    case ATTN_BF16: return vec_load_bf16(from);
    case ATTN_I8: return vec_load_i8(from);
    case ATTN_I4: return vec_load_i4(from);
    case ATTN_F8_E4M3:
    case ATTN_F8_E5M2: return vec_load_fp8(dtype, from);
    case ATTN_F64:
        memcpy(&doubles, from, sizeof doubles);
        return __builtin_convertvector(doubles, vec);
    default: memcpy(&floats, from, sizeof floats); return floats;
    }
}

/* The first `count` lanes, and zeros; it reads no further. */
INLINE vec vec_load_part(attn_dtype dtype, const void *from, int count)
{
    char bytes[sizeof(double_vec)] = {0};
    memcpy(bytes, from, (size_t)row_bytes(dtype, count));
    vec x = vec_load(dtype, bytes);
    if (dtype == ATTN_I4)
        x = (vec)((ivec)x & ((ivec)lane_numbers() < count));
    return x;
}

/* Rounds to nearest, and saturates: an outlier must not become NaN. */
INLINE void vec_store_fp8(attn_dtype dtype, void *to, vec x)
{
    typedef uint8_t bytes __attribute__((vector_size(LANES)));
    bool e4m3 = dtype == ATTN_F8_E4M3;
    uint32_t fraction = e4m3 ? 3 : 2, bias = e4m3 ? 7 : 15, dropped = 23 - fraction;
    vec least_normal = vec_splat(e4m3 ? 0x1p-6f : 0x1p-14f),
        shifter = least_normal * (float)(1 << dropped), /* its last bit is the least subnormal */
        size = vec_min(vec_abs(x), vec_splat(e4m3 ? 448 : 57344));
    uvec rounded = (uvec)size + ((1u << (dropped - 1)) - 1) + ((uvec)size >> dropped & 1);
    vec code = vec_select(size < least_normal, (vec)((uvec)(size + shifter) - (uvec)shifter),
                          (vec)((rounded >> dropped) - ((127 - bias) << fraction)));
    code = vec_select(vec_abs(x) <= INFINITY, code, (vec)((uvec){0} + 0x7f));
    bytes codes = __builtin_convertvector((uvec)code | ((uvec)x >> 24 & 0x80), bytes);
    memcpy(to, &codes, sizeof codes);
}

INLINE void vec_store(attn_dtype dtype, void *to, vec x)
{
    if (is_fp8(dtype)) {
        vec_store_fp8(dtype, to, x);
    } else if (dtype == ATTN_F16) {
        vec_store_f16(to, x);
    } else if (dtype == ATTN_BF16) {
        uvec rounded = (uvec)x + 0x7fff + ((uvec)x >> 16 & 1);
        rounded = (uvec)vec_select(vec_abs(x) <= INFINITY, (vec)rounded, vec_splat(NAN));
        half_vec halves = __builtin_convertvector(rounded >> 16, half_vec);
        memcpy(to, &halves, sizeof halves);
    } else if (dtype == ATTN_F64) {
        vec_store_f64(to, x);
    } else {
        memcpy(to, &x, sizeof x);
    }
}

INLINE void vec_store_part(attn_dtype dtype, void *to, vec x, int count)
{
    char bytes[sizeof(double_vec)];
    vec_store(dtype, bytes, x);
    memcpy(to, bytes, (size_t)(count * size_of(dtype)));
}

/* What row j's elements are multiplied by. The product with a whole number is exact. */
INLINE float row_scale(attn_dtype dtype, const struct rows *rows, ptrdiff_t j)
{
    union {
        uint32_t bits;
        float value;
    } scale = {row_format_of(dtype).scaled ? (uint32_t)rows->scales[j] << 16 : 0x3f800000};
    return scale.value;
}

/* The elements from `i` on times the scale, of which there are `count`: LANES, or else fewer. */
INLINE vec vec_decode(attn_dtype dtype, const char *row, ptrdiff_t i, int count, float scale)
{
    const char *from = row + row_bytes(dtype, i);
    return (count == LANES ? vec_load(dtype, from) : vec_load_part(dtype, from, count)) * scale;
}

/* Converts a row to f32, and pads it with zeros to a whole vector. */
INLINE void load_row(attn_dtype dtype, float *to, const char *from, int count, float scale)
{
    int i = 0;
    for (; i + LANES <= count; i += LANES)
        vec_store(ATTN_F32, to + i, vec_decode(dtype, from, i, LANES, scale));
    if (i < count)
        vec_store(ATTN_F32, to + i, vec_decode(dtype, from, i, count - i, scale));
}

static inline void to_f32(float *to, const char *from, attn_dtype dtype, int count)
{
    BY_DTYPE(dtype, load_row, to, from, count, 1);
}

/* Row j as it is stored, with its transforms still in it. */
INLINE void dequantise_as(attn_dtype dtype, float *to, const struct rows *rows, ptrdiff_t j)
{
    load_row(dtype, to, rows->data + j * rows->stride, rows->width, row_scale(dtype, rows, j));
}

/* The product of an f16 scale and a code is exact. */
INLINE void dequantise_blocks_as(attn_dtype dtype, float *to, const char *block, int width)
{
    typedef uint8_t bytes __attribute__((vector_size(LANES)));
    for (int d = 0; d < width; d += BLOCK_CHANNELS, block += row_bytes(dtype, BLOCK_CHANNELS)) {
        uint16_t bits;
        memcpy(&bits, block, sizeof bits);
        half_vec halves = (half_vec){0} + bits;
        vec scale = vec_load_f16(&halves);
        UNROLL
        for (int i = 0; i < BLOCK_CHANNELS; i += LANES) {
            enum { HALF = BLOCK_CHANNELS / 2 };
            bytes codes;
            memcpy(&codes, block + BLOCK_SCALE_BYTES + (dtype == ATTN_Q8_0 ? i : i % HALF), LANES);
            if (dtype == ATTN_Q4_0)
                codes = (i < HALF ? codes & 15 : codes >> 4) - Q4_0_ZERO;
            vec_store(ATTN_F32, to + d + i, vec_load_i8(&codes) * scale);
        }
    }
}

static inline void dequantise_blocks(float *to, const struct rows *rows, ptrdiff_t j)
{
    if (rows->dtype == ATTN_Q8_0)
        dequantise_blocks_as(ATTN_Q8_0, to, rows->data + j * rows->stride, rows->width);
    else
        dequantise_blocks_as(ATTN_Q4_0, to, rows->data + j * rows->stride, rows->width);
}

static inline void decode_row(float *to, const struct rows *rows, ptrdiff_t j)
{
    if (row_format_of(rows->dtype).block_scales)
        dequantise_blocks(to, rows, j);
    else
        BY_STORED_DTYPE(rows->dtype, dequantise_as, to, rows, j);
    if (rows->transforms.layout)
        transforms_undo(to, rows->width, rows->transforms, j);
}

/* Magnitudes order as their bits do, with NaN above infinity. So adding what lies between a
 * limit and the sign bit sets that bit in just the lanes at or past the limit. */
INLINE uvec past_limit(attn_dtype dtype, vec x)
{
    uint32_t limit = dtype == ATTN_F16 ? 0x477ff000 : dtype == ATTN_BF16 ? 0x7f7f8000 : 0x7f800000;
    return (uvec)vec_abs(x) + (0x80000000 - limit);
}

INLINE bool any_sign(uvec x)
{
    uint64_t words[LANES / 2], any = 0;
    memcpy(words, &x, sizeof x);
    for (int i = 0; i < LANES / 2; i++)
        any |= words[i];
    return any & UINT64_C(0x8000000080000000);
}

INLINE bool store_row_as(attn_dtype dtype, char *to, const float *from, float divisor, int count)
{
    uvec past = {0};
    int i = 0;
    for (; i + LANES <= count; i += LANES) {
        vec x = vec_load(ATTN_F32, from + i) / divisor;
        vec_store(dtype, to + i * size_of(dtype), x);
        past |= past_limit(dtype, x);
    }
    if (i < count) {
        vec x = vec_load_part(ATTN_F32, from + i, count - i) / divisor;
        vec_store_part(dtype, to + i * size_of(dtype), x, count - i);
        past |= past_limit(dtype, x);
    }
    return !any_sign(past);
}

static inline bool store_row(char *to, attn_dtype dtype, const float *from, float divisor,
                             int count)
{
    return BY_FLOAT_DTYPE(dtype, store_row_as, to, from, divisor, count);
}

INLINE bool rows_finite_as(attn_dtype dtype, const struct rows *rows)
{
    uvec past = {0};
    for (int j = 0; j < rows->count; j++) {
        const char *row = rows->data + j * rows->stride;
        int i = 0;
        for (; i + LANES <= rows->width; i += LANES)
            past |= past_limit(ATTN_F32, vec_load(dtype, row + i * size_of(dtype)));
        if (i < rows->width)
            past |= past_limit(ATTN_F32,
                               vec_load_part(dtype, row + i * size_of(dtype), rows->width - i));
    }
    return !any_sign(past);
}

static inline bool block_scales_finite(const struct rows *rows)
{
    enum { EXPONENT = 0x7c00 };
    ptrdiff_t end = row_bytes(rows->dtype, rows->width),
              step = row_bytes(rows->dtype, BLOCK_CHANNELS);
    bool finite = true;
    for (ptrdiff_t j = 0; j < rows->count; j++)
        for (ptrdiff_t at = 0; at < end; at += step) {
            uint16_t bits;
            memcpy(&bits, rows->data + j * rows->stride + at, sizeof bits);
            finite &= (bits & EXPONENT) != EXPONENT;
        }
    return finite;
}

static inline bool rows_finite(const struct rows *rows)
{
    if (row_format_of(rows->dtype).block_scales)
        return block_scales_finite(rows);
    if (rows->scales)
        return rows_finite_as(
            ATTN_BF16,
            &(struct rows){.data = (const char *)rows->scales, .count = 1, .width = rows->count});
    return BY_FLOAT_DTYPE(rows->dtype, rows_finite_as, rows);
}

INLINE bool widen_rows_as(attn_dtype dtype, double *to, struct rows rows)
{
    enum { ROWS_AHEAD = 16 };
    uvec past = {0};
    for (int j = 0; j < rows.count; j++, rows.data += rows.stride, to += rows.width) {
        int i = 0;
        for (; i + LANES <= rows.width; i += LANES) {
            const char *from = rows.data + row_bytes(dtype, i);
            __builtin_prefetch((const void *)((uintptr_t)from + ROWS_AHEAD * rows.stride));
            vec x = vec_decode(dtype, rows.data, i, LANES, row_scale(dtype, &rows, j));
            vec_store(ATTN_F64, to + i, x);
            past |= past_limit(ATTN_F32, x);
        }
        if (i < rows.width) {
            vec x = vec_decode(dtype, rows.data, i, rows.width - i, row_scale(dtype, &rows, j));
            vec_store_part(ATTN_F64, to + i, x, rows.width - i);
            past |= past_limit(ATTN_F32, x);
        }
        if (dtype == ATTN_F64) /* which went through f32 above */
            memcpy(to, rows.data, (size_t)rows.width * sizeof *to);
    }
    return !any_sign(past);
}

static inline bool to_f64(double *to, const struct rows *rows)
{
    if (!rows->transforms.layout && !row_format_of(rows->dtype).block_scales)
        return BY_STORED_DTYPE(rows->dtype, widen_rows_as, to, *rows);
    _Alignas(CACHE_LINE) float row[ATTN_MAX_HEAD_DIM];
    bool finite = true;
    for (ptrdiff_t j = 0; j < rows->count; j++, to += rows->width) {
        decode_row(row, rows, j);
        finite &= widen_rows_as(ATTN_F32, to, plain_rows(row, 0, ATTN_F32, 1, rows->width));
    }
    return finite;
}

/* Up to four queries share each load of a centre, and the sum of their lanes. */
INLINE quad multiply_centre(attn_dtype dtype, const char *const queries[], int rows, int width,
                            const uint16_t *centre)
{
    vec sums[4] = {0};
    for (int d = 0; d < width; d += LANES) {
        vec channels = vec_load_bf16(centre + d);
        UNROLL
        for (int i = 0; i < 4; i++)
            sums[i] = vec_fma(
                vec_decode(dtype, queries[min64(i, rows - 1)], d, (int)min64(width - d, LANES), 1),
                channels, sums[i]);
    }
    return vec_sum4(sums[0], sums[1], sums[2], sums[3]);
}

static inline void score_centres(float lines[][KEY_TILE], const char *const queries[], int rows,
                                 attn_dtype dtype, int width, const struct key_group *group)
{
    for (int c = 0; c < group->centre_count; c++) {
        const struct centre *centre = &group->centres[c];
        ivec centred[KEY_TILE / LANES];
        UNROLL
        for (int v = 0; v < KEY_TILE / LANES; v++)
            centred[v] =
                (((uvec){0} + (uint32_t)(centre->keys >> v * LANES)) >> lane_numbers() & 1) != 0;
        for (int first = 0; first < rows; first += 4) {
            quad products = BY_DTYPE(dtype, multiply_centre, queries + first, rows - first, width,
                                     centre->elements);
            for (int r = first; r < min64(first + 4, rows); r++) {
                vec *line = (vec *)lines[r];
                UNROLL
                for (int v = 0; v < KEY_TILE / LANES; v++)
                    line[v] = vec_select(centred[v], vec_splat(products[r - first]),
                                         c ? line[v] : (vec){0});
            }
        }
    }
}

#define ROW_OPS                                                                                    \
    {                                                                                              \
        to_f32, decode_row, to_f64, store_row, rows_finite, score_centres                          \
    }

INLINE void pack_rows_as(attn_dtype dtype, struct rows from, char *to)
{
    for (ptrdiff_t j = 0; j < from.count; j++)
        dequantise_as(dtype, (float *)(to + j * PACKED_STRIDE), &from, j);
}

/* Copies rows into `buffer` as f32, each padded with zeros to a whole vector. */
static inline void pack_f32(struct rows *rows, void *buffer)
{
    if (row_format_of(rows->dtype).block_scales)
        for (ptrdiff_t j = 0; j < rows->count; j++)
            dequantise_blocks((float *)((char *)buffer + j * PACKED_STRIDE), rows, j);
    else
        BY_STORED_DTYPE(rows->dtype, pack_rows_as, *rows, buffer);
    *rows = plain_rows(buffer, PACKED_STRIDE, ATTN_F32, rows->count, rows->width);
}

/* to[c][r] = from[r][c] for 32-bit words, in whole blocks of LANES by LANES. Strides count words.
 */
static inline void transpose(float *to, ptrdiff_t to_stride, const float *from,
                             ptrdiff_t from_stride, int rows, int columns)
{
    for (int r = 0; r < rows; r += LANES)
        for (int c = 0; c < columns; c += LANES) {
            vec block[LANES], zipped[LANES];
            UNROLL
            for (int i = 0; i < LANES; i++)
                block[i] = *(const vec *)(from + (r + i) * from_stride + c);
            UNROLL
            for (int round = 0; round < __builtin_ctz(LANES); round++) {
                UNROLL
                for (ptrdiff_t i = 0; i < LANES / 2; i++) {
                    zipped[2 * i] = vec_zip_low(block[i], block[i + LANES / 2]);
                    zipped[2 * i + 1] = vec_zip_high(block[i], block[i + LANES / 2]);
                }
                UNROLL
                for (int i = 0; i < LANES; i++)
                    block[i] = zipped[i];
            }
            UNROLL
            for (int i = 0; i < LANES; i++)
                *(vec *)(to + (c + i) * to_stride + r) = block[i];
        }
}

#endif
