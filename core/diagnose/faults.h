/* The faults that a diagnosis knows. Each is a family of variants of the pipeline's flaws. */
#ifndef ATTN_FAULTS_H
#define ATTN_FAULTS_H

#include "replay.h"

#define FOR_HALVES(dtype) for (attn_dtype dtype = ATTN_BF16; (dtype) >= ATTN_F16; (dtype)--)

struct variant {
    const struct fault *fault;
    struct flaws flaws;
    char detail[ATTN_DETAIL_LENGTH]; /* what went wrong, in a sentence */
    double residual,
        spread_residual; /* of its replay: on all probed rows, and on the spread ones */
};

/* What a fault's variants may depend on, and the list that they join. */
struct proposal {
    const struct problem *problem;
    const struct fault *fault;
    double gain;            /* fitted */
    double centre, spacing; /* of the scale errors to try */
    struct variant *variants;
    int count;
};

enum { MOST_VARIANTS = 192 };

struct fault {
    const char *name;
    attn_stage stage;
    void (*propose)(struct proposal *proposal);
    const char *fix;
    bool fitted; /* it is proposed again, ever more finely, around its best variant */
};

/* Ends with an entry whose name is NULL. Of two that explain as much, the earlier is named first.
 */
extern const struct fault faults[];

#endif
