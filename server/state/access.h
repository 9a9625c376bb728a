/* The operator's key, the sites that need none, and the files of TLS. */
#ifndef SERVER_ACCESS_H
#define SERVER_ACCESS_H

#include "sites.h"
#include "tenants.h"

struct access {
    bool has_key; /* the operator's, or a tenants file */
    bool has_operator_key;
    struct key_digest operator_key[KEY_ENDINGS];
    struct sites sites;
    char *certificate, *private_key; /* PEM text; NULL without TLS */
};

attn_status access_load(struct access *access, const struct settings *settings, attn_error *error);
void access_free(struct access *access);

/* Reads the tenants file, if there is one. Call tenants_file_free afterwards, whatever it returns.
 */
attn_status access_read_tenants(const struct access *access, const struct settings *settings,
                                struct tenants_file *file, attn_error *error);

/* Finds whose request it is. `authorization` is the header's value, or NULL. */
attn_status access_check(const struct access *access, struct tenants *tenants,
                         const char *authorization, struct tenant **tenant, attn_error *error);

#endif
