/* Preloaded into the server, this holds each sync for as long as the file DISK_STALL exists. */
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name): the C library's are reserved

int fsync(int descriptor)
{
    (void)descriptor;
    const char *path = getenv("DISK_STALL");
    for (int round = 0; path && access(path, F_OK) == 0; round++) {
        fputs(round ? "" : "the disk has stalled\n", stderr);
        usleep(10000);
    }
    return 0;
}

int fdatasync(int descriptor)
{
    return fsync(descriptor);
}

// NOLINTEND(readability-inconsistent-declaration-parameter-name)
