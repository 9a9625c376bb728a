/* The guarantees of docs/storage.md, held against what replicas answer and what lands in the
 * bucket.
 *
 * Each write makes a version: a node in the tree of a sequence's histories. Its new tokens hold its
 * number, so the last token of any copy says which version that is. */
#ifndef SIMULATION_MODEL_H
#define SIMULATION_MODEL_H

#include "faulty_s3.h"

enum { SEQUENCES = 2, MOST_TOKENS = 200, NO_VERSION = 0 };

struct tokens {
    int count;
    float at[MOST_TOKENS];
};

/* One request to a replica. */
struct client_call {
    int replica, id;
    int64_t start_ns;
};

void model_reset(double sequence_ttl_s);

/* Checks that these tokens are a version that was written, and returns it. */
int model_identify(const struct tokens *tokens);

/* A request has found this version, or with NO_VERSION no sequence. */
void model_found(const struct client_call *call, int version);

/* A request that needs the sequence's tokens has got this status, and not ATTN_NOT_FOUND. */
void model_refused(const struct client_call *call, attn_status status);

/* Returns the new version, whose number the tokens from `position` on must hold. */
int model_write(const struct client_call *call, int parent, int position, int count);

/* A save of the version that the replica holds begins, and ends. */
void model_saving(const struct client_call *call, bool replace);
void model_saved(const struct client_call *call, attn_status status);

void model_deleted(const struct client_call *call, attn_status status);

/* The call has met another cache than the last, and the replica has none of the old copies. */
void model_cache_changed(const struct client_call *call);
void model_cache_deleted(const struct client_call *call, attn_status status);

void model_publishing(const struct client_call *call, int last_token);
void model_matched(const struct client_call *call, int last_token);

void model_flushed(int replica);
void model_crashed(int replica);

/* So much time has passed that tombstones may be gone. */
void model_long_pause(void);

/* After all late writes and some sweeps: the bucket holds what is live, and nothing else. */
void model_check_bucket(void);

#endif
