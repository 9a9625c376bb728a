/* Dtypes, tensor sizes, and exact conversions of single elements. */
#include "base.h"

#include <math.h>
#include <string.h>

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "tensors are little-endian");

static const struct {
    const char *name;
    size_t size;
} dtypes[] = {
    [ATTN_NO_DTYPE] = {"none", 0},   [ATTN_F64] = {"f64", 8},   [ATTN_F32] = {"f32", 4},
    [ATTN_F16] = {"f16", 2},         [ATTN_BF16] = {"bf16", 2}, [ATTN_BOOL] = {"bool", 1},
    [ATTN_U8] = {"u8", 1},           [ATTN_I32] = {"i32", 4},   [ATTN_I64] = {"i64", 8},
    [ATTN_I8] = {"i8", 1},           [ATTN_I4] = {"int4", 0},   [ATTN_F8_E4M3] = {"f8_e4m3", 1},
    [ATTN_F8_E5M2] = {"f8_e5m2", 1}, [ATTN_I16] = {"int16", 0}, [ATTN_Q8_0] = {"q8_0", 0},
    [ATTN_Q4_0] = {"q4_0", 0},
};

const char *attn_dtype_name(attn_dtype dtype)
{
    return (size_t)dtype < COUNT(dtypes) && dtypes[dtype].name ? dtypes[dtype].name : "unknown";
}

size_t attn_dtype_size(attn_dtype dtype)
{
    return (size_t)dtype < COUNT(dtypes) ? dtypes[dtype].size : 0;
}

bool attn_dtype_is_float(attn_dtype dtype)
{
    return dtype >= ATTN_F64 && dtype <= ATTN_BF16;
}

size_t attn_tensor_bytes(const attn_tensor *tensor)
{
    int64_t bytes = (int64_t)attn_dtype_size(tensor->dtype);
    if (tensor->rank > ATTN_MAX_RANK)
        return SIZE_MAX;
    for (int axis = 0; axis < tensor->rank; axis++)
        if (tensor->shape[axis] < 0 || __builtin_mul_overflow(bytes, tensor->shape[axis], &bytes))
            return SIZE_MAX;
    return (size_t)bytes;
}

/* The two 16-bit formats differ only in how many of their bits are fraction. */
enum { F16_FRACTION = 10, BF16_FRACTION = 7 };

static double widen(uint16_t bits, int fraction_bits)
{
    int bias = (1 << (14 - fraction_bits)) - 1, one = 1 << fraction_bits;
    int exponent = (bits & 0x7fff) >> fraction_bits, fraction = bits & (one - 1);
    double magnitude;
    if (exponent == 2 * bias + 1)
        magnitude = fraction ? NAN : INFINITY;
    else if (exponent == 0)
        magnitude = ldexp(fraction, 1 - bias - fraction_bits);
    else
        magnitude = ldexp(one + fraction, exponent - bias - fraction_bits);
    return bits & 0x8000 ? -magnitude : magnitude;
}

static uint16_t narrow(double value, int fraction_bits)
{
    int bias = (1 << (14 - fraction_bits)) - 1, infinity = (2 * bias + 1) << fraction_bits;
    int sign = signbit(value) ? 0x8000 : 0;
    if (isnan(value))
        return (uint16_t)(infinity | 1 << (fraction_bits - 1));
    int exponent = (int)max64(ilogb(value), 1 - bias);
    if (exponent > bias)
        return (uint16_t)(sign | infinity);
    /* The significand's leading bit, and any carry from rounding, add into the exponent. */
    int significand = (int)rint(ldexp(fabs(value), fraction_bits - exponent));
    return (uint16_t)(sign | (((exponent + bias - 1) << fraction_bits) + significand));
}

/* e4m3 has no infinity: its last code alone is NaN. e5m2 is the high byte of an f16. */
static double widen_e4m3(uint8_t bits)
{
    int exponent = bits >> 3 & 15, fraction = bits & 7;
    double magnitude = (bits & 127) == 127 ? NAN
                       : exponent          ? ldexp(8 + fraction, exponent - 10)
                                           : ldexp(fraction, -9);
    return bits & 128 ? -magnitude : magnitude;
}

static uint8_t narrow_to_byte(double value, int fraction_bits, int too_large)
{
    int bias = (1 << (6 - fraction_bits)) - 1, sign = signbit(value) ? 128 : 0;
    if (!isfinite(value))
        return (uint8_t)(isnan(value) ? 127 : sign | too_large);
    int exponent = (int)max64(ilogb(value), 1 - bias);
    int significand = (int)rint(ldexp(fabs(value), fraction_bits - exponent));
    return (uint8_t)(sign |
                     min64(((exponent + bias - 1) << fraction_bits) + significand, too_large));
}

union element {
    double f64;
    float f32;
    uint16_t half;
    uint8_t u8;
    int8_t i8;
    int32_t i32;
    int64_t i64;
};

double attn_load(const void *data, attn_dtype dtype, size_t index)
{
    size_t size = attn_dtype_size(dtype);
    union element element = {0};
    memcpy(&element, (const char *)data + index * size, size);
    switch (dtype) {
    case ATTN_F64: return element.f64;
    case ATTN_F32: return element.f32;
    case ATTN_F16: return widen(element.half, F16_FRACTION);
    case ATTN_BF16: return widen(element.half, BF16_FRACTION);
    case ATTN_F8_E4M3: return widen_e4m3(element.u8);
    case ATTN_F8_E5M2: return widen((uint16_t)(element.u8 << 8), F16_FRACTION);
    case ATTN_BOOL: return element.u8 != 0;
    case ATTN_U8: return element.u8;
    case ATTN_I8: return element.i8;
    case ATTN_I32: return element.i32;
    case ATTN_I64: return (double)element.i64;
    default: return NAN;
    }
}

void attn_store(void *data, attn_dtype dtype, size_t index, double value)
{
    size_t size = attn_dtype_size(dtype);
    union element element;
    switch (dtype) {
    case ATTN_F64: element.f64 = value; break;
    case ATTN_F32: element.f32 = (float)value; break;
    case ATTN_F16: element.half = narrow(value, F16_FRACTION); break;
    case ATTN_BF16: element.half = narrow(value, BF16_FRACTION); break;
    case ATTN_F8_E4M3: element.u8 = narrow_to_byte(value, 3, 127); break;
    case ATTN_F8_E5M2: element.u8 = narrow_to_byte(value, 2, 124); break;
    case ATTN_BOOL: element.u8 = value != 0; break;
    default: element.i64 = (int64_t)value; break; /* the low bytes serve every integer dtype */
    }
    memcpy((char *)data + index * size, &element, size);
}
