#include "key.h"

#include "core/base/sha256.h"

#include <nettle/memops.h>
#include <string.h>

#define WHITE_SPACE " \t\r\n\v\f"

struct key_digest key_digest(const char *key, int ending)
{
    static const char *const endings[KEY_ENDINGS] = {"", "\n", "\r\n"};
    key += strspn(key, WHITE_SPACE);
    size_t length = strlen(key);
    while (length && strchr(WHITE_SPACE, key[length - 1]))
        length--;
    struct key_digest digest;
    struct sha256_ctx hash;
    sha256_init(&hash);
    sha256_update(&hash, length, (const uint8_t *)key);
    sha256_update(&hash, strlen(endings[ending]), (const uint8_t *)endings[ending]);
    sha256_finish(&hash, digest.bytes);
    return digest;
}

bool key_is_empty(const char *key)
{
    return !key[strspn(key, WHITE_SPACE)];
}

bool key_digests_equal(const struct key_digest *a, const struct key_digest *b)
{
    return memeql_sec(a->bytes, b->bytes, sizeof a->bytes);
}
