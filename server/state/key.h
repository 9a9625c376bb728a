/* Bearer keys, which the server knows only by their SHA-256. */
#ifndef SERVER_KEY_H
#define SERVER_KEY_H

#include "core/base/base.h"

#include <nettle/sha2.h>

struct key_digest {
    uint8_t bytes[SHA256_DIGEST_SIZE];
};

/* `echo KEY | sha256sum` and `sha256sum FILE` hash a line break too, so a key has three digests:
 * alone, with LF, and with CRLF. */
enum { KEY_ENDINGS = 3 };

/* White space around the key is no part of it. */
struct key_digest key_digest(const char *key, int ending);

bool key_is_empty(const char *key);

/* Its time does not depend on where they differ. */
bool key_digests_equal(const struct key_digest *a, const struct key_digest *b);

#endif
