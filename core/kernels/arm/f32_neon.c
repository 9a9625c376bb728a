/* The f32 kernels for NEON: 32 registers of 4 lanes. */
#include "simd_neon.h"

#include "core/kernels/generic/fused.h"

const struct row_ops row_ops_neon = ROW_OPS;
const struct kernel wide_f32_neon = WIDE_F32_KERNEL("wide_f32_neon");
const struct kernel narrow_f32_neon = NARROW_F32_KERNEL("narrow_f32_neon");
