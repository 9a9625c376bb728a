/* The f32 kernels for AVX2: 16 registers of 8 lanes. */
#include "simd_avx2.h"

#include "core/kernels/generic/fused.h"

const struct row_ops row_ops_avx2 = ROW_OPS;
const struct kernel wide_f32_avx2 = WIDE_F32_KERNEL("wide_f32_avx2");
const struct kernel narrow_f32_avx2 = NARROW_F32_KERNEL("narrow_f32_avx2");
