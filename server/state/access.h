/* The bearer key, the sites that need none, and the files of TLS. */
#ifndef SERVER_ACCESS_H
#define SERVER_ACCESS_H

#include "sites.h"

#include <nettle/sha2.h>

struct access {
    bool has_key;
    uint8_t key_digest[SHA256_DIGEST_SIZE];
    struct sites sites;
    char *certificate, *private_key; /* PEM text; NULL without TLS */
};

attn_status access_load(struct access *access, const struct settings *settings, attn_error *error);
void access_free(struct access *access);

/* `authorization` is the header's value, or NULL. */
attn_status access_check(const struct access *access, const char *authorization, attn_error *error);

#endif
