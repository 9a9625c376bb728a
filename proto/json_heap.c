/* jansson 2.14's lexer ignores a failed allocation, and goes on with a token cut short. So while it
 * parses, its blocks are kept on a list, and a failure frees them all and jumps out. */
#include "json_heap.h"

#include <malloc.h>
#include <setjmp.h>
#include <stdlib.h>
#include <sys/queue.h>

/* It lies at the end of a block. So blocks stay malloc's own, as other users of jansson in a host
 * process expect. */
struct trailer {
    LIST_ENTRY(trailer) link;
    void *block;
};

static _Thread_local LIST_HEAD(, trailer) parsed;
static _Thread_local jmp_buf *escape; /* set while this thread parses */

static struct trailer *trailer_of(void *block)
{
    return (struct trailer *)((char *)block + malloc_usable_size(block)) - 1;
}

static void *allocate(size_t size)
{
    if (!escape)
        return malloc(size);
    void *block = malloc((size + 7) / 8 * 8 + sizeof(struct trailer));
    if (!block)
        longjmp(*escape, 1);
    struct trailer *trailer = trailer_of(block);
    trailer->block = block;
    LIST_INSERT_HEAD(&parsed, trailer, link);
    return block;
}

static void release(void *block)
{
    if (escape) {
        struct trailer *trailer = trailer_of(block);
        LIST_REMOVE(trailer, link);
    }
    free(block);
}

__attribute__((constructor)) static void install(void)
{
    json_set_alloc_funcs(allocate, release);
}

json_t *json_load_guarded(const char *text, size_t size, size_t flags, json_error_t *failure)
{
    jmp_buf here;
    LIST_INIT(&parsed);
    if (setjmp(here) == 0) {
        escape = &here;
        json_t *value = json_loadb(text, size, flags, failure);
        escape = NULL;
        return value;
    }
    escape = NULL;
    for (struct trailer *trailer = LIST_FIRST(&parsed), *next; trailer; trailer = next) {
        next = LIST_NEXT(trailer, link);
        free(trailer->block);
    }
    failure->text[0] = '\0';
    return NULL;
}

double json_heap_bound(const char *text, size_t size)
{
    size_t values = 1, containers = 0;
    for (size_t i = 0; i < size; i++) {
        values += text[i] == ',' || text[i] == ':';
        containers += text[i] == '[' || text[i] == '{';
    }
    return 5.0 * (double)size + 112.0 * (double)values + 352.0 * (double)containers;
}
