/* What S3 says in XML: a page of a listing, or an error. */
#ifndef STORAGE_S3_XML_H
#define STORAGE_S3_XML_H

#include "core/base/base.h"

enum { ETAG_BYTES = 128 };

/* A server may leave out all but the key. */
struct s3_entry {
    char key[256], etag[ETAG_BYTES];
    int64_t size, modified_s;
};

struct s3_reply {
    bool is_listing, truncated;
    char next_token[2048], error_code[64];
    struct s3_entry *entries; /* for the caller to free */
    size_t count;
};

/* False unless it is well-formed. Keys lose the `folder` that they begin with. Those that are too
 * long to be ours are left out. */
bool s3_reply_parse(const char *xml, size_t size, const char *folder, struct s3_reply *reply);

#endif
