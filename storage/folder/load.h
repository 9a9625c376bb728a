/* Brings sequences and blocks from the folder into memory. Pages that are there already are shared.
 */
#ifndef STORAGE_LOAD_H
#define STORAGE_LOAD_H

#include "folder.h"

/* Gives a sequence or a block that is in no tree. */
attn_status folder_load(attn_cache *cache, const struct sequence_name *name,
                        struct control *control, struct cached_sequence **loaded,
                        attn_error *error);

/* Makes a sequence resident. It needs an exclusive lock. */
attn_status folder_page_in(struct cached_sequence *sequence, struct control *control,
                           attn_error *error);

#endif
