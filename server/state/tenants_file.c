#include "tenants_file.h"

#include "proto/json_heap.h"
#include "proto/json_line.h"
#include "proto/values.h"
#include "settings.h"

#include <ctype.h>
#include <errno.h>
#include <nettle/base16.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#define BYTE_ORDER_MARK "\xef\xbb\xbf"

struct reader {
    struct tenants_file *file;
    const char *path, *text;
    const struct key_digest *operator_key;
    json_t *root;
    attn_error *error;
};

/* The cause may quote the file, and goes to a terminal. */
static attn_status refuse_line(const struct reader *reader, int line, const char *cause)
{
    attn_fail(reader->error, ATTN_INVALID, "tenants-file", "--tenants-file %.200s, line %d: %s",
              reader->path, line, cause);
    for (char *c = reader->error->message; *c; c++)
        *c = iscntrl((unsigned char)*c) ? '?' : *c;
    return ATTN_INVALID;
}

__attribute__((format(printf, 4, 5))) static attn_status refuse(const struct reader *reader,
                                                                const json_t *parent,
                                                                const json_t *value,
                                                                const char *format, ...)
{
    char cause[256];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(cause, sizeof cause, format, arguments);
    va_end(arguments);
    return refuse_line(reader, json_line_of(reader->text, reader->root, parent, value), cause);
}

/* The first `required` of the keys must be there. */
static attn_status check_object(const struct reader *reader, const json_t *parent, json_t *object,
                                const char *what, const char *const keys[], int required)
{
    attn_error failure;
    if (check_keys(object, keys, what, &failure) != ATTN_OK) {
        const json_t *unknown = json_object_get(object, failure.field);
        return refuse(reader, unknown ? object : parent, unknown ? unknown : object, "%s",
                      failure.message);
    }
    for (int i = 0; i < required; i++)
        if (!json_member(object, keys[i]))
            return refuse(reader, parent, object, "%s has no %s", what, keys[i]);
    return ATTN_OK;
}

static attn_status read_name(const struct reader *reader, const json_t *tenant,
                             struct tenant_entry *entry)
{
    const json_t *value = json_object_get(tenant, "name");
    const char *name = json_string_value(value);
    if (!name || !*name || strlen(name) > MAX_OWNER_LENGTH || name[strspn(name, NAME_CHARACTERS)])
        return refuse(reader, tenant, value,
                      "name is %s, but must be a string of 1 to %d of A-Z, a-z, 0-9, '.', '_' "
                      "and '-'",
                      describe_json(value).text, MAX_OWNER_LENGTH);
    if (strcasecmp(name, OPERATOR_NAME) == 0)
        return refuse(reader, tenant, value, "the name '%s' stands for the key of --api-key", name);
    for (const struct tenant_entry *other = reader->file->entries; other < entry; other++)
        if (strcmp(other->name, name) == 0)
            return refuse(reader, tenant, value,
                          "the name '%s' is there twice; list all its keys in one key_sha256",
                          name);
    memcpy(entry->name, name, strlen(name) + 1);
    return ATTN_OK;
}

static attn_status read_limit(const struct reader *reader, const json_t *tenant,
                              struct tenant_entry *entry)
{
    const json_t *value = json_member(tenant, "cache_limit");
    if (!value)
        return ATTN_OK;
    if (json_is_string(value)) {
        double bytes = size_from_text(json_string_value(value));
        entry->cache_limit = bytes >= 1 && bytes <= 0x1p60 ? (int64_t)bytes : 0;
    } else if (!read_integer(value, &entry->cache_limit)) {
        entry->cache_limit = 0;
    }
    if (entry->cache_limit > 0)
        return ATTN_OK;
    return refuse(reader, tenant, value,
                  "cache_limit is %s, but must be a size such as \"512M\" or \"8G\", or a whole "
                  "number of bytes above 0; leave it out for no limit",
                  describe_json(value).text);
}

/* What follows white space is ignored, since sha256sum prints a file's name there. */
static bool parse_digest(const char *text, struct key_digest *digest)
{
    enum { DIGITS = 2 * sizeof digest->bytes };
    text += strspn(text, " \t");
    if (strspn(text, "0123456789abcdefABCDEF") != DIGITS)
        return false;
    const char *rest = text + DIGITS;
    const char *word = rest + strspn(rest, " \t\r\n");
    if ((*rest && word == rest) || strlen(word) >= DIGITS)
        return false; /* so much could hold another hash, which must not be dropped silently */
    struct base16_decode_ctx decoder;
    base16_decode_init(&decoder);
    return base16_decode_update(&decoder, &(size_t){sizeof digest->bytes}, digest->bytes, DIGITS,
                                text);
}

