#include "s3.h"

#include "credentials.h"
#include "storage/base/common.h"

#include <curl/curl.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

enum {
    IDLE_HANDLES = 16,
    SILENT_S = 15, /* after which a transfer fails, and no further try begins */
    BRIEF_SILENT_S = 2,
    TRIES = 6,
    FIRST_BACKOFF_NS = 25000000,
    URL_BYTES = 1024,
};

#define LETTERS "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz"

struct s3 {
    char origin[URL_BYTES / 2];   /* the scheme, the host and the port */
    char path[URL_BYTES / 4];     /* after the first slash; empty, or ends in a slash */
    _Atomic size_t bucket_length; /* of the part of the path that names the bucket */
    char signing[128];
    struct credential_source credentials;
    struct mutex mutex;
    CURL *idle[IDLE_HANDLES]; /* each keeps its connection */
    int idle_count;
};

/* ---- Opening ---- */

static bool read_url(struct s3 *s3, const char *text)
{
    static const CURLUPart forbidden[] = {CURLUPART_USER, CURLUPART_QUERY, CURLUPART_FRAGMENT};
    CURLU *url = curl_url();
    char *path = NULL, *origin = NULL;
    bool valid = url && curl_url_set(url, CURLUPART_URL, text, 0) == CURLUE_OK;
    for (size_t i = 0; valid && i < COUNT(forbidden); i++)
        valid = curl_url_get(url, forbidden[i], &path, 0) != CURLUE_OK;
    valid = valid && curl_url_get(url, CURLUPART_PATH, &path, 0) == CURLUE_OK &&
            curl_url_set(url, CURLUPART_PATH, "/", 0) == CURLUE_OK &&
            curl_url_get(url, CURLUPART_URL, &origin, 0) == CURLUE_OK &&
            strncmp(origin, "http", strlen("http")) == 0 &&
            !path[strspn(path, LETTERS "0123456789._-/")] &&
            snprintf(s3->origin, sizeof s3->origin, "%s", origin) < (int)sizeof s3->origin &&
            snprintf(s3->path, sizeof s3->path, "%s%s", path + 1,
                     path[strlen(path) - 1] == '/' ? "" : "/") < (int)sizeof s3->path;
    curl_free(path);
    curl_free(origin);
    curl_url_cleanup(url);
    return valid;
}

/* An AWS host names the region that it takes signatures for. */
static void choose_region(struct s3 *s3)
{
    char region[64] = "us-east-1";
    const char *end = strstr(s3->origin, ".amazonaws.com"),
               *label = end ? memrchr(s3->origin, '.', (size_t)(end - s3->origin)) : NULL,
               *named = aws_variable("AWS_REGION") ? aws_variable("AWS_REGION")
                                                   : aws_variable("AWS_DEFAULT_REGION");
    if (label && strncmp(label, ".s3", strlen(".s3")) != 0)
        snprintf(region, sizeof region, "%.*s", (int)(end - label - 1), label + 1);
    else if (named)
        snprintf(region, sizeof region, "%s", named);
    else
        profile_setting("region", region, sizeof region);
    snprintf(s3->signing, sizeof s3->signing, "aws:amz:%s:s3", region);
}

attn_status s3_open(const char *url, struct s3 **opened, attn_error *error)
{
    struct s3 *s3 = *opened = malloc(sizeof *s3);
    if (!s3)
        return out_of_memory(error);
    *s3 = (struct s3){.credentials = CREDENTIAL_SOURCE_INIT, .mutex = MUTEX(RANK_LEAF)};
    if (curl_global_init(CURL_GLOBAL_DEFAULT) != CURLE_OK)
        return out_of_memory(error);
    if (!read_url(s3, url))
        return attn_fail(
            error, ATTN_INVALID, "store-url",
            "--store-url must be like https://bucket.s3.eu-west-1.amazonaws.com/folder "
            "or http://host:8333/bucket/folder, with no keys in it");
    choose_region(s3);
    return ATTN_OK;
}

void s3_close(struct s3 *s3)
{
    if (!s3)
        return;
    while (s3->idle_count)
        curl_easy_cleanup(s3->idle[--s3->idle_count]);
    curl_global_cleanup();
    free(s3);
}

