#include "backup.h"

#include "scrub.h"
#include "write.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <tar.h>
#include <unistd.h>

#define INDEX_COPY     "index.backup"
#define FIRST_PAUSE_NS (SECOND_NS / 20)

enum { RECORD = 512, END_BYTES = 2 * RECORD, IDLE_FACTOR = 9 };

struct backup {
    struct folder *folder;
    bool holds_files;
    struct segment *segments;
    int64_t segment_count, time_s;
    int index;
    int64_t index_bytes;
    char marker[24];

    int64_t member, offset; /* that is read next; the offset counts the member's header */
    int file;               /* of the present segment */
    int64_t unlocks, cpu_ns;
};

/* ---- Taking the state ---- */

struct batches {
    struct batch *at;
    size_t count;
};

/* No sequence is locked, so all can be read. False if memory ran out. */
static bool snapshot_all(struct lru *lru, struct batches *batches)
{
    bool fits = true;
    mutex_lock(&lru->mutex);
    while (fits && !TAILQ_EMPTY(&lru->dirty)) {
        struct batch *at = reallocarray(batches->at, batches->count + 1, sizeof *at);
        if (!(fits = at))
            break;
        struct batch *batch = &(batches->at = at)[batches->count++];
        for (batch->count = 0; fits && batch->count < BATCH_ENTRIES && !TAILQ_EMPTY(&lru->dirty);)
            fits = batch_add(batch, TAILQ_FIRST(&lru->dirty));
    }
    mutex_unlock(&lru->mutex);
    return fits;
}

/* A long call must not hold the others up. So a pause is given up if it takes too long, and the
 * next comes after four times that, and may last twice as long. */
static attn_status pause_calls(struct lru *lru, struct control *control, attn_error *error)
{
    for (int64_t pause_ns = FIRST_PAUSE_NS; !lru_pause(lru, now_ns() + pause_ns, control);
         pause_ns *= 2)
        if (!control_sleep(control, now_ns() + 4 * pause_ns))
            return control_explain(control, control->status, error);
    return ATTN_OK;
}

static attn_status copy_index(struct backup *backup, attn_error *error)
{
    struct folder *folder = backup->folder;
    backup->index = openat(folder->root, INDEX_COPY, O_RDWR | O_CREAT | O_TRUNC | O_CLOEXEC, 0600);
    if (backup->index < 0)
        return write_failure(errno, error);
    attn_status status = index_copy(folder->index, INDEX_COPY, error);
    unlinkat(folder->root, INDEX_COPY, 0);
    TRY(status);
    backup->index_bytes = lseek(backup->index, 0, SEEK_END);
    snprintf(backup->marker, sizeof backup->marker, "%" PRId64 "\n", backup->index_bytes);
    return index_list_segments(folder->index, &backup->segments, &backup->segment_count, error);
}

/* It needs the writer lock, and ends the pause. */
static attn_status take_state(struct backup *backup, attn_error *error)
{
    struct folder *folder = backup->folder;
    struct batches batches = {0};
    attn_status status =
        snapshot_all(&folder->manager->lru, &batches) ? ATTN_OK : out_of_memory(error);
    lru_resume(&folder->manager->lru);
    for (size_t i = 0; i < batches.count; i++) {
        attn_status written = batch_write(folder, &batches.at[i], error);
        status = status == ATTN_OK ? written : status;
    }
    free(batches.at);
    while (status == ATTN_OK)
        status = scrub_a_segment(folder, error);
    TRY(status == ATTN_NOT_FOUND ? copy_index(backup, error) : status);
    folder->backups++;
    backup->holds_files = true;
    return ATTN_OK;
}

attn_status backup_open(struct folder *folder, struct backup **opened, struct control *control,
                        attn_error *error)
{
    struct backup *backup = *opened = malloc(sizeof *backup);
    if (!backup)
        return out_of_memory(error);
    *backup = (struct backup){folder, .time_s = wall_ns() / SECOND_NS, .index = -1, .file = -1};
    TRY(pause_calls(&folder->manager->lru, control, error));
    io_lock_take_patiently(&folder->writer);
    attn_status status = ATTN_BUSY;
    if (folder->backups) { /* whose files could not be scrubbed */
        lru_resume(&folder->manager->lru);
        attn_fail(error, status, NULL, "another backup is under way; try again");
    } else {
        status = take_state(backup, error);
    }
    io_lock_release(&folder->writer);
    return status;
}

static void release_files(struct backup *backup)
{
    if (backup->holds_files)
        folder_end_backup(backup->folder);
    backup->holds_files = false;
}

void backup_close(struct backup *backup)
{
    if (!backup)
        return;
    release_files(backup);
    close(backup->index);
    close(backup->file);
    free(backup->segments);
    free(backup);
}

/* ---- The tar ---- */

struct member {
    char name[32];
    int64_t bytes;
    char type;
};

enum { MARKER, PAGES, FIRST_SEGMENT };

static int64_t member_count(const struct backup *backup)
{
    return FIRST_SEGMENT + backup->segment_count + 1;
}

