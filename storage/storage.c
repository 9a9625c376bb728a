/* The storage's life, its caches, and the thread that writes in the background. */
#include "bucket.h"
#include "core/cache/transaction.h"
#include "keeping.h"

#include <err.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <search.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#define INDEX_FILE "index.sqlite"

enum {
    /* A sequence is written this long after it first changes, since that rewrites its last pages.
     */
    DELAY_MS = 5000,
    TICK_MS = 250,
    QUIET_MS = 10000, /* between complaints */
    LEAST_SEGMENT_BYTES = 64 << 10,
    MOST_SEGMENT_BYTES = 32 << 20,
};

attn_status turn_take(struct storage *storage, struct control *control, attn_error *error)
{
    bool proceed = true;
    pthread_mutex_lock(&storage->mutex);
    storage->waiting++;
    while (proceed && storage->turn_taken)
        proceed = control_wait(control, &storage->changed, &storage->mutex);
    storage->waiting--;
    storage->turn_taken |= proceed;
    pthread_mutex_unlock(&storage->mutex);
    return proceed ? ATTN_OK : control_explain(control, control->status, error);
}

void turn_give(struct storage *storage)
{
    pthread_mutex_lock(&storage->mutex);
    storage->turn_taken = false;
    pthread_cond_broadcast(&storage->changed);
    pthread_mutex_unlock(&storage->mutex);
}

void storage_complain(struct storage *storage, const attn_error *error)
{
    storage->counters.failures++;
    pthread_mutex_lock(&storage->mutex);
    bool quiet = storage->complained_ns && ms_since(storage->complained_ns) < QUIET_MS;
    storage->complained_ns = quiet ? storage->complained_ns : now_ns();
    pthread_mutex_unlock(&storage->mutex);
    if (!quiet)
        warnx("warning: %s", error->message);
}

/* Requests come first: it takes the turn only when none waits. */
static void *write_in_background(void *context)
{
    struct storage *storage = context;
    pthread_mutex_lock(&storage->mutex);
    while (storage->running) {
        attn_status status = ATTN_NOT_FOUND;
        if (!storage->turn_taken && !storage->waiting) {
            attn_error error;
            storage->turn_taken = true;
            pthread_mutex_unlock(&storage->mutex);
            status = write_unsaved(storage, now_ns() - DELAY_MS * INT64_C(1000000), &error);
            turn_give(storage);
            if (status != ATTN_OK && status != ATTN_NOT_FOUND)
                storage_complain(storage, &error);
            pthread_mutex_lock(&storage->mutex);
        }
        struct timespec until = timespec_in(TICK_MS * INT64_C(1000000));
        while (status != ATTN_OK && storage->running &&
               pthread_cond_clockwait(&storage->changed, &storage->mutex, CLOCK_MONOTONIC,
                                      &until) == 0)
            continue;
    }
    pthread_mutex_unlock(&storage->mutex);
    return NULL;
}

/* ---- Caches ---- */

static attn_status attach(struct storage *storage, attn_cache *cache, const char *name,
                          double ttl_s, int64_t key, attn_error *error)
{
    struct kept_cache *kept = malloc(sizeof *kept + strlen(name) + 1);
    if (!kept)
        return out_of_memory(error);
    pthread_mutex_lock(&storage->mutex);
    storage->last_key = key ? key : storage->last_key + 1;
    *kept = (struct kept_cache){storage->last_key, storage, cache, .ttl_s = ttl_s};
    memcpy(kept->name, name, strlen(name) + 1);
    cache->kept = tsearch(kept, &storage->by_key, compare_ids) ? kept : NULL;
    pthread_mutex_unlock(&storage->mutex);
    if (cache->kept)
        return ATTN_OK;
    free(kept);
    return out_of_memory(error);
}

attn_status storage_attach(struct storage *storage, attn_cache *cache, const char *name,
                           double ttl_s, attn_error *error)
{
    return attach(storage, cache, name, ttl_s, 0, error);
}

static void detach(attn_cache *cache)
{
    struct storage *storage = cache->kept->storage;
    turn_take(storage, &(struct control){0}, &(attn_error){0});
    residents_unlist(cache);
    pthread_mutex_lock(&storage->mutex);
    tdelete(cache->kept, &storage->by_key, compare_ids);
    pthread_mutex_unlock(&storage->mutex);
    turn_give(storage);
    free(cache->kept);
}

attn_cache *storage_find(struct storage *storage, int64_t key)
{
    pthread_mutex_lock(&storage->mutex);
    struct kept_cache **node = tfind(&key, &storage->by_key, compare_ids);
    attn_cache *cache = node ? (*node)->cache : NULL;
    pthread_mutex_unlock(&storage->mutex);
    return cache;
}

