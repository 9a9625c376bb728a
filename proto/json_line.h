/* Where a value stands in JSON text, which jansson forgets once it has parsed it. */
#ifndef PROTO_JSON_LINE_H
#define PROTO_JSON_LINE_H

#include <jansson.h>

/* The line, from 1, on which `value` starts. It is a member of `parent`, or is `root` if that is
 * NULL. `root` must be what `text` parsed to, with no key twice in an object. */
int json_line_of(const char *text, json_t *root, const json_t *parent, const json_t *value);

#endif
