#include "segment.h"

#include "storage/base/common.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

struct segment_name segment_name(uint64_t number)
{
    struct segment_name name;
    snprintf(name.text, sizeof name.text, "%016" PRIx64, number);
    return name;
}

int segment_create(int folder, struct segment_file *file)
{
    uint64_t number = random_id();
    int descriptor =
        openat(folder, segment_name(number).text, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600);
    if (descriptor < 0)
        return errno;
    *file = (struct segment_file){{.number = number}, descriptor};
    return 0;
}

static int write_fully(int descriptor, const char *data, int64_t bytes, int64_t offset)
{
    for (int64_t done = 0; done < bytes;) {
        ssize_t written = pwrite(descriptor, data + done, (size_t)(bytes - done), offset + done);
        if (written < 0)
            return errno;
        done += written;
    }
    return 0;
}

int segment_append(struct segment_file *file, const void *page, size_t bytes, struct place *place)
{
    *place = (struct place){file->segment.number, file->segment.bytes, checksum(page, bytes)};
    file->segment.bytes += (int64_t)bytes;
    return write_fully(file->descriptor, page, (int64_t)bytes, place->offset);
}

void segment_close(struct segment_file *file)
{
    if (file->segment.number)
        close(file->descriptor);
    *file = (struct segment_file){0};
}

int segment_finish(struct segment_file *file)
{
    int failure = fdatasync(file->descriptor) == 0 ? 0 : errno;
    segment_close(file);
    return failure;
}

static int open_for_reading(int folder, uint64_t number)
{
    return openat(folder, segment_name(number).text, O_RDONLY | O_CLOEXEC);
}

int segment_read(int folder, struct segment_file *file, struct place place, void *page,
                 size_t bytes)
{
    if (file->segment.number != place.segment) {
        segment_close(file);
        if ((file->descriptor = open_for_reading(folder, place.segment)) < 0)
            return errno;
        file->segment.number = place.segment;
    }
    for (size_t done = 0; done < bytes;) {
        ssize_t got =
            pread(file->descriptor, (char *)page + done, bytes - done, place.offset + (off_t)done);
        if (got <= 0)
            return got < 0 ? errno : EBADMSG;
        done += (size_t)got;
    }
    return checksum(page, bytes) == place.checksum ? 0 : EBADMSG;
}

void segment_prefetch(int folder, uint64_t number)
{
    enum { STEP = 1 << 20 }; /* Linux reads little more than this for one piece of advice */
    int descriptor = open_for_reading(folder, number);
    if (descriptor < 0)
        return;
    for (off_t at = 0, size = lseek(descriptor, 0, SEEK_END); at < size; at += STEP)
        posix_fadvise(descriptor, at, STEP, POSIX_FADV_WILLNEED);
    close(descriptor);
}

/* NFS before 4.2, for one, has no holes. */
static int zero_range(int descriptor, int64_t first, int64_t end)
{
    static const char zeros[16 << 10];
    if (fallocate(descriptor, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, first, end - first) == 0)
        return 0;
    int failure = errno == EOPNOTSUPP ? 0 : errno;
    for (; !failure && first < end; first += (int64_t)sizeof zeros)
        failure = write_fully(descriptor, zeros, min64(sizeof zeros, end - first), first);
    return failure;
}

int segment_erase(int folder, uint64_t number, int64_t first, int64_t end)
{
    int descriptor = openat(folder, segment_name(number).text, O_WRONLY | O_CLOEXEC), failure = 0;
    if (descriptor < 0)
        return errno == ENOENT ? 0 : errno;
    off_t size = lseek(descriptor, 0, SEEK_END);
    if (end < size)
        failure = zero_range(descriptor, first, end);
    else if (first < size && ftruncate(descriptor, first) != 0)
        failure = errno;
    if (!failure && fdatasync(descriptor) != 0)
        failure = errno;
    close(descriptor);
    return failure;
}

void segment_remove(int folder, uint64_t number)
{
    unlinkat(folder, segment_name(number).text, 0);
}

int segments_sweep(int folder, bool (*wanted)(void *context, uint64_t number), void *context)
{
    struct dirent **entries;
    int count = scandirat(folder, ".", &entries, NULL, NULL);
    if (count < 0)
        return errno;
    for (int i = 0; i < count; i++) {
        uint64_t number = strtoull(entries[i]->d_name, NULL, 16);
        if (strcmp(entries[i]->d_name, segment_name(number).text) == 0 && !wanted(context, number))
            segment_remove(folder, number);
        free(entries[i]);
    }
    free(entries);
    return 0;
}

attn_status write_failure(int number, attn_error *error)
{
    if (number == ENOMEM)
        return out_of_memory(error);
    return attn_fail(error, ATTN_CACHE_FULL, NULL, "the data directory cannot be written: %s",
                     strerror(number));
}
