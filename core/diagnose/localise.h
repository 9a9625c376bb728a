/* Where the error lies: along sequences, heads, rows, channels and keys. */
#ifndef ATTN_LOCALISE_H
#define ATTN_LOCALISE_H

#include "findings.h"
#include "probe.h"

/* Counts of the rows that are above the noise floor. */
struct error_pattern {
    int64_t rows, nonfinite, zero;
    bool shuffled; /* together they hold the right numbers */
    int channels;
    char channel_list[64];
};

static inline bool row_is_wrong(const struct row_report *row, double floor)
{
    return row->error > squared(FLOOR_FACTOR * floor) * row->energy;
}

/* Fills `where`, `channel_errors` and `key_gains` of the analysis. */
attn_status localise_error(const struct probing *probing, const struct survey *survey, double floor,
                           struct analysis *analysis, struct error_pattern *pattern);

#endif
