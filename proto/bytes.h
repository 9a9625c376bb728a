/* A run of bytes. */
#ifndef PROTO_BYTES_H
#define PROTO_BYTES_H

#include <stdio.h>
#include <stdlib.h>

struct bytes {
    char *data;
    size_t size;
};

/* Closes a stream from open_memstream into `text`, and returns that; no data if a write failed. */
static inline struct bytes close_text(FILE *stream, const struct bytes *text)
{
    int failed = ferror(stream);
    if (fclose(stream) == 0 && !failed)
        return *text;
    free(text->data);
    return (struct bytes){0};
}

#endif
