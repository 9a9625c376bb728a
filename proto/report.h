/* Metrics, errors and an engine's description as JSON. */
#ifndef PROTO_REPORT_H
#define PROTO_REPORT_H

#include "core/problem/metrics.h"

#include <jansson.h>

/* Flags for dumping JSON that holds measurements. */
#define REPORT_FORMAT (JSON_COMPACT | JSON_REAL_PRECISION(15))

struct metrics_text {
    char text[1536];
};

/* One line of ASCII, so it also serves as a header's value. */
void report_metrics(struct metrics_text *out, const struct metrics *metrics, double parse_ms);

/* Takes `limits`, and adds the engine's own. NULL if memory ran out. */
json_t *report_engine(const attn_engine *engine, json_t *limits);

/* A JSON string of text that a client may have had a hand in, and so need not be UTF-8. */
json_t *json_client_text(const char *text);

/* NULL if memory ran out; the text below then serves. */
json_t *report_error(const attn_error *error, const char *code);

#define REPORT_NO_MEMORY                                                                           \
    "{\"error\":{\"code\":\"out_of_memory\",\"message\":\"out of memory\",\"field\":null}}\n"

#endif
