#include "faulty_s3.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

enum { PAGE_ENTRIES = 3 };

struct faulty_s3 store;

static struct delayed {
    struct s3_request request;
    char key[sizeof store.objects->key], expect[ETAG_BYTES];
} delayed[256];
static int delayed_count;

static struct object copy_of(const struct object *object)
{
    struct object copy = *object;
    if (!(copy.data = calloc(1, object->size + 1)))
        abort();
    if (object->size)
        memcpy(copy.data, object->data, object->size);
    return copy;
}

void s3_reset(void)
{
    while (store.count)
        free(store.objects[--store.count].object.data);
    while (delayed_count)
        free(delayed[--delayed_count].request.object.data);
    memset(store.cut_off, 0, sizeof store.cut_off);
    memset(store.failed_ns, 0, sizeof store.failed_ns);
}

static struct stored *first_from(const char *key)
{
    struct stored *stored = store.objects;
    while (stored < store.objects + store.count && strcmp(stored->key, key) < 0)
        stored++;
    return stored;
}

const struct stored *s3_find(const char *key)
{
    const struct stored *stored = first_from(key);
    return stored < store.objects + store.count && strcmp(stored->key, key) == 0 ? stored : NULL;
}

static void remove_object(struct stored *stored)
{
    free(stored->object.data);
    memmove(stored, stored + 1, (size_t)(store.objects + --store.count - stored) * sizeof *stored);
}

static void insert_object(struct stored *stored, struct s3_request *request)
{
    if (store.count == COUNT(store.objects))
        violation("the bucket has grown past %d objects", store.count);
    memmove(stored + 1, stored, (size_t)(store.objects + store.count++ - stored) * sizeof *stored);
    snprintf(request->object.etag, ETAG_BYTES, "\"%" PRIx64 "\"",
             checksum(request->object.data, request->object.size));
    *stored =
        (struct stored){.object = copy_of(&request->object), .modified_s = wall_ns() / SECOND_NS};
    snprintf(stored->key, sizeof stored->key, "%s", request->key);
}

static attn_status apply(struct s3_request *request)
{
    struct stored *place = first_from(request->key);
    const struct stored *old = s3_find(request->key);
    bool puts = strcmp(request->method, "PUT") == 0,
         deletes = strcmp(request->method, "DELETE") == 0;
    if (request->expect && (puts || store.deletes_conditionally) &&
        strcmp(request->expect, old ? old->object.etag : "") != 0)
        return ATTN_CONFLICT;
    if (!puts && !deletes) {
        if (old && strcmp(request->method, "GET") == 0)
            request->object = copy_of(&old->object);
        return old ? ATTN_OK : ATTN_NOT_FOUND;
    }
    if (old)
        remove_object(place);
    if (puts) {
        insert_object(place, request);
        store.on_write(place);
    }
    return ATTN_OK;
}

static void delay(const struct s3_request *request)
{
    if (delayed_count == COUNT(delayed))
        return;
    struct delayed *write = &delayed[delayed_count++];
    write->request = *request;
    write->request.object = copy_of(&request->object);
    snprintf(write->key, sizeof write->key, "%s", request->key);
    snprintf(write->expect, sizeof write->expect, "%s", request->expect ? request->expect : "");
}

/* The end of a key tells it from the others. */
static const char *short_key(const char *key)
{
    return strlen(key) > 85 ? key + 85 : strncmp(key, "v2/caches/", 10) == 0 ? "pointer" : key;
}

bool s3_land_a_write(void)
{
    if (!delayed_count)
        return false;
    int index = pick(delayed_count);
    struct delayed write = delayed[index];
    delayed[index] = delayed[--delayed_count];
    write.request.key = write.key;
    write.request.expect = write.request.expect ? write.expect : NULL;
    trace("    late %s %s", write.request.method, short_key(write.key));
    apply(&write.request);
    free(write.request.object.data);
    return true;
}

static bool goes_wrong(void)
{
    return world.running != NOBODY && (store.cut_off[world.running] || chance(store.fault_rate));
}

static attn_status fail(const char *method, const char *key, attn_error *error)
{
    trace("    %s %s fails", method, short_key(key));
    give_way();
    store.failed_ns[world.running] = world.now_ns;
    return attn_fail(error, ATTN_BUSY, NULL, "the store does not answer");
}

attn_status s3_send(struct s3 *s3, struct s3_request *request, struct control *control,
                    attn_error *error)
{
    (void)s3, (void)control;
    bool writes = strcmp(request->method, "PUT") == 0 || strcmp(request->method, "DELETE") == 0;
    give_way();
    while (goes_wrong()) {
        int fate = writes ? pick(3) : 0; /* it is lost, is delayed, or loses its reply */
        if (fate == 1)
            delay(request);
        if (fate == 2)
            apply(request);
        if (chance(0.7))
            return fail(request->method, request->key, error);
        give_way();
    }
    attn_status status = apply(request);
    trace("    %s %s%s", request->method, short_key(request->key),
          status == ATTN_OK         ? ""
          : status == ATTN_CONFLICT ? ": 412"
                                    : ": 404");
    give_way();
    return status == ATTN_OK ? ATTN_OK : attn_fail(error, status, NULL, "the store says no");
}

attn_status s3_list(struct s3 *s3, const char *prefix, bool brief, s3_visitor *visit, void *context,
                    struct control *control, attn_error *error)
{
    (void)s3, (void)brief, (void)control;
    struct s3_entry page[PAGE_ENTRIES];
    char from[sizeof page->key + 1];
    snprintf(from, sizeof from, "%s", prefix);
    for (int count = PAGE_ENTRIES; count == PAGE_ENTRIES;) {
        give_way();
        if (goes_wrong())
            return fail("LIST", prefix, error);
        const struct stored *stored = first_from(from);
        for (count = 0; count < PAGE_ENTRIES && stored < store.objects + store.count &&
                        strncmp(stored->key, prefix, strlen(prefix)) == 0;
             count++, stored++) {
            page[count] = (struct s3_entry){.size = (int64_t)stored->object.size,
                                            .modified_s = stored->modified_s};
            memcpy(page[count].key, stored->key, sizeof stored->key);
            memcpy(page[count].etag, stored->object.etag, ETAG_BYTES);
            snprintf(from, sizeof from, "%.255s ", stored->key);
        }
        give_way();
        for (int i = 0; i < count; i++)
            TRY(visit(context, &page[i]));
    }
    return ATTN_OK;
}

attn_status s3_open(const char *url, struct s3 **opened, attn_error *error)
{
    (void)url, (void)error;
    *opened = NULL;
    return ATTN_OK;
}

void s3_close(struct s3 *s3)
{
    (void)s3;
}

void s3_set_virtual_hosted(struct s3 *s3, bool virtual_hosted)
{
    (void)s3, (void)virtual_hosted;
}
