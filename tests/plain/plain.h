/* The backends whose x86 kernels are compiled over plain C. */
#ifndef TESTS_PLAIN_H
#define TESTS_PLAIN_H

#include "core/kernels/backend.h"

/* Together they hold every kernel that needs more than AVX2. False past the last. */
bool plain_backend(int index, struct backend *backend);

#endif
