/* What the tests of caches share. */
#ifndef TESTS_CACHES_H
#define TESTS_CACHES_H

#include "tester.h"

extern const attn_dtype cache_dtypes[4];

/* Keys are not centred. `flag` is a field to set to true, such as "center_keys" or "sketch". */
attn_cache *cache_new(attn_engine *engine, attn_cache_geometry geometry);
attn_cache *cache_with(attn_engine *engine, attn_cache_geometry geometry, const char *flag);

struct request write_of(attn_cache *cache, attn_tensor k, attn_tensor v, int64_t position);
attn_sequence_data exported(attn_cache *cache, int64_t id);
bool same_data(attn_sequence_data a, attn_sequence_data b);
attn_tensor as_dtype(attn_tensor tensor, attn_dtype dtype);

/* Each row under the rotation that docs/caches.md defines for keys, in f64. */
attn_tensor rotated(attn_tensor tensor);

/* The stateless request on the history that the cache holds for sequences 0 to B - 1. */
struct request stateless_twin(struct request request, attn_cache *cache);

#endif
