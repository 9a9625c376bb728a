#include "folder.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

enum { LEAST_SEGMENT_BYTES = 64 << 10, MOST_SEGMENT_BYTES = 32 << 20 };

/* ---- Opening ---- */

static bool is_indexed(void *index, uint64_t segment)
{
    return index_may_have_segment(index, segment);
}

static bool note_segment(void *any, uint64_t segment)
{
    (void)segment;
    return *(bool *)any = true;
}

static attn_status open_failure(const char *path, attn_error *error)
{
    return attn_fail(error, ATTN_INVALID, "data-dir", "the data directory %s cannot be used: %s",
                     path, strerror(errno));
}

static int open_directory(int parent, const char *path)
{
    bool made = mkdirat(parent, path, 0700) == 0;
    if (!made && errno != EEXIST)
        return -1;
    int directory = openat(parent, path, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    int above = made ? openat(directory, "..", O_RDONLY | O_DIRECTORY | O_CLOEXEC) : -1;
    if (above >= 0) {
        fsync(above);
        close(above);
    }
    return directory;
}

/* The index comes last in a backup, so all of it is there if the index is. */
static attn_status check_backup(const struct folder *folder, const char *path, attn_error *error)
{
    char text[24] = "";
    struct stat index;
    int marker = openat(folder->root, BACKUP_MARKER, O_RDONLY | O_CLOEXEC);
    if (marker < 0)
        return ATTN_OK;
    bool whole = read(marker, text, sizeof text - 1) > 0 &&
                 fstatat(folder->root, INDEX_FILE, &index, 0) == 0 &&
                 index.st_size == strtoll(text, NULL, 10);
    close(marker);
    if (!whole)
        return attn_fail(error, ATTN_DAMAGED, "data-dir",
                         "the data directory %s is from a backup that was cut off: its " INDEX_FILE
                         " is missing or short",
                         path);
    return unlinkat(folder->root, BACKUP_MARKER, 0) == 0 ? ATTN_OK : open_failure(path, error);
}

static attn_status open_files(struct folder *folder, const char *path, attn_error *error)
{
    if ((folder->root = open_directory(AT_FDCWD, path)) < 0)
        return open_failure(path, error);
    if (flock(folder->root, LOCK_EX | LOCK_NB) != 0)
        return errno != EWOULDBLOCK
                   ? open_failure(path, error)
                   : attn_fail(error, ATTN_CONFLICT, "data-dir",
                               "another attnd is using the data directory %s", path);
    TRY(check_backup(folder, path, error));
    bool has_pages = false;
    if ((folder->pages = open_directory(folder->root, "pages")) < 0 ||
        (errno = segments_sweep(folder->pages, note_segment, &has_pages)))
        return open_failure(path, error);
    /* SQLite would let others read the file. */
    int file =
        openat(folder->root, INDEX_FILE, O_RDWR | O_CLOEXEC | (has_pages ? 0 : O_CREAT), 0600);
    if (file < 0 && errno == ENOENT)
        return attn_fail(error, ATTN_DAMAGED, "data-dir",
                         "the data directory %s is damaged: it has pages, but no " INDEX_FILE,
                         path);
    if (file < 0 || close(file) != 0 || fsync(folder->root) != 0)
        return open_failure(path, error);
    char index[PATH_MAX + sizeof INDEX_FILE + 4];
    snprintf(index, sizeof index, "%s%s/" INDEX_FILE, *path == '/' ? "" : "./", path); /* no URI */
    return index_open(index, !has_pages, &folder->index, error);
}

attn_status folder_open(struct folder *folder, const char *path, int64_t limit,
                        struct cache_manager *manager, struct storage_counters *counters,
                        attn_error *error)
{
    limit = limit ? limit : INT64_MAX;
    *folder = (struct folder){manager,
                              counters,
                              CACHE_TABLE_INIT,
                              .usage.caches = &folder->caches,
                              .root = -1,
                              .pages = -1,
                              .limit = limit,
                              .segment_bytes =
                                  clamp64(limit / 64, LEAST_SEGMENT_BYTES, MOST_SEGMENT_BYTES),
                              .writer = IO_LOCK(RANK_FOLDER_WRITER),
                              .unscrubbed = true};
    TRY(open_files(folder, path, error));
    segments_sweep(folder->pages, is_indexed, folder->index);
    return ATTN_OK;
}

void folder_close(struct folder *folder)
{
    index_close(folder->index);
    close(folder->pages);
    flock(folder->root, LOCK_UN); /* a forked child may have the descriptor too */
    close(folder->root);
    usage_free(&folder->usage);
}

/* ---- Changing ---- */

static void request_scrub(struct folder *folder)
{
    struct lru *lru = &folder->manager->lru;
    mutex_lock(&lru->mutex);
    folder->unscrubbed = true;
    pthread_cond_signal(&lru->dirtied);
    mutex_unlock(&lru->mutex);
}

void folder_end_backup(struct folder *folder)
{
    io_lock_take_patiently(&folder->writer);
    folder->backups--;
    segments_sweep(folder->pages, is_indexed, folder->index);
    io_lock_release(&folder->writer);
    request_scrub(folder);
}

attn_status folder_revise(struct folder *folder, const struct revision *revision, attn_error *error)
{
    struct outcome outcome;
    attn_status status = index_revise(folder->index, revision, &outcome, error);
    for (int64_t i = 0; status == ATTN_OK && i < revision->segment_count; i++)
        usage_add(&folder->usage, revision->segments[i]);
    if (status == ATTN_OK && revision->scrubbed)
        usage_resize(&folder->usage, revision->scrubbed->number, revision->scrubbed->bytes);
    folder->erasures += outcome.unused_count > 0;
    for (size_t i = 0; i < outcome.unused_count; i++) {
        page_pool_forget(&folder->manager->pool, outcome.unused[i], 0, INT64_MAX);
        usage_resize(&folder->usage, outcome.unused[i], 0);
        if (!folder->backups)
            segment_remove(folder->pages, outcome.unused[i]);
    }
    free(outcome.unused);
    if (outcome.dead_pages)
        request_scrub(folder);
    return status;
}

attn_status folder_attach(struct folder *folder, attn_cache *cache, const struct cache_row *row,
                          struct bucket *bucket, attn_error *error)
{
    struct cache_state *state = malloc(sizeof *state + strlen(row->name) + 1);
    if (!state) {
        attn_cache_destroy(cache);
        return out_of_memory(error);
    }
    *state =
        (struct cache_state){row->key,
                             cache,
                             bucket,
                             folder,
                             .ttl_s = row->ttl_s,
                             .sync = IO_LOCK(RANK_CACHE_SYNC),
                             .record = row->record,
                             .incarnation = row->record.confirmed ? row->record.incarnation : 0,
                             .may_be_in_bucket = row->record.incarnation,
                             .defined_at = row->record.defined_at,
                             .used_ns = now_ns()};
    memcpy(state->name, row->name, strlen(row->name) + 1);
    cache->sequence_ttl_s = row->sequence_ttl_s;
    cache->pager_state = state;
    if (cache_table_add(&folder->caches, state))
        return ATTN_OK;
    attn_cache_destroy(cache);
    free(state);
    return out_of_memory(error);
}

void folder_detach(attn_cache *cache)
{
    struct cache_state *state = cache_state(cache);
    if (!state)
        return;
    cache_table_remove(&state->folder->caches, state);
    io_lock_take_patiently(&state->folder->writer);
    cache_unlist(cache);
    io_lock_release(&state->folder->writer);
    free(state);
}

struct cache_row cache_row_of(const attn_cache *cache)
{
    const struct cache_state *state = cache_state(cache);
    return (struct cache_row){state->key,   state->name,           cache->text,
                              state->ttl_s, cache->sequence_ttl_s, state->record};
}

attn_status folder_define(attn_cache *cache, const struct cache_record *record, attn_error *error)
{
    struct cache_state *state = cache_state(cache);
    io_lock_take_patiently(&state->folder->writer);
    struct cache_row row = cache_row_of(cache);
    row.record = *record;
    attn_status status =
        state->dropped ? ATTN_OK
                       : folder_revise(state->folder, &(struct revision){.define = &row}, error);
    if (status == ATTN_OK) {
        state->record = *record;
        state->may_be_in_bucket = record->incarnation;
        state->defined_at = record->defined_at;
    }
    io_lock_release(&state->folder->writer);
    return status;
}

attn_status folder_drop(attn_cache *cache, struct control *control, attn_error *error)
{
    struct cache_state *state = cache_state(cache);
    TRY(io_lock_take(&state->folder->writer, control, error));
    attn_status status =
        folder_revise(state->folder, &(struct revision){.erase_cache = state->key}, error);
    if (status == ATTN_OK)
        state->dropped = true;
    io_lock_release(&state->folder->writer);
    return status;
}

attn_status folder_erase(attn_cache *cache, const struct sequence_name *name,
                         struct control *control, attn_error *error)
{
    struct folder *folder = cache_state(cache)->folder;
    struct entry_row row = {{.key = cache_state(cache)->key}, .name = *name};
    TRY(io_lock_take(&folder->writer, control, error));
    attn_status status =
        folder_revise(folder, &(struct revision){.erase = &row, .erase_count = 1}, error);
    io_lock_release(&folder->writer);
    return status;
}

attn_status folder_read_row(const attn_cache *cache, const struct sequence_name *name,
                            struct entry_row *row, attn_error *error)
{
    const struct cache_state *state = cache_state(cache);
    *row = (struct entry_row){{.key = state->key}, .name = *name};
    attn_status status = index_get(state->folder->index, row, error);
    if (status == ATTN_OK && !row->manifest && (name->id == BLOCK_ID || state->dropped))
        return attn_fail(error, ATTN_NOT_FOUND, "name", "cache '%s' has been deleted", state->name);
    if (status == ATTN_OK && row->manifest &&
        manifest_is_sound(row->manifest, row->size, cache, name))
        return ATTN_OK;
    free(row->manifest);
    row->manifest = NULL;
    if (status != ATTN_OK && status != ATTN_DAMAGED)
        return status;
    return report_damage(state->folder->counters, state->name, name->id,
                         "its entry in the index fails its checksum", error);
}
