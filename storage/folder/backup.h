/* A tar of the data directory as it was at one moment, with all that was then only in memory.
 *
 * Its first member is BACKUP_MARKER, and its last is the index. While a backup is open, the folder
 * erases nothing, so the files can be read at leisure. */
#ifndef STORAGE_BACKUP_H
#define STORAGE_BACKUP_H

#include "folder.h"

#include <sys/types.h>

struct backup;

/* Call backup_close afterwards, whatever it returns. */
attn_status backup_open(struct folder *folder, struct backup **opened, struct control *control,
                        attn_error *error);
void backup_close(struct backup *backup);

int64_t backup_bytes(const struct backup *backup);

/* Gives the next bytes: 0 at the end, and -1 if a file cannot be read. While caches are in use, it
 * sleeps enough to leave them nine tenths of a core. */
ssize_t backup_read(struct backup *backup, char *buffer, size_t size);

#endif
