/* Copies a page's tokens out of it and back. The rest of a page is stale: it may hold rows of a
 * deleted sequence or of another cache, and must never leave memory. */
#ifndef ATTN_PAGE_IMAGE_H
#define ATTN_PAGE_IMAGE_H

#include "page_layout.h"

/* Fills `image` with a page that has the first `tokens` of this one, and zeros elsewhere. */
void page_image(const struct page_layout *layout, const struct page *page, int tokens, char *image);

/* Slots `first` to `end` - 1 of a page. Buckets hold their packed form, so it must never change.
 *
 * For each head of a page with transforms, it has a byte that says which transforms follow; a byte
 * for each slot that says which it uses; and those that no earlier slot has used, unless they are
 * all zeros. Then come the keys' rows and scales, and the values'. */
struct slots {
    int first, end;
};

size_t least_packed_bytes(const struct page_layout *layout, struct slots slots);
size_t most_packed_bytes(const struct page_layout *layout, struct slots slots);

/* Of the slots that `packed` begins with. It is more than `size` if they are cut short. */
size_t packed_bytes(const struct page_layout *layout, struct slots slots, const char *packed,
                    size_t size);

/* Returns the end. */
char *page_pack(const struct page_layout *layout, const struct page *page, struct slots slots,
                char *packed);

/* Unpack a page's slots in order. The last one also rebuilds the sketch. */
void page_unpack(const struct page_layout *layout, const struct page *page, struct slots slots,
                 const char *packed);

#endif
