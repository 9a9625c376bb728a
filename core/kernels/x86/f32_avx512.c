/* The f32 kernels for AVX-512: 32 registers of 16 lanes. */
#include "simd_avx512.h"

#include "core/kernels/generic/fused.h"

const struct row_ops row_ops_avx512 = ROW_OPS;
const struct kernel wide_f32_avx512 = WIDE_F32_KERNEL("wide_f32_avx512");
const struct kernel narrow_f32_avx512 = NARROW_F32_KERNEL("narrow_f32_avx512");
