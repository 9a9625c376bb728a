/* All that is fixed when a cache is made. */
#ifndef ATTN_CACHE_CONFIG_H
#define ATTN_CACHE_CONFIG_H

#include "formats/format.h"

enum { MOST_LAYERS = 4096, MOST_MODEL_BYTES = 1024, DIGEST_BYTES = 32, NO_WINDOW = -1 };

enum dimension { SIZE_KV_HEADS, SIZE_HEAD_DIM, SIZE_VALUE_DIM, SIZE_WINDOW, DIMENSIONS };
extern const char *const dimension_names[DIMENSIONS];

struct cache_config {
    const struct kv_format *format;
    bool sketch, value_from_key;
    /* With the first, a page has room for one centre. With the second, it has room for all of
     * key_transform.h. New quantised caches have that unless they are refused center_keys. */
    bool center_keys, adaptive;
    char model[MOST_MODEL_BYTES + 1];
    int64_t layers;
    int64_t sizes[][DIMENSIONS];
};

/* Reads fields by key, as attn_cache_open takes them. Free the config afterwards. `sequence_ttl_s`
 * is no part of it, since it may change. */
attn_status cache_config_read(const char *const fields[], struct cache_config **config,
                              double *sequence_ttl_s, attn_error *error);

/* "layers 2, kv_heads 4,2, ...", which is the same just for equal configs. Exports and data
 * directories hold it, so fields are only ever added, and only where they are in use. NULL if
 * memory ran out.
 */
char *cache_config_to_text(const struct cache_config *config);
attn_status cache_config_from_text(const char *text, struct cache_config **config,
                                   attn_error *error);

/* Whether the text, which need not end in a zero, is that of an adaptive config. */
bool cache_config_text_is_adaptive(const char *text, size_t size);

/* The part of that text on which stored rows depend. */
const char *cache_config_text_of_rows(const char *text);

/* Whether the two have rows of the same shapes and formats, from the same model. */
bool cache_config_same_rows(const struct cache_config *a, const struct cache_config *b);

/* Whether a cache that has this config is one that the request asks for. */
bool cache_config_satisfies(const struct cache_config *config, const struct cache_config *request);

size_t cache_config_bytes(const struct cache_config *config);
bool cache_config_is_uniform(const struct cache_config *config, enum dimension dimension);

#endif
