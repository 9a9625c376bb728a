#include "bucket.h"

#include <curl/curl.h>
#include <stdlib.h>
#include <string.h>

enum {
    IDLE_HANDLES = 16,
    SILENT_S = 30, /* after which a transfer fails */
    OPTIONAL_SILENT_S = 2,
    DOWN_MS = 5000, /* for which optional transfers are left out after a failure */
    URL_BYTES = 2048,
};

struct bucket {
    char root[URL_BYTES / 2];   /* the bucket's URL */
    char folder[URL_BYTES / 8]; /* within it; empty, or ends in a slash */
    char signing[128], token[4096];
    const char *key_id, *secret;
    _Atomic int64_t failed_ns;
    pthread_mutex_t mutex;
    CURL *idle[IDLE_HANDLES]; /* each keeps its connection */
    int idle_count;
};

#define PLAIN_CHARACTERS "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789._-/"

static bool split_url(struct bucket *bucket, const char *url)
{
    size_t scheme = strncmp(url, "http://", 7) == 0 ? 7 : strncmp(url, "https://", 8) == 0 ? 8 : 0;
    size_t host = strcspn(url + scheme, "/?#@");
    const char *path = url + scheme + host, *folder = *path ? strchrnul(path + 1, '/') : path;
    int root = (int)(folder - url) - (folder > path && folder[-1] == '/');
    folder += *folder == '/';
    bool ends = !*folder || folder[strlen(folder) - 1] == '/';
    return scheme && host && !path[strspn(path, PLAIN_CHARACTERS)] &&
           snprintf(bucket->root, sizeof bucket->root, "%.*s", root, url) <
               (int)sizeof bucket->root &&
           snprintf(bucket->folder, sizeof bucket->folder, "%s%s", folder, ends ? "" : "/") <
               (int)sizeof bucket->folder;
}

static const char *variable(const char *name)
{
    const char *text = getenv(name);
    return text && *text ? text : NULL;
}

attn_status bucket_open(const char *url, struct bucket **opened, attn_error *error)
{
    struct bucket *bucket = *opened = malloc(sizeof *bucket);
    if (!bucket)
        return out_of_memory(error);
    *bucket = (struct bucket){.key_id = variable("AWS_ACCESS_KEY_ID"),
                              .secret = variable("AWS_SECRET_ACCESS_KEY"),
                              .mutex = PTHREAD_MUTEX_INITIALIZER};
    if (curl_global_init(CURL_GLOBAL_DEFAULT) != CURLE_OK)
        return out_of_memory(error);
    if (!split_url(bucket, url))
        return attn_fail(error, ATTN_INVALID, "store-url",
                         "--store-url must be like https://s3.eu-west-1.amazonaws.com/bucket or "
                         "http://host:8333/bucket/folder, with no keys in it");
    if (!bucket->key_id != !bucket->secret)
        return attn_fail(error, ATTN_INVALID, "store-url",
                         "set both AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or neither");
    const char *region =
        variable("AWS_REGION") ? variable("AWS_REGION") : variable("AWS_DEFAULT_REGION");
    snprintf(bucket->signing, sizeof bucket->signing, "aws:amz:%s:s3",
             region ? region : "us-east-1");
    if (variable("AWS_SESSION_TOKEN"))
        snprintf(bucket->token, sizeof bucket->token, "x-amz-security-token: %s",
                 variable("AWS_SESSION_TOKEN"));
    return ATTN_OK;
}

void bucket_close(struct bucket *bucket)
{
    if (!bucket)
        return;
    while (bucket->idle_count)
        curl_easy_cleanup(bucket->idle[--bucket->idle_count]);
    curl_global_cleanup();
    free(bucket);
}

static CURL *borrow_handle(struct bucket *bucket)
{
    pthread_mutex_lock(&bucket->mutex);
    CURL *handle = bucket->idle_count ? bucket->idle[--bucket->idle_count] : NULL;
    pthread_mutex_unlock(&bucket->mutex);
    return handle ? handle : curl_easy_init();
}

static void return_handle(struct bucket *bucket, CURL *handle)
{
    curl_easy_reset(handle);
    pthread_mutex_lock(&bucket->mutex);
    bool kept = bucket->idle_count < IDLE_HANDLES;
    if (kept)
        bucket->idle[bucket->idle_count++] = handle;
    pthread_mutex_unlock(&bucket->mutex);
    if (!kept)
        curl_easy_cleanup(handle);
}

