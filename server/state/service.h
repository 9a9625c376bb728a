/* What all requests share. */
#ifndef SERVER_SERVICE_H
#define SERVER_SERVICE_H

#include "access.h"
#include "admission.h"
#include "buffers.h"
#include "connections.h"
#include "log.h"
#include "service/registry.h"
#include "storage/storage.h"
#include "telemetry.h"

struct service {
    const struct settings *settings;
    const struct route *routes; /* ends with a NULL method */
    attn_engine *engine;
    struct buffers buffers;
    struct registry registry;
    struct storage *storage; /* or NULL */
    struct access access;
    struct admission admission;
    struct connections connections;
    struct telemetry telemetry;
    struct log *log;
};

#endif
