/* Analyses each wrong row by itself, with no fault in mind: whose data it holds, and which keys it
 * weighs wrongly and by how much. What most rows agree on is a cause. */
#ifndef ATTN_ROW_ANALYSIS_H
#define ATTN_ROW_ANALYSIS_H

#include "findings.h"
#include "probe.h"

/* Analyses the error that these flaws leave. The finding has no name if the rows show nothing, and
 * its share is of what the flaws leave. */
attn_status analyse_rows(const struct probing *probing, const struct flaws *flaws,
                         struct finding *finding);

#endif
