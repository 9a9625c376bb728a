/* The openblas backend, with its softmax in avx512 vectors. */
#include "simd_avx512.h"

#include "core/kernels/generic/openblas.h"

const struct kernel wide_sgemm_avx512 = WIDE_SGEMM_KERNEL("wide_sgemm_avx512");
const struct kernel narrow_sgemm_avx512 = NARROW_SGEMM_KERNEL("narrow_sgemm_avx512");
