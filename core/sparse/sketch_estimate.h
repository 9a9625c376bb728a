/* Estimates the weights of a key head's tiles from their sketches, for sketch_scan.c. */
#ifndef ATTN_SKETCH_ESTIMATE_H
#define ATTN_SKETCH_ESTIMATE_H

#include "core/kernels/sketch.h"
#include "core/problem/run.h"

enum { LATEST_TILES = 2, TILES_PER_CHECK = 32 };

/* A row's weights in some tiles. */
struct mass {
    float max, sum, squares;
};

/* Whose masses they are. */
enum part { ENDS, SAMPLE, FIRST_CHUNK };

/* One key head of one sequence. Its tiles are numbered from its selection's first. */
struct head {
    int64_t batch, kv_head;
    struct key_selection *selection;
    struct guess_layout guess_layout;
    char *guesses;         /* [tiles] */
    struct mass *masses;   /* [FIRST_CHUNK + chunks][rows] */
    uint64_t *chosen;      /* [tiles]. Until keys are chosen, 0 marks a tile that has a guess. */
    int64_t sample_stride; /* a power of two */
    bool flat;
};

static inline struct mass *masses_of(const struct head *head, int64_t part)
{
    return head->masses + part * head->selection->rows;
}

/* Estimates the ends, which are the first tile and the LATEST_TILES, and then the sample, which is
 * every multiple of the stride between them. True if they can speak for the head: some tile
 * of the sample has a guess, and no padding has moved the sinks out of the first tile. */
bool estimate_probe(const struct run *run, const struct head *head, struct worker *worker);

/* Estimates the tiles of a span that the probe has left. */
void estimate_chunk(const struct run *run, const struct head *head, int64_t chunk,
                    struct span tiles, struct worker *worker);

#endif
