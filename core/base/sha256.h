/* Nettle's SHA-256. Version 4 dropped an argument. */
#ifndef ATTN_SHA256_H
#define ATTN_SHA256_H

#include <nettle/sha2.h>
#include <nettle/version.h>

/* It also readies the context for another text. */
static inline void sha256_finish(struct sha256_ctx *context, uint8_t digest[SHA256_DIGEST_SIZE])
{
#if NETTLE_VERSION_MAJOR >= 4
    sha256_digest(context, digest);
#else
    sha256_digest(context, SHA256_DIGEST_SIZE, digest);
#endif
}

#endif
