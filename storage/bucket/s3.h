/* A client for an S3 bucket. Any thread may use it. It repeats a request that S3 says to repeat, so
 * a write that fails, even with ATTN_CONFLICT, may have landed, or may land later. */
#ifndef STORAGE_S3_H
#define STORAGE_S3_H

#include "core/runtime/control.h"
#include "s3_xml.h"

struct s3;

/* Call s3_close afterwards, whatever it returns. */
attn_status s3_open(const char *url, struct s3 **opened, attn_error *error);
void s3_close(struct s3 *s3);

/* A URL does not say whether its host or its path names the bucket, and only listings differ. */
void s3_set_virtual_hosted(struct s3 *s3, bool virtual_hosted);

struct object {
    char *data; /* from a GET: with a NUL after it, for the caller to free */
    size_t size;
    char etag[ETAG_BYTES];
};

struct s3_request {
    const char *method;   /* GET, HEAD, PUT or DELETE */
    const char *key;      /* of characters that need no escaping */
    struct object object; /* to send, or to fill. Its ETag is set in either case. */
    const char *expect;   /* of a change, if set: the ETag, or "" if there must be no object */
    int64_t first, end;   /* the bytes to get, unless `end` is 0 */
    bool brief;           /* it gives up after about two seconds without an answer */
};

/* ATTN_NOT_FOUND if there is no such object, ATTN_CONFLICT if it is not as expected, ATTN_DENIED if
 * the request is refused for good, and ATTN_BUSY if the bucket fails. */
attn_status s3_send(struct s3 *s3, struct s3_request *request, struct control *control,
                    attn_error *error);

/* Visits the objects whose keys begin with `prefix`, in order, until a visit fails. */
typedef attn_status s3_visitor(void *context, const struct s3_entry *entry);
attn_status s3_list(struct s3 *s3, const char *prefix, bool brief, s3_visitor *visit, void *context,
                    struct control *control, attn_error *error);

#endif
