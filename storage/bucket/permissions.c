#include "permissions.h"

#include "storage/base/common.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define OTHER_ETAG "\"00000000000000000000000000000000\""

struct check {
    struct s3 *s3;
    bool brief;
    struct control *control;
    char key[64], etag[ETAG_BYTES];
    attn_error error;
};

/* Each write of the object has the same bytes, so a repeated one changes nothing. */
static attn_status attempt(struct check *check, const char *method, const char *expect)
{
    struct s3_request request = {method, check->key, .expect = expect, .brief = check->brief};
    if (strcmp(method, "PUT") == 0)
        request.object = (struct object){check->key, .size = strlen(check->key)};
    attn_status status = s3_send(check->s3, &request, check->control, &check->error);
    if (status == ATTN_OK && strcmp(method, "GET") == 0) {
        memcpy(check->etag, request.object.etag, ETAG_BYTES);
        free(request.object.data);
    }
    return status;
}

static attn_status require(struct check *check, attn_status status, attn_status expected,
                           const char *need)
{
    attn_error cause = check->error;
    if (status == expected)
        return ATTN_OK;
    if (status == ATTN_DENIED && *cause.field) /* the credentials cannot be had */
        return status;
    if (status == ATTN_OK || status == ATTN_DENIED || status == ATTN_CONFLICT ||
        status == ATTN_NOT_FOUND)
        return attn_fail(&check->error, ATTN_DENIED, "store-url",
                         "--store-url needs %s, but %.400s", need,
                         status == ATTN_OK ? "the store ignores the condition" : cause.message);
    return status;
}

static attn_status stop_at_first(void *found, const struct s3_entry *entry)
{
    (void)entry;
    *(bool *)found = true;
    return ATTN_CONFLICT;
}

static attn_status any_object(struct check *check, const char *prefix, bool *found)
{
    *found = false;
    attn_status status = s3_list(check->s3, prefix, check->brief, stop_at_first, found,
                                 check->control, &check->error);
    return *found ? ATTN_OK : status;
}

static attn_status find_url_style(struct check *check)
{
    attn_error first = {ATTN_DENIED, "", "a listing leaves out an object that was just written"};
    for (int virtual_hosted = 0; virtual_hosted < 2; virtual_hosted++) {
        bool found;
        s3_set_virtual_hosted(check->s3, virtual_hosted);
        attn_status status = any_object(check, check->key, &found);
        if (found || (status != ATTN_OK && status != ATTN_DENIED))
            return status;
        if (status == ATTN_DENIED && !strstr(first.message, "HTTP"))
            first = check->error;
    }
    check->error = first;
    return ATTN_DENIED;
}

static attn_status check_use(struct check *check, struct bucket_features *features)
{
    TRY(require(check, attempt(check, "GET", NULL), ATTN_OK, "the permission s3:GetObject"));
    TRY(require(check, find_url_style(check), ATTN_OK, "the permission s3:ListBucket"));
    TRY(require(check, any_object(check, "v1/", &features->has_version_1), ATTN_OK,
                "the permission s3:ListBucket"));
    TRY(require(check, attempt(check, "PUT", ""), ATTN_CONFLICT,
                "conditional writes with If-None-Match"));
    TRY(require(check, attempt(check, "PUT", OTHER_ETAG), ATTN_CONFLICT,
                "conditional writes with If-Match"));
    TRY(require(check, attempt(check, "PUT", check->etag), ATTN_OK,
                "conditional writes with If-Match"));
    features->deletes_conditionally = attempt(check, "DELETE", OTHER_ETAG) == ATTN_CONFLICT;
    return ATTN_OK;
}

attn_status check_permissions(struct s3 *s3, bool brief, struct bucket_features *features,
                              struct control *control, attn_error *error)
{
    struct check check = {s3, brief, .control = control};
    snprintf(check.key, sizeof check.key, CHECKS_PREFIX "%016" PRIx64, random_id());
    TRY(conclude(require(&check, attempt(&check, "PUT", NULL), ATTN_OK,
                         "a bucket that exists, valid keys, and the permission s3:PutObject"),
                 &check.error, error));
    attn_status status = conclude(check_use(&check, features), &check.error, error);
    if (status != ATTN_OK && status != ATTN_DENIED)
        return status;
    attn_status deleted = attempt(&check, "DELETE", NULL);
    TRY(status);
    status = require(&check, deleted == ATTN_NOT_FOUND ? ATTN_OK : deleted, ATTN_OK,
                     "the permission s3:DeleteObject");
    /* AWS says 403 for a missing key, unless the whole bucket may be listed. */
    snprintf(check.key, sizeof check.key, CHECKS_PREFIX "never-written");
    if (status == ATTN_OK)
        status = require(&check, attempt(&check, "GET", NULL), ATTN_NOT_FOUND,
                         "the permission s3:ListBucket, with no condition on the prefix");
    return conclude(status, &check.error, error);
}
