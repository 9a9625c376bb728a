/* The one mapping from statuses to HTTP. */
#ifndef PROTO_STATUSES_H
#define PROTO_STATUSES_H

#include "core/base/base.h"

enum { STATUS_COUNT = ATTN_FORBIDDEN + 1 };

extern const struct status_name {
    unsigned http;
    const char *code;
} statuses[STATUS_COUNT];

#endif