void s3_set_virtual_hosted(struct s3 *s3, bool virtual_hosted)
{
    s3->bucket_length = virtual_hosted || !*s3->path ? 0 : strcspn(s3->path, "/") + 1;
}

/* ---- One try ---- */

struct transfer {
    struct s3_request *request;
    const char *url;
    struct control *control;
    struct credentials credentials;
    CURLcode result;
    long status;
    struct object reply;
    char code[sizeof((struct s3_reply *)0)->error_code];
};

static CURL *take_handle(struct s3 *s3)
{
    mutex_lock(&s3->mutex);
    CURL *handle = s3->idle_count ? s3->idle[--s3->idle_count] : NULL;
    mutex_unlock(&s3->mutex);
    return handle ? handle : curl_easy_init();
}

static void return_handle(struct s3 *s3, CURL *handle)
{
    curl_easy_reset(handle);
    mutex_lock(&s3->mutex);
    bool kept = s3->idle_count < IDLE_HANDLES;
    if (kept)
        s3->idle[s3->idle_count++] = handle;
    mutex_unlock(&s3->mutex);
    if (!kept)
        curl_easy_cleanup(handle);
}

static int should_stop(void *control, curl_off_t a, curl_off_t b, curl_off_t c, curl_off_t d)
{
    (void)a, (void)b, (void)c, (void)d;
    return !control_proceed(control, now_ns());
}

/* For a connection that the server had closed meanwhile. */
static int rewind_body(void *body, curl_off_t offset, int origin)
{
    return fseeko(body, offset, origin) == 0 ? CURL_SEEKFUNC_OK : CURL_SEEKFUNC_FAIL;
}

/* False if memory ran out. Objects have checksums of their own, so the payload is not signed. */
static bool list_headers(const struct transfer *transfer, struct curl_slist **headers)
{
    const struct s3_request *request = transfer->request;
    char condition[ETAG_BYTES + 16] = "", range[64] = "",
                                token[sizeof transfer->credentials + 32] = "";
    if (request->expect)
        snprintf(condition, sizeof condition, "%s%s",
                 *request->expect ? "If-Match: " : "If-None-Match: *", request->expect);
    if (request->end)
        snprintf(range, sizeof range, "Range: bytes=%" PRId64 "-%" PRId64, request->first,
                 request->end - 1);
    if (*transfer->credentials.token)
        snprintf(token, sizeof token, "x-amz-security-token: %s", transfer->credentials.token);
    const char *lines[] = {"x-amz-content-sha256: UNSIGNED-PAYLOAD", condition, range, token};
    for (size_t i = 0; i < COUNT(lines); i++) {
        struct curl_slist *longer = *lines[i] ? curl_slist_append(*headers, lines[i]) : *headers;
        if (!longer)
            return false;
        *headers = longer;
    }
    return true;
}

static void set_options(const struct s3 *s3, CURL *handle, const struct transfer *transfer)
{
    const struct s3_request *request = transfer->request;
    int64_t deadline_ns = transfer->control->deadline_ns;
    long silent_s = request->brief ? BRIEF_SILENT_S : SILENT_S;
    curl_easy_setopt(handle, CURLOPT_URL, transfer->url);
    curl_easy_setopt(handle, CURLOPT_NOSIGNAL, 1L);
    curl_easy_setopt(handle, CURLOPT_CONNECTTIMEOUT, silent_s);
    curl_easy_setopt(handle, CURLOPT_LOW_SPEED_LIMIT, 1024L);
    curl_easy_setopt(handle, CURLOPT_LOW_SPEED_TIME, silent_s);
    curl_easy_setopt(handle, CURLOPT_TIMEOUT_MS,
                     deadline_ns ? clamp64((deadline_ns - now_ns()) / 1000000 + 2, 1, INT32_MAX)
                                 : 0);
    curl_easy_setopt(handle, CURLOPT_XFERINFOFUNCTION, should_stop);
    curl_easy_setopt(handle, CURLOPT_XFERINFODATA, transfer->control);
    curl_easy_setopt(handle, CURLOPT_NOPROGRESS, 0L);
    curl_easy_setopt(handle, CURLOPT_CUSTOMREQUEST, request->method);
    curl_easy_setopt(handle, CURLOPT_NOBODY, (long)(strcmp(request->method, "HEAD") == 0));
    if (*transfer->credentials.key_id) {
        curl_easy_setopt(handle, CURLOPT_AWS_SIGV4, s3->signing);
        curl_easy_setopt(handle, CURLOPT_USERNAME, transfer->credentials.key_id);
        curl_easy_setopt(handle, CURLOPT_PASSWORD, transfer->credentials.secret);
    }
}

