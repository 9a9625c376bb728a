/* The openblas backend, with its softmax in avx512 vectors. */
#include "simd_avx512.h"

#include "core/kernels/generic/openblas.h"

const struct backend openblas_avx512_backend = OPENBLAS_BACKEND;
