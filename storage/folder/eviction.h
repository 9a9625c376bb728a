/* Makes room in memory, and in the folder.
 *
 * The folder's limit also counts the pages that are only in memory so far. A write is refused
 * unless they would all fit. So a sequence can always move to disk, to make room for another or at
 * the end. */
#ifndef STORAGE_EVICTION_H
#define STORAGE_EVICTION_H

#include "folder.h"

/* As a pager's `evict` and `reserve`. */
attn_status folder_evict(struct folder *folder, struct control *control, attn_error *error);
attn_status folder_reserve(struct folder *folder, struct control *control, attn_error *error);

/* Brings the quota's bytes down until `more` fit, as far as it can. */
attn_status folder_shrink(struct folder *folder, struct quota *quota, int64_t more,
                          struct control *control, attn_error *error);

#endif