static struct member member_at(const struct backup *backup, int64_t number)
{
    if (number == MARKER)
        return (struct member){BACKUP_MARKER, (int64_t)strlen(backup->marker), REGTYPE};
    if (number == PAGES)
        return (struct member){"pages/", 0, DIRTYPE};
    if (number == member_count(backup) - 1)
        return (struct member){INDEX_FILE, backup->index_bytes, REGTYPE};
    struct segment segment = backup->segments[number - FIRST_SEGMENT];
    struct member member = {.bytes = segment.bytes, .type = REGTYPE};
    snprintf(member.name, sizeof member.name, "pages/%s", segment_name(segment.number).text);
    return member;
}

/* With its header and padding. The last is followed by the end of the archive. */
static int64_t member_span(const struct backup *backup, int64_t number)
{
    return RECORD + round_up(member_at(backup, number).bytes, RECORD) +
           (number == member_count(backup) - 1 ? END_BYTES : 0);
}

int64_t backup_bytes(const struct backup *backup)
{
    int64_t bytes = 0;
    for (int64_t number = 0; number < member_count(backup); number++)
        bytes += member_span(backup, number);
    return bytes;
}

/* POSIX's ustar. The checksum counts its own field as spaces. */
static void write_header(char header[RECORD], const struct member *member, int64_t time_s)
{
    enum { MODE = 100, SIZE = 124, TIME = 136, CHECKSUM = 148, TYPE = 156, MAGIC = 257 };
    unsigned sum = 8 * ' ';
    memset(header, 0, RECORD);
    snprintf(header, MODE, "%s", member->name);
    sprintf(header + MODE, "%07o%c%07o%c%07o", member->type == DIRTYPE ? 0700u : 0600u, 0,
            getuid() & 07777777, 0, getgid() & 07777777);
    sprintf(header + SIZE, "%011" PRIo64, (uint64_t)member->bytes);
    sprintf(header + TIME, "%011" PRIo64, (uint64_t)time_s);
    header[TYPE] = member->type;
    sprintf(header + MAGIC, "%s%c%s", TMAGIC, 0, TVERSION);
    for (int i = 0; i < RECORD; i++)
        sum += (unsigned char)header[i];
    sprintf(header + CHECKSUM, "%07o", sum);
}

/* A file that is missing or short gives zeros, so its sequences are as damaged as they are here. */
static ssize_t read_contents(struct backup *backup, const struct member *member, int64_t at,
                             char *buffer, size_t size)
{
    if (backup->member == MARKER)
        return (char *)mempcpy(buffer, backup->marker + at, size) - buffer;
    bool is_index = backup->member == member_count(backup) - 1;
    if (!is_index && at == 0) {
        close(backup->file);
        if ((backup->file = openat(backup->folder->root, member->name, O_RDONLY | O_CLOEXEC)) < 0 &&
            errno != ENOENT)
            return -1;
    }
    int file = is_index ? backup->index : backup->file;
    ssize_t got = file < 0 ? 0 : pread(file, buffer, size, at);
    if (got == 0)
        memset(buffer, 0, size);
    return got == 0 ? (ssize_t)size : got;
}

/* The thread's CPU time since the last call includes sending what that gave. */
static void give_way_to_calls(struct backup *backup)
{
    struct lru *lru = &backup->folder->manager->lru;
    struct timespec cpu;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &cpu);
    int64_t cpu_ns = cpu.tv_sec * SECOND_NS + cpu.tv_nsec;
    mutex_lock(&lru->mutex);
    bool in_use = lru->lockers || lru->unlocks != backup->unlocks;
    backup->unlocks = lru->unlocks;
    mutex_unlock(&lru->mutex);
    if (in_use && backup->cpu_ns)
        control_sleep(&(struct control){0}, now_ns() + IDLE_FACTOR * (cpu_ns - backup->cpu_ns));
    backup->cpu_ns = cpu_ns;
}

ssize_t backup_read(struct backup *backup, char *buffer, size_t size)
{
    if (backup->member == member_count(backup))
        return 0;
    give_way_to_calls(backup);
    struct member member = member_at(backup, backup->member);
    int64_t span = member_span(backup, backup->member), at = backup->offset - RECORD;
    ssize_t got = min64((int64_t)size, at < 0              ? -at
                                       : at < member.bytes ? member.bytes - at
                                                           : span - backup->offset);
    if (at < 0) {
        char header[RECORD];
        write_header(header, &member, backup->time_s);
        memcpy(buffer, header + backup->offset, (size_t)got);
    } else if (at >= member.bytes) {
        memset(buffer, 0, (size_t)got);
    } else if ((got = read_contents(backup, &member, at, buffer, (size_t)got)) < 0) {
        return -1;
    }
    if ((backup->offset += got) == span) {
        backup->member++;
        backup->offset = 0;
    }
    if (backup->member == member_count(backup))
        release_files(backup); /* a client that has the last byte may ask for the next backup */
    return got;
}
