/* A diagnosis as JSON, and as a page. */
#ifndef PROTO_DIAGNOSIS_H
#define PROTO_DIAGNOSIS_H

#include "core/diagnose/findings.h"
#include "reply.h"

extern const char *const stage_names[ATTN_STAGES];

/* NULL if memory ran out. */
json_t *encode_diagnosis(const attn_diagnosis *diagnosis, const struct analysis *analysis,
                         double total_ms, bool with_page);

/* Self-contained HTML, which the caller frees. No data if memory ran out. */
struct bytes encode_diagnosis_page(const attn_diagnosis *diagnosis,
                                   const struct analysis *analysis);

#endif
