/* What the masks leave to one query, however they spell it.
 *
 * Softmax ignores a bias that all of a query's keys share, so a float mask counts relative to the
 * query's largest. A key far below that has no weight, and is as good as hidden. That makes -1e4,
 * -1e9 and a dtype's lowest number the same as -inf and false. */
#ifndef ATTN_QUERY_MASK_H
#define ATTN_QUERY_MASK_H

#include "core/problem/run.h"

/* Fills `peaks` with the largest bias in each key tile of each row of a float mask, so that tiles
 * of padding are read once for all heads. The caller frees its data, which is NULL for other masks.
 */
attn_status mask_find_peaks(const struct run *run, struct view *peaks);

struct query_mask {
    struct span span;
    const char *row, *summary, *peaks, *blocks; /* its row of each, or NULL */
    float top;                                  /* its largest bias; -inf if it sees no key */
};

struct query_mask query_mask_of(const struct run *run, const struct view *peaks, int64_t batch,
                                int64_t head, int64_t index);

/* Whether the query is padding: all its keys are hidden, or have a bias that means to hide them. */
bool query_is_padding(const struct query_mask *query);

struct tile_mask {
    uint64_t keys; /* that can have weight */
    bool biased;
    _Alignas(CACHE_LINE) float bias[KEY_TILE]; /* if `biased`: theirs, less the query's largest */
};

/* For the key tile at `first`. */
void query_mask_read(const struct run *run, const struct query_mask *query, int64_t first,
                     struct tile_mask *tile);

static inline uint64_t span_bits(struct span span, int64_t first)
{
    return low_bits(span.end - first) & ~low_bits(span.first - first);
}

#endif
