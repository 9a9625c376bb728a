/* The few rows on which a diagnosis replays the pipeline: the worst, and some spread evenly. */
#ifndef ATTN_PROBE_H
#define ATTN_PROBE_H

#include "faults.h"
#include "survey.h"

enum { WORST_PROBES = 24, SPREAD_PROBES = 32, MOST_PROBES = WORST_PROBES + SPREAD_PROBES };

/* Squared norms over a row's output, or sums of them. */
struct energies {
    double signal, error, floor;
    /* For each stage: what its own error does to the output; and the error that is left when the
     * device's input to it is taken as given, which is what its faults can explain. */
    double effect[ATTN_STAGES], open[ATTN_STAGES];
};

struct probe {
    struct row_report row;
    bool spread;
    struct energies energies;
    struct error_stats
        stages[ATTN_STAGES]; /* each stage's result against the exact one for its input */
    double residuals[MOST_VARIANTS];
};

struct probing {
    const struct run *run;
    struct view given[ATTN_STAGE_OUTPUT]; /* the device's scores and probs; either may be absent */
    struct flaws honest;                  /* the rounding that a correct kernel may do */
    double penalty; /* the squared error of a value that is wrongly not finite */
    int count;
    struct probe probes[MOST_PROBES];
};

/* Picks the rows, worst first, and measures their floor and their stages. */
attn_status probing_begin(struct probing *probing, const struct survey *survey);

/* Sets the residuals of these variants. */
attn_status probing_replay(struct probing *probing, struct variant *variants, int count);

/* Over the spread rows, or the worst, or both. */
struct energies probing_total(const struct probing *probing, bool spread, bool worst);

#endif