static void read_outcome(CURL *handle, struct transfer *transfer)
{
    struct curl_header *etag;
    struct s3_reply reply;
    curl_easy_getinfo(handle, CURLINFO_RESPONSE_CODE, &transfer->status);
    if (curl_easy_header(handle, "ETag", 0, CURLH_HEADER, -1, &etag) == CURLHE_OK)
        snprintf(transfer->reply.etag, ETAG_BYTES, "%s", etag->value);
    if (transfer->status / 100 == 2)
        return;
    s3_reply_parse(transfer->reply.data, transfer->reply.size, "", &reply);
    free(reply.entries);
    snprintf(transfer->code, sizeof transfer->code, "%.*s", (int)strspn(reply.error_code, LETTERS),
             reply.error_code);
}

static void perform(struct s3 *s3, struct transfer *transfer)
{
    const struct object *body = &transfer->request->object;
    bool uploads = strcmp(transfer->request->method, "PUT") == 0;
    struct curl_slist *headers = NULL;
    CURL *handle = take_handle(s3);
    FILE *out = open_memstream(&transfer->reply.data, &transfer->reply.size),
         *in = uploads ? fmemopen(body->data, body->size, "r") : NULL;
    transfer->result = CURLE_OUT_OF_MEMORY;
    if (handle && out && uploads == !!in && list_headers(transfer, &headers)) {
        set_options(s3, handle, transfer);
        curl_easy_setopt(handle, CURLOPT_HTTPHEADER, headers);
        curl_easy_setopt(handle, CURLOPT_WRITEDATA, out);
        if (uploads) {
            curl_easy_setopt(handle, CURLOPT_UPLOAD, 1L);
            curl_easy_setopt(handle, CURLOPT_READDATA, in);
            curl_easy_setopt(handle, CURLOPT_SEEKFUNCTION, rewind_body);
            curl_easy_setopt(handle, CURLOPT_SEEKDATA, in);
            curl_easy_setopt(handle, CURLOPT_INFILESIZE_LARGE, (curl_off_t)body->size);
        }
        transfer->result = curl_easy_perform(handle);
    }
    if (out && (fclose(out) != 0 || !transfer->reply.data))
        transfer->result = CURLE_OUT_OF_MEMORY;
    if (transfer->result == CURLE_OK)
        read_outcome(handle, transfer);
    if (in)
        fclose(in);
    if (handle)
        return_handle(s3, handle);
    curl_slist_free_all(headers);
}

/* ---- Retries ---- */

static attn_status judge(const struct transfer *transfer, attn_error *error)
{
    long status = transfer->status;
    const char *key = transfer->request->key;
    if (transfer->result == CURLE_OK && status / 100 == 2)
        return ATTN_OK;
    if (!control_confirm(transfer->control))
        return control_explain(transfer->control, transfer->control->status, error);
    if (transfer->result == CURLE_OUT_OF_MEMORY || transfer->result == CURLE_WRITE_ERROR)
        return out_of_memory(error);
    if (transfer->result != CURLE_OK)
        return attn_fail(error, ATTN_BUSY, NULL, "the store does not answer: %s",
                         curl_easy_strerror(transfer->result));
    if ((status == 404 && strcmp(transfer->code, "NoSuchBucket") != 0) || status == 416)
        return attn_fail(error, transfer->request->expect ? ATTN_CONFLICT : ATTN_NOT_FOUND, NULL,
                         "the store lacks %s", key);
    if (status == 412)
        return attn_fail(error, ATTN_CONFLICT, NULL, "another server has just changed %s", key);
    bool transient = (status >= 500 && status != 501) || status == 408 || status == 409 ||
                     status == 429 || strcmp(transfer->code, "RequestTimeout") == 0;
    return attn_fail(error, transient ? ATTN_BUSY : ATTN_DENIED, NULL,
                     "the store answers HTTP %ld %s", status, transfer->code);
}

