/* The avx512 backend: 32 registers of 16 lanes. */
#include "simd_avx512.h"

#define TILE_VECTORS 4
#define BLOCK_ROWS   4

#include "core/kernels/generic/fused.h"

extern const struct kernel avx512_wide_bf16, avx512_narrow_bf16, avx512_narrow_i8;

const struct backend avx512_backend = {
    .name = "avx512", .simd = SIMD_NAME, .ops = &ops, .wide = &wide, .narrow = &narrow};

const struct backend avx512_bf16_backend = {
    .name = "avx512",
    .simd = "avx512_bf16",
    .ops = &ops,
    .wide = &wide,
    .wide_bf16 = &avx512_wide_bf16,
    .narrow = &narrow,
    .narrow_bf16 = &avx512_narrow_bf16,
    .narrow_i8 = &avx512_narrow_i8,
};
