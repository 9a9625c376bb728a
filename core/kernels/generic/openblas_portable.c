/* The openblas backend, with its softmax in portable vectors. */
#include "simd_portable.h"

#include "openblas.h"

const struct backend openblas_portable_backend = OPENBLAS_BACKEND;