attn_status storage_define(attn_cache *cache, double ttl_s, attn_error *error)
{
    struct storage *storage = cache->kept->storage;
    cache->kept->ttl_s = ttl_s;
    TRY(turn_take(storage, &(struct control){0}, error));
    struct cache_row row = cache_row_of(cache);
    attn_status status =
        cache->kept->dropped
            ? ATTN_OK
            : index_revise(storage->index, &(struct revision){.define = &row}, error);
    turn_give(storage);
    return status;
}

attn_status storage_drop(attn_cache *cache, bool everywhere, struct control *control,
                         attn_error *error)
{
    struct storage *storage = cache->kept->storage;
    struct control patient = {0}; /* once the bucket has changed, no deadline counts */
    if (everywhere && storage->bucket)
        TRY(mirror_drop(cache, control, error));
    TRY(turn_take(storage, storage->bucket ? &patient : control, error));
    attn_status status =
        index_revise(storage->index, &(struct revision){.erase_cache = cache->kept->key}, error);
    if (status == ATTN_OK)
        cache->kept->dropped = true;
    turn_give(storage);
    return status;
}

/* ---- Sequences ---- */

attn_status erase_row(const attn_cache *cache, const struct sequence_name *name,
                      struct control *control, attn_error *error)
{
    struct storage *storage = cache->kept->storage;
    struct entry_row row = {cache_row_of(cache), .name = *name};
    TRY(turn_take(storage, control, error));
    attn_status status =
        index_revise(storage->index, &(struct revision){.erase = &row, .erase_count = 1}, error);
    turn_give(storage);
    return status;
}

static attn_status erase(struct cached_sequence *sequence, bool everywhere, struct control *control,
                         attn_error *error)
{
    struct control patient = {0}; /* once the bucket has changed, no deadline counts */
    if (everywhere && sequence->cache->kept->storage->bucket &&
        (sequence->keeping.version > AHEAD || sequence->keeping.sent)) {
        TRY(mirror_erase(sequence, control, error));
        control = &patient;
    }
    return sequence->keeping.shelved ? erase_row(sequence->cache, &sequence->name, control, error)
                                     : ATTN_OK;
}

static attn_status save_locked(struct transaction *transaction, void *context, attn_error *error)
{
    struct storage *storage = context;
    struct cached_sequence *sequence = transaction->updates->sequence;
    struct residents *residents = &storage->page_pool->residents;
    if (!sequence)
        return no_such_sequence(transaction->updates->id, NULL, error);
    struct batch batch = {0};
    TRY(turn_take(storage, transaction->allocator.control, error));
    pthread_mutex_lock(&residents->mutex);
    bool added = !sequence->unsaved || batch_add(&batch, sequence);
    pthread_mutex_unlock(&residents->mutex);
    attn_status status = added ? batch_write(storage, &batch, error) : out_of_memory(error);
    turn_give(storage);
    TRY(status);
    return storage->bucket && sequence->keeping.shelved
               ? mirror_push(sequence, transaction->allocator.control, error)
               : ATTN_OK;
}

attn_status storage_save(attn_cache *cache, int64_t id, bool replace, struct control *control,
                         attn_error *error)
{
    (void)replace;
    return transact(cache, &(struct update){id, .need = NEEDS_EXISTENCE}, 1, true, save_locked,
                    cache->kept->storage, control, error);
}

/* ---- Opening and closing ---- */

struct restoring {
    struct storage *storage;
    cache_taker *take;
    void *context;
    attn_cache *cache; /* the latest */
};

static attn_status restore_cache(void *context, const struct cache_row *row, attn_error *error)
{
    struct restoring *restoring = context;
    struct cache_config *config;
    TRY(cache_config_from_text(row->config, &config, error));
    attn_status status =
        cache_create(restoring->storage->page_pool, config, &restoring->cache, error);
    free(config);
    TRY(status);
    restoring->cache->sequence_ttl_s = row->sequence_ttl_s;
    TRY(attach(restoring->storage, restoring->cache, row->name, row->ttl_s, row->key, error));
    return restoring->take(restoring->context, row->name, restoring->cache, row->ttl_s, error);
}

static attn_status restore_sequence(void *context, const struct entry_row *row, attn_error *error)
{
    attn_cache *cache = ((struct restoring *)context)->cache;
    struct entry_row known = *row;
    if (!manifest_is_sound(row->manifest, row->size, cache)) { /* each use of it will say so too */
        report_damage(cache, row->name.id, "its entry in the index fails its checksum", error);
        known.manifest = NULL;
    }
    return take_outline(cache, &known, true, &(struct control){0}, error);
}

static void retire(void *context, uint64_t segment)
{
    struct storage *storage = context;
    page_pool_forget_segment(storage->page_pool, segment);
    segment_remove(storage->folder, segment);
}

static bool is_indexed(void *index, uint64_t segment)
{
    return index_may_have_segment(index, segment);
}

static bool note_segment(void *any, uint64_t segment)
{
    (void)segment;
    return *(bool *)any = true;
}

