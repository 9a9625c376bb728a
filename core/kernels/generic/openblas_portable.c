/* The openblas backend, with its softmax in portable vectors. */
#include "simd_portable.h"

#include "openblas.h"

const struct row_ops row_ops_portable = ROW_OPS;
const struct kernel wide_sgemm_portable = WIDE_SGEMM_KERNEL("wide_sgemm_portable");
const struct kernel narrow_sgemm_portable = NARROW_SGEMM_KERNEL("narrow_sgemm_portable");
