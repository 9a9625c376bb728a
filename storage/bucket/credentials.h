/* AWS credentials, from where AWS's own tools look: the environment, the shared credentials file,
 * or a profile's credential_process. Those from the last two are read again before they expire. */
#ifndef STORAGE_CREDENTIALS_H
#define STORAGE_CREDENTIALS_H

#include "core/runtime/mutex.h"

struct credentials {
    char key_id[256], secret[256], token[8192]; /* all empty for anonymous requests */
};

struct credential_source {
    struct io_lock lock;
    struct credentials current;
    int64_t renew_ns, expires_ns;
};

#define CREDENTIAL_SOURCE_INIT ((struct credential_source){.lock = IO_LOCK(RANK_CREDENTIALS)})

/* `refused` says that the server has turned down those that `credentials` holds. A source that
 * fails gives ATTN_DENIED. */
attn_status credentials_get(struct credential_source *source, bool refused,
                            struct credentials *credentials, struct control *control,
                            attn_error *error);

/* Gives a setting of the profile in use, such as `region`. False if it has none. */
bool profile_setting(const char *key, char *value, size_t size);

/* NULL if the variable is unset or empty. */
const char *aws_variable(const char *name);

/* Seconds since 1970 for a time like 2024-05-01T12:00:00.000Z, or 0. */
int64_t parse_timestamp(const char *text);

#endif