static attn_status folder_failure(const char *path, attn_error *error)
{
    return attn_fail(error, ATTN_INVALID, "data-dir", "the data folder %s cannot be used: %s", path,
                     strerror(errno));
}

static int open_folder(int parent, const char *path)
{
    bool made = mkdirat(parent, path, 0700) == 0;
    if (!made && errno != EEXIST)
        return -1;
    int folder = openat(parent, path, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    int above = made ? openat(folder, "..", O_RDONLY | O_DIRECTORY | O_CLOEXEC) : -1;
    if (above >= 0) {
        fsync(above);
        close(above);
    }
    return folder;
}

static attn_status open_index(struct storage *storage, const char *folder, attn_error *error)
{
    if ((storage->root = open_folder(AT_FDCWD, folder)) < 0)
        return folder_failure(folder, error);
    if (flock(storage->root, LOCK_EX | LOCK_NB) != 0)
        return errno != EWOULDBLOCK
                   ? folder_failure(folder, error)
                   : attn_fail(error, ATTN_CONFLICT, "data-dir",
                               "another attnd is using the data folder %s", folder);
    bool has_pages = false;
    if ((storage->folder = open_folder(storage->root, "pages")) < 0 ||
        (errno = segments_sweep(storage->folder, note_segment, &has_pages)))
        return folder_failure(folder, error);
    /* SQLite would let others read the file. */
    int file =
        openat(storage->root, INDEX_FILE, O_RDWR | O_CLOEXEC | (has_pages ? 0 : O_CREAT), 0600);
    if (file < 0 && errno == ENOENT)
        return attn_fail(error, ATTN_DAMAGED, "data-dir",
                         "the data folder %s is damaged: it has pages, but no " INDEX_FILE, folder);
    if (file < 0 || close(file) != 0 || fsync(storage->root) != 0)
        return folder_failure(folder, error);
    char path[PATH_MAX + sizeof INDEX_FILE + 4];
    snprintf(path, sizeof path, "%s%s/" INDEX_FILE, *folder == '/' ? "" : "./",
             folder); /* and so no URI */
    return index_open(path, !has_pages, retire, storage, &storage->index, error);
}

attn_status storage_open(const struct storage_settings *settings, struct page_pool *page_pool,
                         cache_taker *take, void *context, struct storage **opened,
                         attn_error *error)
{
    struct storage *storage = *opened = malloc(sizeof *storage);
    struct timespec calendar;
    if (!storage)
        return out_of_memory(error);
    clock_gettime(CLOCK_REALTIME, &calendar);
    int64_t limit = settings->limit ? settings->limit : INT64_MAX;
    *storage = (struct storage){
        {keeper_recall, keeper_recall_block, erase, keeper_spill, keeper_admit, detach,
         settings->store_url != NULL},
        page_pool,
        .root = -1,
        .folder = -1,
        .limit = limit,
        .segment_bytes = clamp64(limit / 64, LEAST_SEGMENT_BYTES, MOST_SEGMENT_BYTES),
        .epoch_ns = calendar.tv_sec * INT64_C(1000000000) + calendar.tv_nsec - now_ns(),
        .mutex = PTHREAD_MUTEX_INITIALIZER,
        .changed = PTHREAD_COND_INITIALIZER};
    if (settings->store_url)
        TRY(bucket_open(settings->store_url, &storage->bucket, error));
    TRY(open_index(storage, settings->folder, error));
    page_pool->residents.keeper = &storage->keeper;
    struct restoring restoring = {storage, take, context, NULL};
    TRY(index_visit(storage->index,
                    &(struct index_visitor){restore_cache, restore_sequence, &restoring}, error));
    segments_sweep(storage->folder, is_indexed, storage->index);
    storage->running = true;
    if (pthread_create(&storage->thread, NULL, write_in_background, storage) == 0)
        return ATTN_OK;
    storage->running = false;
    return out_of_memory(error);
}

attn_status storage_finish(struct storage *storage, attn_error *error)
{
    if (!storage->running)
        return ATTN_OK;
    pthread_mutex_lock(&storage->mutex);
    storage->running = false;
    pthread_cond_broadcast(&storage->changed);
    pthread_mutex_unlock(&storage->mutex);
    pthread_join(storage->thread, NULL);
    attn_status status;
    while ((status = write_unsaved(storage, INT64_MAX, error)) == ATTN_OK)
        continue;
    return status == ATTN_NOT_FOUND ? ATTN_OK : status;
}

void storage_close(struct storage *storage)
{
    if (!storage)
        return;
    storage->page_pool->residents.keeper = NULL;
    index_close(storage->index);
    bucket_close(storage->bucket);
    close(storage->folder);
    close(storage->root);
    free(storage);
}

const struct storage_counters *storage_counters(const struct storage *storage)
{
    return &storage->counters;
}

int64_t storage_bytes(const struct storage *storage)
{
    return index_folder_bytes(storage->index);
}
