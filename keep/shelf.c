/* The shelf's life, its caches, and the thread that writes in the background. */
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

attn_status turn_take(struct shelf *shelf, struct control *control, attn_error *error)
{
    bool proceed = true;
    pthread_mutex_lock(&shelf->lock);
    shelf->waiting++;
    while (proceed && shelf->turn_taken)
        proceed = control_wait(control, &shelf->changed, &shelf->lock);
    shelf->waiting--;
    shelf->turn_taken |= proceed;
    pthread_mutex_unlock(&shelf->lock);
    return proceed ? ATTN_OK : control_explain(control, control->status, error);
}

void turn_give(struct shelf *shelf)
{
    pthread_mutex_lock(&shelf->lock);
    shelf->turn_taken = false;
    pthread_cond_broadcast(&shelf->changed);
    pthread_mutex_unlock(&shelf->lock);
}

void shelf_complain(struct shelf *shelf, const attn_error *error)
{
    shelf->counters.failures++;
    pthread_mutex_lock(&shelf->lock);
    bool quiet = shelf->complained_ns && ms_since(shelf->complained_ns) < QUIET_MS;
    shelf->complained_ns = quiet ? shelf->complained_ns : now_ns();
    pthread_mutex_unlock(&shelf->lock);
    if (!quiet)
        warnx("warning: %s", error->message);
}

/* Requests come first: it takes the turn only when none waits. */
static void *write_in_background(void *context)
{
    struct shelf *shelf = context;
    pthread_mutex_lock(&shelf->lock);
    while (shelf->running) {
        attn_status status = ATTN_NOT_FOUND;
        if (!shelf->turn_taken && !shelf->waiting) {
            attn_error error;
            shelf->turn_taken = true;
            pthread_mutex_unlock(&shelf->lock);
            status = write_unsaved(shelf, now_ns() - DELAY_MS * INT64_C(1000000), &error);
            turn_give(shelf);
            if (status != ATTN_OK && status != ATTN_NOT_FOUND)
                shelf_complain(shelf, &error);
            pthread_mutex_lock(&shelf->lock);
        }
        struct timespec until = timespec_in(TICK_MS * INT64_C(1000000));
        while (status != ATTN_OK && shelf->running &&
               pthread_cond_clockwait(&shelf->changed, &shelf->lock, CLOCK_MONOTONIC, &until) == 0)
            continue;
    }
    pthread_mutex_unlock(&shelf->lock);
    return NULL;
}

/* ---- Caches ---- */

static attn_status attach(struct shelf *shelf, attn_cache *cache, const char *name, double ttl_s,
                          int64_t key, attn_error *error)
{
    struct kept_cache *kept = malloc(sizeof *kept + strlen(name) + 1);
    if (!kept)
        return out_of_memory(error);
    pthread_mutex_lock(&shelf->lock);
    shelf->last_key = key ? key : shelf->last_key + 1;
    *kept = (struct kept_cache){shelf->last_key, shelf, cache, .ttl_s = ttl_s};
    memcpy(kept->name, name, strlen(name) + 1);
    cache->kept = tsearch(kept, &shelf->by_key, compare_ids) ? kept : NULL;
    pthread_mutex_unlock(&shelf->lock);
    if (cache->kept)
        return ATTN_OK;
    free(kept);
    return out_of_memory(error);
}

attn_status shelf_attach(struct shelf *shelf, attn_cache *cache, const char *name, double ttl_s,
                         attn_error *error)
{
    return attach(shelf, cache, name, ttl_s, 0, error);
}

static void detach(attn_cache *cache)
{
    struct shelf *shelf = cache->kept->shelf;
    turn_take(shelf, &(struct control){0}, &(attn_error){0});
    residents_unlist(cache);
    pthread_mutex_lock(&shelf->lock);
    tdelete(cache->kept, &shelf->by_key, compare_ids);
    pthread_mutex_unlock(&shelf->lock);
    turn_give(shelf);
    free(cache->kept);
}

attn_cache *shelf_find(struct shelf *shelf, int64_t key)
{
    pthread_mutex_lock(&shelf->lock);
    struct kept_cache **node = tfind(&key, &shelf->by_key, compare_ids);
    attn_cache *cache = node ? (*node)->cache : NULL;
    pthread_mutex_unlock(&shelf->lock);
    return cache;
}

