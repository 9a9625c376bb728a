/* The scheduler on more threads than this machine has, by simulation. */
#ifndef BENCH_SCALING_H
#define BENCH_SCALING_H

#include "workload.h"

/* Prints one row for each thread count. */
void scaling_print(const char *name, const struct shape *shape);

#endif
