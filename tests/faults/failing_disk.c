/* Preloaded into the server, this fails or cuts its writes and syncs under ATTND_DATA_DIR.
 *
 *   DISK_FAULT_AT=n   the n-th of them, counted from 1, meets the fault, and the log says so
 *   DISK_FAULT=error  it alone fails, with EIO
 *              full   it and all later writes that lengthen a file fail, with ENOSPC
 *              cut    the power goes: what has not been synced is undone, and the process ends */
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <pthread.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

/* What a write replaced. */
struct undo {
    char path[PATH_MAX];
    off_t offset, file_size;
    ssize_t size;
    struct undo *earlier;
    char bytes[];
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct undo *latest;
static long operations;

static bool is_watched(int descriptor, char path[PATH_MAX])
{
    char link[64];
    const char *folder = getenv("ATTND_DATA_DIR");
    snprintf(link, sizeof link, "/proc/self/fd/%d", descriptor);
    ssize_t length = readlink(link, path, PATH_MAX - 1);
    path[length < 0 ? 0 : length] = '\0';
    return folder && strncmp(path, folder, strlen(folder)) == 0;
}

/* A disk writes in any order, so some unsynced changes in place are left standing. */
static void cut_power(void)
{
    long count = 0;
    for (const struct undo *undo = latest; undo; undo = undo->earlier) {
        int file = open(undo->path, O_WRONLY);
        if (file >= 0 && (undo->size == 0 || (operations + count++) % 3)) {
            syscall(SYS_pwrite64, file, undo->bytes, undo->size, undo->offset);
            if (undo->size == 0)
                syscall(SYS_ftruncate, file, undo->file_size);
        }
        close(file);
    }
    _exit(99);
}

/* The errno for this operation, or 0. It needs the lock. */
static int fault(bool lengthens)
{
    const char *kind = getenv("DISK_FAULT"), *text = getenv("DISK_FAULT_AT");
    long at = kind && text ? strtol(text, NULL, 10) : LONG_MAX;
    if (++operations < at)
        return 0;
    if (operations == at)
        fputs("the disk's fault has come\n", stderr);
    if (kind && strcmp(kind, "cut") == 0)
        cut_power();
    return kind && strcmp(kind, "full") == 0 ? (lengthens ? ENOSPC : 0)
           : operations == at                ? EIO
                                             : 0;
}

static void remember(const char *path, off_t offset, size_t size, off_t file_size)
{
    struct undo *undo = malloc(sizeof *undo + size);
    int file = open(path, O_RDONLY);
    if (!undo || file < 0)
        abort();
    *undo = (struct undo){"", offset, file_size, pread(file, undo->bytes, size, offset), latest};
    memcpy(undo->path, path, PATH_MAX);
    latest = undo;
    close(file);
}

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name): the C library's are reserved

ssize_t pwrite(int descriptor, const void *data, size_t size, off_t offset)
{
    char path[PATH_MAX];
    struct stat status;
    if (!is_watched(descriptor, path) || fstat(descriptor, &status) != 0)
        return syscall(SYS_pwrite64, descriptor, data, size, offset);
    pthread_mutex_lock(&lock);
    int failure = fault(offset + (off_t)size > status.st_size);
    if (!failure)
        remember(path, offset, size, status.st_size);
    ssize_t written = failure ? -1 : syscall(SYS_pwrite64, descriptor, data, size, offset);
    pthread_mutex_unlock(&lock);
    errno = failure ? failure : errno;
    return written;
}

ssize_t pwrite64(int descriptor, const void *data, size_t size, off_t offset)
{
    return pwrite(descriptor, data, size, offset);
}

int fsync(int descriptor)
{
    char path[PATH_MAX];
    if (!is_watched(descriptor, path))
        return 0;
    pthread_mutex_lock(&lock);
    int failure = fault(false);
    for (struct undo **link = &latest, *undo; !failure && (undo = *link);) {
        if (strcmp(undo->path, path) != 0) {
            link = &undo->earlier;
            continue;
        }
        *link = undo->earlier;
        free(undo);
    }
    pthread_mutex_unlock(&lock);
    errno = failure;
    return failure ? -1 : 0;
}

int fdatasync(int descriptor)
{
    return fsync(descriptor);
}

// NOLINTEND(readability-inconsistent-declaration-parameter-name)
