/* Chooses a page's centres and gains as its keys arrive, and applies them.
 *
 * Every choice rests on the present key and on earlier keys as they are stored. A key is thus
 * stored once and for all, and the same however writes are chunked, retried or rolled back. */
#ifndef ATTN_KEY_ENCODER_H
#define ATTN_KEY_ENCODER_H

#include "channel_gains.h"
#include "page_layout.h"

/* Floats here are in the keys' own channels, before any rotation, unless they say otherwise. */
struct key_encoder {
    const struct row_ops *ops;
    struct channels channels;
    double least_saving;
    struct rows page;              /* its `count` is the next slot */
    int centre_count, gains_count; /* in use so far; the latest gains are the present ones */
    bool explained;                /* the page before has shown the next key to be of its kind */
    float centres[MOST_CENTRES][ATTN_MAX_HEAD_DIM], factors[ATTN_MAX_HEAD_DIM];
};

/* A key to be stored. */
struct arriving_key {
    const float *channels;
    const float *rotated;  /* the same, where the layout has no rotation */
    const float *previous; /* the key before it, rotated and as it is stored; or NULL */
};

/* Starts on a page whose first `page.count` keys stay. */
void key_encoder_open(struct key_encoder *encoder, const struct page_layout *layout,
                      const struct row_ops *ops, struct rows page);

/* For a page's first key: takes up what suits the full page before it. */
void key_encoder_follow(struct key_encoder *encoder, const struct rows *before,
                        struct arriving_key key);

/* Takes the next slot. Returns the row to be quantised, which is `key.rotated` or else `room`. */
const float *key_encoder_next(struct key_encoder *encoder, struct arriving_key key, float *room);

/* Leaves only what the first `tokens` keys use, so that no later key shows in a page's transforms,
 * or in a copy of them. They need not be aligned. */
void transforms_truncate(void *transforms, const struct transform_layout *layout, int tokens);

#endif
