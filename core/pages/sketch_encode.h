/* Makes the sketches of a page. A sketch depends on the page's stored rows alone, so it is the same
 * however they were written, rolled back or imported. It is read only while the page is full. */
#ifndef ATTN_SKETCH_ENCODE_H
#define ATTN_SKETCH_ENCODE_H

#include "page_layout.h"

/* The gains by which all keys of a page are divided for its sketch, or NULL. */
static inline const uint32_t *sketch_gains(struct key_transforms page)
{
    return gains_of(page, KEY_TILE - 1);
}

/* Writes one side's part of a head's sketch, if the cache keeps sketches. */
void page_summarise(const struct page_layout *layout, const struct page *page, int64_t head,
                    enum side side);

#endif
