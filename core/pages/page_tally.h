/* How many of a cache's bytes are both in memory and on disk, so that a quota counts them once. */
#ifndef ATTN_PAGE_TALLY_H
#define ATTN_PAGE_TALLY_H

#include <stdint.h>

struct page;

/* Before page_set_place: `*tally` will include the page's bytes whenever the page has a place. */
void page_set_tally(struct page *page, _Atomic int64_t *tally);

#endif
