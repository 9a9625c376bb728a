/* Diagnosis: survey every row, probe a few, give the verdict, and rank the faults. */
#ifndef ATTN_DIAGNOSE_H
#define ATTN_DIAGNOSE_H

#include "core/problem/run.h"

/* The problem's output is the candidate. Either of `scores` and `probs` may be absent. */
attn_status diagnose_run(const struct run *run, const struct view *scores, const struct view *probs,
                         const struct options *options, attn_diagnosis *diagnosis);

#endif
