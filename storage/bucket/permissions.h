/* Tries all that replication needs of a bucket, on an object of its own. */
#ifndef STORAGE_PERMISSIONS_H
#define STORAGE_PERMISSIONS_H

#include "s3.h"

#define CHECKS_PREFIX "v2/checks/"

struct bucket_features {
    bool deletes_conditionally, has_version_1;
};

/* ATTN_DENIED, with an error that names what is missing; or ATTN_BUSY if the bucket is down. It
 * also finds the URL's style. */
attn_status check_permissions(struct s3 *s3, bool brief, struct bucket_features *features,
                              struct control *control, attn_error *error);

#endif
