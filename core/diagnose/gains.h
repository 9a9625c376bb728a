/* Models a wrong row as the right values with wrong weights: one gain for each run of keys.
 *
 * The output is linear in those gains. Sums over the keys up to each place make any run one
 * subtraction, so the runs' edges can be searched for. */
#ifndef ATTN_GAINS_H
#define ATTN_GAINS_H

#include "probe.h"

enum { MOST_RUNS = 64 };

struct key_sums {
    int64_t keys;
    int width;
    struct span seen; /* by right */
    double idle;      /* the sink's share of the weight */
    /* For each of keys + 1 places, over the keys before it. A key outside `seen` has the weight
     * that it would have if the row saw it. */
    double *outputs, *weights;
    const double *candidate;
    struct basis *basis; /* scratch */
};

struct gains {
    int runs;
    int64_t edges[MOST_RUNS + 1]; /* keys outside them have no weight */
    double of[MOST_RUNS];
    double left; /* the squared error */
};

/* False if memory ran out. Call key_sums_free either way. */
bool key_sums_init(struct key_sums *sums, struct trial *trial, const struct flaws *flaws);
void key_sums_free(struct key_sums *sums);

static inline double run_weight(const struct key_sums *sums, const struct gains *gains, int run)
{
    return sums->weights[gains->edges[run + 1]] - sums->weights[gains->edges[run]];
}

/* The part of an error in every key's weight that gains on these runs would leave. It is small
 * where each run has one heavy key, and then a good fit proves nothing. */
double gains_leave_by_chance(const struct key_sums *sums, const struct gains *gains);

/* Writes what the run adds to the output with a gain of 1, and gives its squared norm. */
double run_output(const struct key_sums *sums, int64_t first, int64_t end, double *output);

/* Each leaves the best gains for its edges. */
void gains_on_grid(const struct key_sums *sums, struct span keys, int64_t tile,
                   struct gains *gains);
void gains_add_edge(const struct key_sums *sums, struct gains *gains);

/* Moves each edge to its best place, but only if that removes more than `slack` of the error. */
void gains_settle(const struct key_sums *sums, double slack, struct gains *gains);

/* Moves each edge to the roundest place nearby that fits as well, within `slack`. */
void gains_snap(const struct key_sums *sums, double slack, struct gains *gains);

#endif
