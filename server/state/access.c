#include "access.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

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
    *access = (struct access){.has_operator_key = settings->api_key || settings->api_key_file};
    access->has_key = access->has_operator_key || settings->tenants_file;
    if (settings->api_key && settings->api_key_file)
        return attn_fail(error, ATTN_INVALID, NULL,
                         "give --api-key-file or ATTND_API_KEY, not both");
    if (!settings->tls_cert != !settings->tls_key)
        return attn_fail(error, ATTN_INVALID, NULL, "--tls-cert and --tls-key go together");
    TRY(sites_load(&access->sites, settings, error));
    char *text = NULL;
    attn_status status = read_file("--api-key-file", settings->api_key_file, &text, error);
    const char *key = text ? text : settings->api_key;
    if (status == ATTN_OK && key && key_is_empty(key))
        status = attn_fail(error, ATTN_INVALID, NULL, "the API key is empty");
    for (int ending = 0; status == ATTN_OK && key && ending < KEY_ENDINGS; ending++)
        access->operator_key[ending] = key_digest(key, ending);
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

attn_status access_read_tenants(const struct access *access, const struct settings *settings,
                                struct tenants_file *file, attn_error *error)
{
    *file = (struct tenants_file){0};
    if (!settings->tenants_file)
        return ATTN_OK;
    return tenants_file_read(file, settings->tenants_file,
                             access->has_operator_key ? access->operator_key : NULL, error);
}

/* Digests are compared, not keys, so that the time says nothing of a key's length either. */
static struct tenant *holder_of(const struct access *access, struct tenants *tenants,
                                const char *key)
{
    struct tenant *tenant = NULL;
    for (int ending = 0; !tenant && ending < KEY_ENDINGS; ending++) {
        struct key_digest digest = key_digest(key, ending);
        tenant = access->has_operator_key && key_digests_equal(&digest, access->operator_key)
                     ? &tenants->operator_tenant
                     : tenants_find(tenants, &digest);
    }
    return tenant;
}

attn_status access_check(const struct access *access, struct tenants *tenants,
                         const char *authorization, struct tenant **tenant, attn_error *error)
{
    static const char scheme[] = "Bearer ";
    if (!access->has_key) {
        *tenant = &tenants->operator_tenant;
        return ATTN_OK;
    }
    if (!authorization || strncasecmp(authorization, scheme, strlen(scheme)) != 0)
        return attn_fail(error, ATTN_DENIED, NULL,
                         "this server needs the header Authorization: Bearer KEY");
    *tenant = holder_of(access, tenants, authorization + strlen(scheme));
    return *tenant ? ATTN_OK : attn_fail(error, ATTN_DENIED, NULL, "the API key is wrong");
}
