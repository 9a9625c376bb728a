/* Centres the keys of a stored cache whose pages have room for one centre and no gains. Such a
 * cache must go on storing the same tokens in the same way. */
#ifndef ATTN_SINGLE_CENTRE_H
#define ATTN_SINGLE_CENTRE_H

#include "core/kernels/kernel.h"

/* Takes slot `page->count`, and returns the row to be quantised: `key`, which is rotated, or else
 * `room`. Both are padded with zeros. `before` is the full page before this one, or NULL. */
const float *single_centre_next(const struct row_ops *ops, const struct rows *page,
                                const struct rows *before, const float *key, float *room);

#endif
