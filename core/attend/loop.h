/* The attention loop: tiled online softmax, for every option and every backend. */
#ifndef ATTN_LOOP_H
#define ATTN_LOOP_H

#include "core/problem/run.h"

/* Writes the problem's output and lse. */
attn_status loop_run(struct run *run);

#endif