/* Exponential, with jitter. False if the request has stopped. */
static bool back_off(int tries, struct control *control)
{
    uint64_t most_ns = (uint64_t)FIRST_BACKOFF_NS << tries;
    return control_sleep(control, now_ns() + (int64_t)(most_ns / 2 + random_id() % (most_ns / 2)));
}

/* A refusal is tried once more, with credentials that have been read afresh. */
static attn_status send_to(struct s3 *s3, const char *url, struct s3_request *request,
                           struct control *control, attn_error *error)
{
    struct transfer transfer = {request, url, .control = control};
    int64_t until_ns = now_ns() + (request->brief ? BRIEF_SILENT_S : SILENT_S) * SECOND_NS;
    attn_status status = ATTN_OK;
    for (int tries = 1, refusals = 0;; tries++) {
        TRY(credentials_get(&s3->credentials, status == ATTN_DENIED, &transfer.credentials, control,
                            error));
        transfer.reply = (struct object){0};
        perform(s3, &transfer);
        status = judge(&transfer, error);
        if (status == ATTN_OK)
            memcpy(request->object.etag, transfer.reply.etag, ETAG_BYTES);
        if (status == ATTN_OK && strcmp(request->method, "GET") == 0)
            request->object = transfer.reply;
        else
            free(transfer.reply.data);
        if (status == ATTN_DENIED && refusals++ == 0)
            continue;
        if (status != ATTN_BUSY || tries >= TRIES || now_ns() >= until_ns)
            return status;
        if (!back_off(tries, control))
            return control_explain(control, control->status, error);
    }
}

attn_status s3_send(struct s3 *s3, struct s3_request *request, struct control *control,
                    attn_error *error)
{
    char url[2 * URL_BYTES];
    snprintf(url, sizeof url, "%s%s%s", s3->origin, s3->path, request->key);
    return send_to(s3, url, request, control, error);
}

/* ---- Listings ---- */

/* libcurl 7.88 signs a query as it stands, so it is in S3's order and escaped as S3 does. */
static char *listing_url(const struct s3 *s3, const char *prefix, const char *token)
{
    char whole[URL_BYTES], *url = NULL;
    snprintf(whole, sizeof whole, "%s%s", s3->path + s3->bucket_length, prefix);
    char *escaped[] = {curl_easy_escape(NULL, token, 0), curl_easy_escape(NULL, whole, 0)};
    if (!escaped[0] || !escaped[1] ||
        asprintf(&url, "%s%.*s?%s%s%slist-type=2&prefix=%s", s3->origin, (int)s3->bucket_length,
                 s3->path, *token ? "continuation-token=" : "", escaped[0], *token ? "&" : "",
                 escaped[1]) < 0)
        url = NULL;
    curl_free(escaped[0]);
    curl_free(escaped[1]);
    return url;
}

/* Replaces `page` with the one that follows it. */
static attn_status next_page(struct s3 *s3, const char *prefix, bool brief, struct s3_reply *page,
                             struct control *control, attn_error *error)
{
    struct s3_request request = {"GET", prefix, .brief = brief};
    char *url = listing_url(s3, prefix, page->next_token);
    attn_status status = url ? send_to(s3, url, &request, control, error) : out_of_memory(error);
    free(url);
    free(page->entries);
    *page = (struct s3_reply){0};
    if (status == ATTN_NOT_FOUND ||
        (status == ATTN_OK && (!s3_reply_parse(request.object.data, request.object.size,
                                               s3->path + s3->bucket_length, page) ||
                               !page->is_listing || (page->truncated && !*page->next_token))))
        status = attn_fail(error, ATTN_DENIED, NULL, "the store's answer is no listing");
    free(request.object.data);
    return status;
}

attn_status s3_list(struct s3 *s3, const char *prefix, bool brief, s3_visitor *visit, void *context,
                    struct control *control, attn_error *error)
{
    struct s3_reply page = {.truncated = true};
    attn_status status = ATTN_OK;
    while (status == ATTN_OK && page.truncated) {
        status = next_page(s3, prefix, brief, &page, control, error);
        for (size_t i = 0; status == ATTN_OK && i < page.count; i++)
            if (strncmp(page.entries[i].key, prefix, strlen(prefix)) == 0)
                status = visit(context, &page.entries[i]);
    }
    free(page.entries);
    return status;
}
