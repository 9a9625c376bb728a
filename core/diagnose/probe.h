/* The few rows on which a diagnosis replays the pipeline: the worst, and some spread evenly. */
#ifndef ATTN_PROBE_H
#define ATTN_PROBE_H

#include "replay.h"
#include "survey.h"

/* Why a row was picked, as bits. */
enum pick {
    WORST = 1, /* by its error */
    WORST_RELATIVE =
        2,       /* by its error against its own size, so that rows with small outputs count too */
    SPREAD = 4,  /* evenly over all rows */
    SUSPECT = 8, /* evenly over the sequence with the largest relative error */
    ANY_PICK = 15,
    SCREEN = 16, /* one of the few on which every idea is tried first */
};

enum { WORST_PROBES = 16, WORST_RELATIVE_PROBES = 8, SPREAD_PROBES = 32, SUSPECT_PROBES = 8 };
enum { MOST_PROBES = WORST_PROBES + WORST_RELATIVE_PROBES + SPREAD_PROBES + SUSPECT_PROBES };

/* An error is of the order of the floor up to this factor. The worst rows were picked for their bad
 * luck, so they get more room. A replay that is to confirm a cause gets less. */
enum { FLOOR_FACTOR = 3, WORST_FACTOR = 8, REPLAY_FACTOR = 2 };

/* Squared norms over a row's output, or sums of them. */
struct energies {
    double signal, error, floor;
    double size;         /* of the candidate */
    double replay_floor; /* which grows with a candidate that is larger than the right output */
    /* For each stage: what its own error does to the output; and the error that is left when the
     * device's input to it is taken as given, which is what its faults can explain. */
    double effect[ATTN_STAGES], open[ATTN_STAGES];
};

struct probe {
    struct row_report row;
    unsigned picks;
    double weight; /* which makes the sequences of a ragged batch count alike */
    struct energies energies;
    struct error_stats stages[ATTN_STAGES]; /* each result against the exact one for its input */
};

struct probing {
    const struct run *run;
    struct view given[ATTN_STAGE_OUTPUT]; /* the device's scores and probs; either may be absent */
    struct flaws allowed;                 /* the rounding that a correct kernel may do */
    double penalty; /* the squared error of a value that is wrongly not finite */
    int count;
    struct probe probes[MOST_PROBES];
};

/* A probed row while it is worked on. */
struct trial {
    const struct probing *probing;
    const struct probe *probe;
    int number; /* of the probe */
    struct row_replay replay;
    double candidate[ATTN_MAX_HEAD_DIM];
    struct worker *worker;
};

/* Picks the rows, worst first, and measures their floor and their stages. */
attn_status probing_begin(struct probing *probing, const struct survey *survey);

/* Calls `visit`, in parallel, for the probes in the set. It returns false if memory ran out.
 * `replays` is about how many it makes. */
typedef bool trial_visitor(void *context, struct trial *trial);
attn_status probing_visit(const struct probing *probing, uint64_t set, int replays,
                          trial_visitor *visit, void *context);

/* The set of the probes that have any of these picks. */
uint64_t probing_set(const struct probing *probing, unsigned picks);
struct energies probing_total(const struct probing *probing, unsigned picks);
struct energies probing_weighed(const struct probing *probing, unsigned picks);

/* Replays the row, from the device's latest result before stage `from`. Gives the squared error
 * that is left. */
double trial_replay(struct trial *trial, attn_stage from, const struct flaws *flaws);

/* Squared, with NaN and infinity alike: all that matters is whether a value is finite. */
double trial_distance(const struct trial *trial, const double *a, const double *b);

/* A real member of struct flaws, and the range in which to look for its value. */
struct parameter {
    size_t offset;
    double low, high;
};

static inline double *parameter_of(struct flaws *flaws, const struct parameter *parameter)
{
    return (double *)((char *)flaws + parameter->offset);
}

/* Finds the value of the parameter at which the replay fits the row best. Gives the squared error
 * that is left.
 */
double trial_fit(struct trial *trial, attn_stage from, struct flaws *flaws,
                 const struct parameter *parameter);

static inline double squared(double x)
{
    return x * x;
}

/* The largest relative error of rounding to the dtype. */
double roundoff(attn_dtype dtype);

#endif