/* No message quotes the value, which may be a key that was pasted by mistake. */
static attn_status read_key(const struct reader *reader, const json_t *parent, const json_t *value)
{
    struct tenants_file *file = reader->file;
    struct key_entry key = {.entry = file->entry_count};
    if (!json_is_string(value) || !parse_digest(json_string_value(value), &key.digest))
        return refuse(reader, parent, value,
                      "each entry of key_sha256 must be a string of 64 hex digits: the SHA-256 of "
                      "one key, and not the key itself");
    for (int ending = 0; ending < KEY_ENDINGS; ending++) {
        struct key_digest empty = key_digest("", ending);
        if (key_digests_equal(&key.digest, &empty))
            return refuse(reader, parent, value, "key_sha256 has the hash of an empty key");
        if (reader->operator_key && key_digests_equal(&key.digest, &reader->operator_key[ending]))
            return refuse(reader, parent, value,
                          "key_sha256 has the hash of the operator's key; give the tenant its own");
    }
    for (const struct key_entry *other = file->keys; other < file->keys + file->key_count; other++)
        if (other->entry != key.entry &&
            memcmp(&other->digest, &key.digest, sizeof key.digest) == 0)
            return refuse(reader, parent, value, "tenants '%s' and '%s' have the same key",
                          file->entries[other->entry].name, file->entries[key.entry].name);
    struct key_entry *keys = reallocarray(file->keys, file->key_count + 1, sizeof *keys);
    if (!keys)
        return out_of_memory(reader->error);
    file->keys = keys;
    keys[file->key_count++] = key;
    return ATTN_OK;
}

static attn_status read_tenant(const struct reader *reader, const json_t *list, json_t *tenant)
{
    static const char *const members[] = {"name", "key_sha256", "cache_limit", NULL};
    struct tenant_entry *entry = &reader->file->entries[reader->file->entry_count];
    TRY(check_object(reader, list, tenant, "a tenant", members, 2));
    TRY(read_name(reader, tenant, entry));
    const json_t *keys = json_object_get(tenant, "key_sha256");
    if (!json_is_array(keys))
        TRY(read_key(reader, tenant, keys));
    for (size_t i = 0; i < json_array_size(keys); i++)
        TRY(read_key(reader, keys, json_array_get(keys, i)));
    TRY(read_limit(reader, tenant, entry));
    reader->file->entry_count++;
    return ATTN_OK;
}

static attn_status read_text(struct reader *reader, size_t size)
{
    static const char *const members[] = {"tenants", NULL};
    if (size != strlen(reader->text))
        return refuse_line(reader, 1, "it has zero bytes, as UTF-16 does; save it as UTF-8");
    if (strncmp(reader->text, BYTE_ORDER_MARK, strlen(BYTE_ORDER_MARK)) == 0)
        reader->text += strlen(BYTE_ORDER_MARK);
    json_error_t failure;
    reader->root = json_load_reserved(reader->text, strlen(reader->text),
                                      JSON_REJECT_DUPLICATES | JSON_DECODE_INT_AS_REAL, &failure);
    if (!reader->root && !failure.text[0])
        return out_of_memory(reader->error);
    if (!reader->root) {
        char cause[64 + sizeof failure.text];
        snprintf(cause, sizeof cause, "it is not valid UTF-8 JSON: %s", failure.text);
        return refuse_line(reader, failure.line, cause);
    }
    TRY(check_object(reader, NULL, reader->root, "the top level", members, 1));
    const json_t *list = json_object_get(reader->root, "tenants");
    if (!json_is_array(list))
        return refuse(reader, reader->root, list, "tenants is %s, but must be an array",
                      describe_json(list).text);
    if (!(reader->file->entries = calloc(json_array_size(list) + 1, sizeof(struct tenant_entry))))
        return out_of_memory(reader->error);
    for (size_t i = 0; i < json_array_size(list); i++)
        TRY(read_tenant(reader, list, json_array_get(list, i)));
    return ATTN_OK;
}

attn_status tenants_file_read(struct tenants_file *file, const char *path,
                              const struct key_digest *operator_key, attn_error *error)
{
    *file = (struct tenants_file){0};
    char *text = NULL;
    errno = 0;
    FILE *stream = fopen(path, "re");
    ssize_t size = stream ? getdelim(&text, &(size_t){0}, '\0', stream) : -1;
    int reason = errno;
    if (stream)
        fclose(stream);
    struct reader reader = {file, path, text, operator_key, .error = error};
    attn_status status =
        size > 0 ? read_text(&reader, (size_t)size)
                 : attn_fail(error, ATTN_INVALID, "tenants-file", "--tenants-file %.200s: %s", path,
                             reason ? strerror(reason) : "the file is empty");
    json_decref(reader.root);
    free(text);
    return status;
}

void tenants_file_free(struct tenants_file *file)
{
    free(file->entries);
    free(file->keys);
}
