/* Measures the output, as it was written, against the f64 reference. */
#ifndef ATTN_VERIFY_H
#define ATTN_VERIFY_H

#include "loop.h"

/* Checks every row if `full` is set or the problem is small, else a sample. */
attn_status verify_run(const struct run *run, bool full, attn_accuracy *accuracy);

#endif
