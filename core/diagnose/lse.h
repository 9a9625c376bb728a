/* Judges the log-sum-exps that a kernel returned beside its output. */
#ifndef ATTN_LSE_H
#define ATTN_LSE_H

#include "findings.h"
#include "probe.h"

/* Fills the lse members of the analysis, and the finding if the log-sum-exps are wrong. */
void lse_judge(const struct probing *probing, const struct survey *survey, const struct view *given,
               struct analysis *analysis, struct finding *finding);

#endif
