/* A client for an S3-compatible bucket. Any thread may use it. */
#ifndef KEEP_BUCKET_H
#define KEEP_BUCKET_H

#include "core/runtime/control.h"

#include <stdio.h>

enum { ETAG_BYTES = 128 };

struct bucket;

/* `url` is http(s)://host/bucket, perhaps with a folder. The keys come from AWS_* variables. */
attn_status bucket_open(const char *url, struct bucket **opened, attn_error *error);
void bucket_close(struct bucket *bucket);

struct transfer {
    const char *method; /* GET, HEAD, PUT or DELETE */
    const char *key;    /* of characters that need no escaping */
    FILE *body;         /* to send, or to fill */
    int64_t size;       /* to send */
    const char
        *expect;   /* of a change, if set: the object's ETag, or "" if there must be no object */
    bool optional; /* it waits less, and is not tried while the bucket seems to be down */
    char etag[ETAG_BYTES]; /* the object's, afterwards */
};

/* ATTN_NOT_FOUND if there is no such object, ATTN_CONFLICT if it is not as expected, and ATTN_BUSY
 * if the bucket fails. */
attn_status bucket_transfer(struct bucket *bucket, struct transfer *transfer,
                            struct control *control, attn_error *error);

/* Visits what follows `folder` in each key that begins with it. */
typedef attn_status key_visitor(void *context, const char *rest, attn_error *error);
attn_status bucket_list(struct bucket *bucket, const char *folder, bool optional,
                        key_visitor *visit, void *context, struct control *control,
                        attn_error *error);

#endif
