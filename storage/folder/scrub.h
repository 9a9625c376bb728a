/* Erases the pages that no manifest names from segments that others still use. */
#ifndef STORAGE_SCRUB_H
#define STORAGE_SCRUB_H

#include "folder.h"

/* Scrubs one segment. ATTN_NOT_FOUND if none needs it, or a backup is being read. It needs the
 * writer lock. */
attn_status scrub_a_segment(struct folder *folder, attn_error *error);

#endif
