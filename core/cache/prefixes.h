/* Published prefixes, found by their tokens.
 *
 * A block's name is the SHA-256 of its tokens and of the name before it. The chain begins with the
 * cache's config and the salt. So a block stands for its whole prefix, no tokens can be made to
 * collide, and every server gives it the same name. */
#ifndef ATTN_PREFIXES_H
#define ATTN_PREFIXES_H

#include "cache.h"

struct prompt {
    const int64_t *tokens;
    int64_t count;
    const char *salt;
};

/* Gives the name of each whole block, for the caller to free. */
attn_status prompt_names(const attn_cache *cache, const struct prompt *prompt,
                         struct sequence_name **names, attn_error *error);

attn_status prefix_publish(attn_cache *cache, int64_t id, const struct prompt *prompt,
                           struct control *control, attn_error *error);
attn_status prefix_match(attn_cache *cache, int64_t id, const struct prompt *prompt, bool replace,
                         int64_t *length, struct control *control, attn_error *error);

#endif
