/* The openblas backend, with its softmax in avx2 vectors. */
#include "simd_avx2.h"

#include "core/kernels/generic/openblas.h"

const struct kernel wide_sgemm_avx2 = WIDE_SGEMM_KERNEL("wide_sgemm_avx2");
const struct kernel narrow_sgemm_avx2 = NARROW_SGEMM_KERNEL("narrow_sgemm_avx2");
