#include "access.h"

#include "core/base/sha256.h"

#include <ctype.h>
#include <errno.h>
#include <nettle/memops.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

/* Digests are compared, not keys, so that the time says nothing of the key's length either.
 * Returns that length, without the white space around it. */
static size_t digest_key(const char *key, uint8_t digest[SHA256_DIGEST_SIZE])
{
    key += strspn(key, " \t\r\n");
    size_t length = strlen(key);
    while (length && isspace((unsigned char)key[length - 1]))
        length--;
    struct sha256_ctx hash;
    sha256_init(&hash);
    sha256_update(&hash, length, (const uint8_t *)key);
    sha256_finish(&hash, digest);
    return length;
}

/* Leaves `*text` alone if there is no path. */
static attn_status read_file(const char *flag, const char *path, char **text, attn_error *error)
{
    if (!path)
        return ATTN_OK;
    errno = 0;
    FILE *file = fopen(path, "re");
    bool read = file && getdelim(text, &(size_t){0}, '\0', file) > 0;
    int reason = errno;
    if (file)
        fclose(file);
    return read ? ATTN_OK
                : attn_fail(error, ATTN_INVALID, flag, "%s %s: %s", flag, path,
                            reason ? strerror(reason) : "the file is empty");
}

attn_status access_load(struct access *access, const struct settings *settings, attn_error *error)
{
    *access = (struct access){.has_key = settings->api_key || settings->api_key_file};
    if (settings->api_key && settings->api_key_file)
        return attn_fail(error, ATTN_INVALID, NULL,
                         "give --api-key-file or ATTND_API_KEY, not both");
    if (!settings->tls_cert != !settings->tls_key)
        return attn_fail(error, ATTN_INVALID, NULL, "--tls-cert and --tls-key go together");
    TRY(sites_load(&access->sites, settings, error));
    char *text = NULL;
    attn_status status = read_file("--api-key-file", settings->api_key_file, &text, error);
    const char *key = text ? text : settings->api_key;
    if (status == ATTN_OK && key && digest_key(key, access->key_digest) == 0)
        status = attn_fail(error, ATTN_INVALID, NULL, "the API key is empty");
    free(text);
    TRY(status);
    TRY(read_file("--tls-cert", settings->tls_cert, &access->certificate, error));
    return read_file("--tls-key", settings->tls_key, &access->private_key, error);
}

void access_free(struct access *access)
{
    sites_free(&access->sites);
    free(access->certificate);
    free(access->private_key);
}

attn_status access_check(const struct access *access, const char *authorization, attn_error *error)
{
    static const char scheme[] = "Bearer ";
    if (!access->has_key)
        return ATTN_OK;
    if (!authorization || strncasecmp(authorization, scheme, strlen(scheme)) != 0)
        return attn_fail(error, ATTN_DENIED, NULL,
                         "this server needs the header Authorization: Bearer KEY");
    uint8_t digest[SHA256_DIGEST_SIZE];
    digest_key(authorization + strlen(scheme), digest);
    return memeql_sec(digest, access->key_digest, sizeof digest)
               ? ATTN_OK
               : attn_fail(error, ATTN_DENIED, NULL, "the API key is wrong");
}
