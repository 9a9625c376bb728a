/* Sets the noise floor, and holds the candidate against it. */
#ifndef ATTN_VERDICT_H
#define ATTN_VERDICT_H

#include "probe.h"
#include "widen.h"

/* The rounding that a correct kernel may do. */
struct flaws allowed_flaws(const struct problem *problem, const struct survey *survey,
                           const struct widening *widening);

/* Fills the verdict, the floor, the worst rows and the stages. */
void judge(const struct probing *probing, const struct survey *survey,
           const struct options *options, attn_diagnosis *diagnosis);

#endif
