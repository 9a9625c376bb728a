/* jansson 2.14's lexer ignores a failed allocation, and goes on with a token cut short. So while it
 * parses, its blocks are kept on a list, and a failure frees them all and jumps out. */
#include "json_heap.h"

#include <setjmp.h>
#include <stdlib.h>
#include <sys/queue.h>

struct block {
    _Alignas(16) LIST_ENTRY(block) link;
};

static _Thread_local LIST_HEAD(, block) parsed;
static _Thread_local jmp_buf *escape; /* set while this thread parses */

static void *allocate(size_t size)
{
    struct block *block = malloc(sizeof *block + size);
    if (!block && escape)
        longjmp(*escape, 1);
    if (escape)
        LIST_INSERT_HEAD(&parsed, block, link);
    return block ? block + 1 : NULL;
}

static void release(void *memory)
{
    struct block *block = (struct block *)memory - 1;
    if (escape)
        LIST_REMOVE(block, link);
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
    for (struct block *block = LIST_FIRST(&parsed), *next; block; block = next) {
        next = LIST_NEXT(block, link);
        free(block);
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
