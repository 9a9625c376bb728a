/* Reads and checks the file of --tenants-file. docs/tenants.md gives its format. */
#ifndef SERVER_TENANTS_FILE_H
#define SERVER_TENANTS_FILE_H

#include "key.h"
#include "service/owners.h"

#define OPERATOR_NAME "operator"

struct tenants_file {
    struct tenant_entry {
        char name[MAX_OWNER_LENGTH + 1];
        int64_t cache_limit; /* 0: none */
    } * entries;
    struct key_entry {
        struct key_digest digest;
        size_t entry;
    } * keys;
    size_t entry_count, key_count;
};

/* `operator_key` has KEY_ENDINGS digests, or is NULL. An error names the line and the cause. Call
 * tenants_file_free afterwards, whatever it returns. */
attn_status tenants_file_read(struct tenants_file *file, const char *path,
                              const struct key_digest *operator_key, attn_error *error);
void tenants_file_free(struct tenants_file *file);

#endif
