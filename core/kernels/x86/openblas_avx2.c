/* The openblas backend, with its softmax in avx2 vectors. */
#include "simd_avx2.h"

#include "core/kernels/generic/openblas.h"

const struct backend openblas_avx2_backend = OPENBLAS_BACKEND;