struct request_state {
    CURL *handle;
    struct transfer *transfer;
    struct control *control;
    char complaint[512]; /* the start of an error's body */
    size_t complaint_size;
};

static long http_status(CURL *handle)
{
    long status = 0;
    curl_easy_getinfo(handle, CURLINFO_RESPONSE_CODE, &status);
    return status;
}

static size_t receive(char *data, size_t one, size_t size, void *context)
{
    struct request_state *state = context;
    if (http_status(state->handle) == 200 && strcmp(state->transfer->method, "GET") == 0)
        return fwrite(data, one, size, state->transfer->body);
    size_t taken = (size_t)min64((int64_t)size,
                                 (int64_t)(sizeof state->complaint - 1 - state->complaint_size));
    memcpy(state->complaint + state->complaint_size, data, taken);
    state->complaint_size += taken;
    return size;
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

static CURLcode perform(const struct bucket *bucket, const char *url, struct request_state *state)
{
    CURL *handle = state->handle;
    struct transfer *transfer = state->transfer;
    char condition[sizeof transfer->etag + 16] = "";
    if (transfer->expect)
        snprintf(condition, sizeof condition,
                 *transfer->expect ? "If-Match: %s" : "If-None-Match: *%s", transfer->expect);
    /* Pages and manifests have checksums of their own. */
    const char *lines[] = {"x-amz-content-sha256: UNSIGNED-PAYLOAD", bucket->token, condition};
    struct curl_slist nodes[COUNT(lines)], *headers = NULL;
    for (size_t i = 0; i < COUNT(lines); i++)
        if (*lines[i]) {
            nodes[i] = (struct curl_slist){(char *)lines[i], headers};
            headers = &nodes[i];
        }
    long silent_s = transfer->optional ? OPTIONAL_SILENT_S : SILENT_S;
    curl_easy_setopt(handle, CURLOPT_URL, url);
    curl_easy_setopt(handle, CURLOPT_HTTPHEADER, headers);
    curl_easy_setopt(handle, CURLOPT_NOSIGNAL, 1L);
    curl_easy_setopt(handle, CURLOPT_CONNECTTIMEOUT, silent_s);
    curl_easy_setopt(handle, CURLOPT_LOW_SPEED_LIMIT, 1024L);
    curl_easy_setopt(handle, CURLOPT_LOW_SPEED_TIME, silent_s);
    curl_easy_setopt(handle, CURLOPT_WRITEFUNCTION, receive);
    curl_easy_setopt(handle, CURLOPT_WRITEDATA, state);
    curl_easy_setopt(handle, CURLOPT_XFERINFOFUNCTION, should_stop);
    curl_easy_setopt(handle, CURLOPT_XFERINFODATA, state->control);
    curl_easy_setopt(handle, CURLOPT_NOPROGRESS, 0L);
    curl_easy_setopt(handle, CURLOPT_CUSTOMREQUEST, transfer->method);
    curl_easy_setopt(handle, CURLOPT_NOBODY, (long)(strcmp(transfer->method, "HEAD") == 0));
    if (strcmp(transfer->method, "PUT") == 0) {
        curl_easy_setopt(handle, CURLOPT_UPLOAD, 1L);
        curl_easy_setopt(handle, CURLOPT_READDATA, transfer->body);
        curl_easy_setopt(handle, CURLOPT_SEEKFUNCTION, rewind_body);
        curl_easy_setopt(handle, CURLOPT_SEEKDATA, transfer->body);
        curl_easy_setopt(handle, CURLOPT_INFILESIZE_LARGE, (curl_off_t)transfer->size);
    }
    if (bucket->key_id) {
        curl_easy_setopt(handle, CURLOPT_AWS_SIGV4, bucket->signing);
        curl_easy_setopt(handle, CURLOPT_USERNAME, bucket->key_id);
        curl_easy_setopt(handle, CURLOPT_PASSWORD, bucket->secret);
    }
    CURLcode result = curl_easy_perform(handle);
    struct curl_header *etag;
    bool tagged = curl_easy_header(handle, "ETag", 0, CURLH_HEADER, -1, &etag) == CURLHE_OK;
    snprintf(transfer->etag, sizeof transfer->etag, "%s", tagged ? etag->value : "");
    return result;
}

static attn_status judge(struct bucket *bucket, CURLcode result, const struct request_state *state,
                         attn_error *error)
{
    long status = http_status(state->handle);
    const char *code = strstr(state->complaint, "<Code>");
    code = code ? code + strlen("<Code>") : "";
    if (result == CURLE_OK && status / 100 == 2)
        return ATTN_OK;
    if (result == CURLE_ABORTED_BY_CALLBACK)
        return control_explain(state->control, state->control->status, error);
    if (result == CURLE_WRITE_ERROR)
        return attn_fail(error, ATTN_CACHE_FULL, NULL, "there is no room for what the store holds");
    if (result == CURLE_OK && status == 404 &&
        strncmp(code, "NoSuchBucket", strlen("NoSuchBucket")) != 0)
        return attn_fail(error, state->transfer->expect ? ATTN_CONFLICT : ATTN_NOT_FOUND, NULL,
                         "the store lacks %s", state->transfer->key);
    if (result == CURLE_OK && (status == 409 || status == 412))
        return attn_fail(error, ATTN_CONFLICT, NULL,
                         "another server has just changed %s in the store", state->transfer->key);
    bucket->failed_ns = now_ns();
    if (result != CURLE_OK)
        return attn_fail(error, ATTN_BUSY, NULL, "the store does not answer: %s",
                         curl_easy_strerror(result));
    return attn_fail(error, ATTN_BUSY, NULL, "the store answers HTTP %ld %.*s", status,
                     (int)strspn(code, PLAIN_CHARACTERS), code);
}

static attn_status send_to(struct bucket *bucket, const char *url, struct transfer *transfer,
                           struct control *control, attn_error *error)
{
    if (transfer->optional && bucket->failed_ns && ms_since(bucket->failed_ns) < DOWN_MS)
        return attn_fail(error, ATTN_BUSY, NULL, "the store has just failed");
    struct request_state state = {borrow_handle(bucket), transfer, .control = control};
    if (!state.handle)
        return out_of_memory(error);
    attn_status status = judge(bucket, perform(bucket, url, &state), &state, error);
    return_handle(bucket, state.handle);
    if (status == ATTN_OK)
        bucket->failed_ns = 0;
    return status;
}

attn_status bucket_transfer(struct bucket *bucket, struct transfer *transfer,
                            struct control *control, attn_error *error)
{
    char url[URL_BYTES];
    snprintf(url, sizeof url, "%s/%s%s", bucket->root, bucket->folder, transfer->key);
    return send_to(bucket, url, transfer, control, error);
}

/* Our keys need no XML escapes, so the listing needs no parser. Leaves the last key in `after`. */
static attn_status visit_listing(char *text, const char *prefix, char after[URL_BYTES / 4],
                                 key_visitor *visit, void *context, attn_error *error)
{
    bool truncated = strstr(text, "<IsTruncated>true");
    *after = '\0';
    for (char *key;
         (key = strstr(text, "<Key>")) && (text = strchr(key += strlen("<Key>"), '<'));) {
        *text++ = '\0';
        if (strncmp(key, prefix, strlen(prefix)) != 0 || key[strspn(key, PLAIN_CHARACTERS)])
            continue;
        snprintf(after, URL_BYTES / 4, "%s", truncated ? key : "");
        TRY(visit(context, key + strlen(prefix), error));
    }
    return ATTN_OK;
}

attn_status bucket_list(struct bucket *bucket, const char *folder, bool optional,
                        key_visitor *visit, void *context, struct control *control,
                        attn_error *error)
{
    char prefix[URL_BYTES / 4], after[URL_BYTES / 4] = "", url[2 * URL_BYTES];
    snprintf(prefix, sizeof prefix, "%s%s", bucket->folder, folder);
    attn_status status;
    do {
        char *text = NULL,
             *escaped[] = {curl_easy_escape(NULL, prefix, 0), curl_easy_escape(NULL, after, 0)};
        struct transfer transfer = {"GET", folder, open_memstream(&text, &(size_t){0}),
                                    .optional = optional};
        status = transfer.body && escaped[0] && escaped[1] ? ATTN_OK : out_of_memory(error);
        if (status ==
            ATTN_OK) { /* libcurl 7.88 signs the query as it stands, so it is in S3's order */
            snprintf(url, sizeof url, "%s/?list-type=2&prefix=%s%s%s", bucket->root, escaped[0],
                     *after ? "&start-after=" : "", escaped[1]);
            status = send_to(bucket, url, &transfer, control, error);
        }
        if (transfer.body && (fclose(transfer.body) != 0 || !text))
            status = out_of_memory(error);
        if (status == ATTN_OK)
            status = visit_listing(text, prefix, after, visit, context, error);
        free(text);
        curl_free(escaped[0]);
        curl_free(escaped[1]);
    } while (status == ATTN_OK && *after);
    return status;
}