attn_status shelf_define(attn_cache *cache, double ttl_s, attn_error *error)
{
    struct shelf *shelf = cache->kept->shelf;
    cache->kept->ttl_s = ttl_s;
    TRY(turn_take(shelf, &(struct control){0}, error));
    struct cache_row row = cache_row_of(cache);
    attn_status status =
        cache->kept->dropped
            ? ATTN_OK
            : index_revise(shelf->index, &(struct revision){.define = &row}, error);
    turn_give(shelf);
    return status;
}

attn_status shelf_drop(attn_cache *cache, bool everywhere, struct control *control,
                       attn_error *error)
{
    struct shelf *shelf = cache->kept->shelf;
    struct control patient = {0}; /* once the bucket has changed, no deadline counts */
    if (everywhere && shelf->bucket)
        TRY(mirror_drop(cache, control, error));
    TRY(turn_take(shelf, shelf->bucket ? &patient : control, error));
    attn_status status =
        index_revise(shelf->index, &(struct revision){.erase_cache = cache->kept->key}, error);
    if (status == ATTN_OK)
        cache->kept->dropped = true;
    turn_give(shelf);
    return status;
}

/* ---- Sequences ---- */

attn_status erase_row(const attn_cache *cache, const struct sequence_name *name,
                      struct control *control, attn_error *error)
{
    struct shelf *shelf = cache->kept->shelf;
    struct entry_row row = {cache_row_of(cache), .name = *name};
    TRY(turn_take(shelf, control, error));
    attn_status status =
        index_revise(shelf->index, &(struct revision){.erase = &row, .erase_count = 1}, error);
    turn_give(shelf);
    return status;
}

static attn_status erase(struct stored_sequence *sequence, bool everywhere, struct control *control,
                         attn_error *error)
{
    struct control patient = {0}; /* once the bucket has changed, no deadline counts */
    if (everywhere && sequence->cache->kept->shelf->bucket &&
        (sequence->keeping.version > AHEAD || sequence->keeping.sent)) {
        TRY(mirror_erase(sequence, control, error));
        control = &patient;
    }
    return sequence->keeping.shelved ? erase_row(sequence->cache, &sequence->name, control, error)
                                     : ATTN_OK;
}

static attn_status save_claimed(struct transaction *transaction, void *context, attn_error *error)
{
    struct shelf *shelf = context;
    struct stored_sequence *sequence = transaction->drafts->sequence;
    struct residents *residents = &shelf->store->residents;
    if (!sequence)
        return no_such_sequence(transaction->drafts->id, NULL, error);
    struct batch batch = {0};
    TRY(turn_take(shelf, transaction->payer.control, error));
    pthread_mutex_lock(&residents->lock);
    bool added = !sequence->unsaved || batch_add(&batch, sequence);
    pthread_mutex_unlock(&residents->lock);
    attn_status status = added ? batch_write(shelf, &batch, error) : out_of_memory(error);
    turn_give(shelf);
    TRY(status);
    return shelf->bucket && sequence->keeping.shelved
               ? mirror_push(sequence, transaction->payer.control, error)
               : ATTN_OK;
}

attn_status shelf_save(attn_cache *cache, int64_t id, struct control *control, attn_error *error)
{
    return transact(cache, &(struct draft){id, .need = NEEDS_EXISTENCE}, 1, true, save_claimed,
                    cache->kept->shelf, control, error);
}

/* ---- Opening and closing ---- */

struct restoring {
    struct shelf *shelf;
    cache_taker *take;
    void *context;
    attn_cache *cache; /* the latest */
};

