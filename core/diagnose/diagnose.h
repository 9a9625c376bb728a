/* Diagnosis: survey every row, probe a few, give the verdict, and find the causes. */
#ifndef ATTN_DIAGNOSE_H
#define ATTN_DIAGNOSE_H

#include "core/problem/run.h"
#include "findings.h"
#include "widen.h"

/* What the device gave beside its output. Each view may be absent. */
struct evidence {
    struct view scores, probs, lse;
    const struct widening *widening;
};

/* The problem's output is the candidate. */
attn_status diagnose_run(const struct run *run, const struct evidence *evidence,
                         const struct options *options, attn_diagnosis *diagnosis,
                         struct analysis *analysis);

#endif
