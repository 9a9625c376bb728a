/* jansson's memory. */
#ifndef PROTO_JSON_HEAP_H
#define PROTO_JSON_HEAP_H

#include <jansson.h>

/* Sets jansson's allocator for the whole process. So it is for main to call, never for a library.
 */
void json_heap_install(void);

/* json_loadb, but safe when memory runs out: it then returns NULL with an empty `failure->text`. */
json_t *json_load_reserved(const char *text, size_t size, size_t flags, json_error_t *failure);

/* An upper bound on the memory that parsing this text takes, with the tensors read from it. */
double json_heap_bound(const char *text, size_t size);

#endif