static attn_status restore_cache(void *context, const struct cache_row *row, attn_error *error)
{
    struct restoring *restoring = context;
    struct cache_design *design;
    TRY(design_from_text(row->design, &design, error));
    attn_status status = cache_create(restoring->shelf->store, design, &restoring->cache, error);
    free(design);
    TRY(status);
    restoring->cache->sequence_ttl_s = row->sequence_ttl_s;
    TRY(attach(restoring->shelf, restoring->cache, row->name, row->ttl_s, row->key, error));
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
    struct shelf *shelf = context;
    store_forget_segment(shelf->store, segment);
    segment_remove(shelf->folder, segment);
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

static attn_status open_index(struct shelf *shelf, const char *folder, attn_error *error)
{
    if ((shelf->root = open_folder(AT_FDCWD, folder)) < 0)
        return folder_failure(folder, error);
    if (flock(shelf->root, LOCK_EX | LOCK_NB) != 0)
        return errno != EWOULDBLOCK
                   ? folder_failure(folder, error)
                   : attn_fail(error, ATTN_CONFLICT, "data-dir",
                               "another attnd is using the data folder %s", folder);
    bool has_pages = false;
    if ((shelf->folder = open_folder(shelf->root, "pages")) < 0 ||
        (errno = segments_sweep(shelf->folder, note_segment, &has_pages)))
        return folder_failure(folder, error);
    /* SQLite would let others read the file. */
    int file =
        openat(shelf->root, INDEX_FILE, O_RDWR | O_CLOEXEC | (has_pages ? 0 : O_CREAT), 0600);
    if (file < 0 && errno == ENOENT)
        return attn_fail(error, ATTN_DAMAGED, "data-dir",
                         "the data folder %s is damaged: it has pages, but no " INDEX_FILE, folder);
    if (file < 0 || close(file) != 0 || fsync(shelf->root) != 0)
        return folder_failure(folder, error);
    char path[PATH_MAX + sizeof INDEX_FILE + 4];
    snprintf(path, sizeof path, "%s%s/" INDEX_FILE, *folder == '/' ? "" : "./",
             folder); /* and so no URI */
    return index_open(path, !has_pages, retire, shelf, &shelf->index, error);
}

attn_status shelf_open(const struct shelf_settings *settings, struct store *store,
                       cache_taker *take, void *context, struct shelf **opened, attn_error *error)
{
    struct shelf *shelf = *opened = malloc(sizeof *shelf);
    struct timespec calendar;
    if (!shelf)
        return out_of_memory(error);
    clock_gettime(CLOCK_REALTIME, &calendar);
    int64_t limit = settings->limit ? settings->limit : INT64_MAX;
    *shelf = (struct shelf){
        {keeper_recall, keeper_recall_block, erase, keeper_spill, keeper_admit, detach,
         settings->store_url != NULL},
        store,
        .root = -1,
        .folder = -1,
        .limit = limit,
        .segment_bytes = clamp64(limit / 64, LEAST_SEGMENT_BYTES, MOST_SEGMENT_BYTES),
        .epoch_ns = calendar.tv_sec * INT64_C(1000000000) + calendar.tv_nsec - now_ns(),
        .lock = PTHREAD_MUTEX_INITIALIZER,
        .changed = PTHREAD_COND_INITIALIZER};
    if (settings->store_url)
        TRY(bucket_open(settings->store_url, &shelf->bucket, error));
    TRY(open_index(shelf, settings->folder, error));
    store->residents.keeper = &shelf->keeper;
    struct restoring restoring = {shelf, take, context, NULL};
    TRY(index_visit(shelf->index,
                    &(struct index_visitor){restore_cache, restore_sequence, &restoring}, error));
    segments_sweep(shelf->folder, is_indexed, shelf->index);
    shelf->running = true;
    if (pthread_create(&shelf->thread, NULL, write_in_background, shelf) == 0)
        return ATTN_OK;
    shelf->running = false;
    return out_of_memory(error);
}

attn_status shelf_finish(struct shelf *shelf, attn_error *error)
{
    pthread_mutex_lock(&shelf->lock);
    shelf->running = false;
    pthread_cond_broadcast(&shelf->changed);
    pthread_mutex_unlock(&shelf->lock);
    pthread_join(shelf->thread, NULL);
    attn_status status;
    while ((status = write_unsaved(shelf, INT64_MAX, error)) == ATTN_OK)
        continue;
    return status == ATTN_NOT_FOUND ? ATTN_OK : status;
}

void shelf_close(struct shelf *shelf)
{
    if (!shelf)
        return;
    shelf->store->residents.keeper = NULL;
    index_close(shelf->index);
    bucket_close(shelf->bucket);
    close(shelf->folder);
    close(shelf->root);
    free(shelf);
}

const struct shelf_counters *shelf_counters(const struct shelf *shelf)
{
    return &shelf->counters;
}

int64_t shelf_bytes(const struct shelf *shelf)
{
    return index_folder_bytes(shelf->index);
}
