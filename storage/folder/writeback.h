/* The thread that writes what is dirty, and scrubs what is dead. */
#ifndef STORAGE_WRITEBACK_H
#define STORAGE_WRITEBACK_H

#include "folder.h"

struct writeback {
    struct folder *folder;
    pthread_t thread;
    bool running; /* the LRU's mutex guards it */
};

attn_status writeback_start(struct writeback *writeback, struct folder *folder, attn_error *error);

/* It does nothing unless the thread has started. */
void writeback_stop(struct writeback *writeback);

/* Writes all that is dirty and idle now, and scrubs all that is dead. */
attn_status folder_flush(struct folder *folder, attn_error *error);

#endif
