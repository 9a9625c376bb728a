/* Operations on whole sequences. Each waits for its turn, and changes nothing unless `control`
 * still allows it at the end. attn.h says what they do. */
#ifndef ATTN_SEQUENCES_H
#define ATTN_SEQUENCES_H

#include "cache.h"

attn_status sequence_begin(attn_cache *cache, int64_t *id, struct control *control,
                           attn_error *error);
attn_status sequence_fork(attn_cache *cache, const attn_fork *fork, struct control *control,
                          attn_error *error);
attn_status sequence_erase(attn_cache *cache, int64_t id, struct control *control,
                           attn_error *error);

#endif
