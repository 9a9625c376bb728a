/* sparse=sketch: finds the keys that matter to a decode step, from the sketches of a cache. */
#ifndef ATTN_SKETCH_SCAN_H
#define ATTN_SKETCH_SCAN_H

#include "core/problem/run.h"

attn_status sketch_check(const struct problem *problem, attn_error *error);

/* The memory that sketch_select_keys takes. */
double sketch_scan_bytes(const struct problem *problem);

/* Gives a key selection for each sequence, or NULL if none would gain. Call key_selections_free
 * afterwards, whatever it returns. */
attn_status sketch_select_keys(struct run *run, struct key_selection **selections);
void key_selections_free(struct key_selection *selections, int64_t count);

#endif
