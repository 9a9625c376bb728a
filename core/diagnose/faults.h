/* The faults that a diagnosis knows by name. Each has some variants of the pipeline's flaws. */
#ifndef ATTN_FAULTS_H
#define ATTN_FAULTS_H

#include "findings.h"
#include "probe.h"

#define FOR_HALVES(dtype) for (attn_dtype dtype = ATTN_BF16; (dtype) >= ATTN_F16; (dtype)--)

struct variant {
    const struct fault *fault;
    enum family family;
    struct flaws flaws;
    bool proven;                     /* it has cured some rows outright */
    char detail[ATTN_DETAIL_LENGTH]; /* what went wrong, in a sentence */
};

enum { MOST_VARIANTS = 320, MOST_FAULTS = 40 };

/* What a fault's variants may depend on, and the list that they join. */
struct proposal {
    const struct problem *problem;
    const struct fault *fault;
    bool biased;     /* the mask does more than hide keys */
    bool nonfinite;  /* some of the candidate is not finite */
    double roundoff; /* of the working dtype */
    double setting;  /* of the fault's parameter */
    struct variant *variants;
    int count;
};

struct fault {
    const char *name;
    attn_stage stage;
    enum family family;
    /* Adds no variant if the problem gives the fault no chance. */
    void (*propose)(struct proposal *proposal);
    const char *fix;
    /* If it has a range, the fault is proposed with each value that fits a row. */
    struct parameter parameter;
};

/* Ends with an entry whose name is NULL. Of two that explain as much, the earlier is named first.
 */
extern const struct fault faults[];

static inline bool is_fitted(const struct fault *fault)
{
    return fault->parameter.low < fault->parameter.high;
}

#endif
