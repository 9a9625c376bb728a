/* What the libFuzzer targets share. */
#ifndef TESTS_FUZZ_HARNESS_H
#define TESTS_FUZZ_HARNESS_H

#include "proto/decode.h"
#include "proto/reply.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

/* Takes turns on the backends, by `choice`. */
attn_engine *fuzz_engine(size_t choice);

/* A copy on the heap, with nothing readable behind it. The caller frees it. */
struct bytes fuzz_copy(const uint8_t *data, size_t size);

/* Validates a call and, if it is small, runs or diagnoses it and encodes the reply. */
void fuzz_call(attn_engine *engine, const struct call *call);

/* The same after decoding a body into a fresh call, which it frees. */
void fuzz_decode(attn_engine *engine, struct call *call, struct framing framing, struct bytes body);

/* The same for JSON or safetensors; `cache` may be NULL. */
void fuzz_body(attn_engine *engine, attn_cache *cache, struct bytes body);

#endif
