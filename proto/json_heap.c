/* jansson 2.14's lexer ignores a failed allocation, and goes on with a token cut short. So a parse
 * first reserves all the memory that it could need, and is refused if there is not that much.
 *
 * Another thread could still take that memory. A program that owns its process rules that out: it
 * installs an allocator that draws on the reserve when malloc fails. */
#include "json_heap.h"

#include "core/base/base.h"

#include <stdlib.h>

static bool installed;

static _Thread_local struct reserve {
    char *start;
    size_t used, size;
} reserve;

static void *allocate(size_t size)
{
    void *block = malloc(size);
    size = (size_t)round_up((int64_t)size, _Alignof(max_align_t));
    if (block || size > reserve.size - reserve.used)
        return block;
    reserve.used += size;
    return reserve.start + reserve.used - size;
}

static void release(void *block)
{
    if ((uintptr_t)block - (uintptr_t)reserve.start >= reserve.size)
        free(block);
}

void json_heap_install(void)
{
    json_set_alloc_funcs(allocate, release);
    installed = true;
}

json_t *json_load_reserved(const char *text, size_t size, size_t flags, json_error_t *failure)
{
    /* The reserve reuses nothing, so it also holds the lexer's outgrown buffers. */
    size_t needed = (size_t)json_heap_bound(text, size) + size;
    char *volatile memory = malloc(needed); /* or a compiler could drop the trial */
    failure->text[0] = '\0';
    if (!memory)
        return NULL;
    if (installed)
        reserve = (struct reserve){memory, .size = needed};
    else
        free(memory);
    json_t *value = json_loadb(text, size, flags, failure);
    if (reserve.used) {
        json_decref(value);
        value = NULL;
        failure->text[0] = '\0';
    }
    free(reserve.start);
    reserve = (struct reserve){0};
    return value;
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
