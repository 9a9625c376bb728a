/* What all requests share. */
#ifndef SERVER_SERVER_H
#define SERVER_SERVER_H

#include "access.h"
#include "admission.h"
#include "buffers.h"
#include "connections.h"
#include "log.h"
#include "service/service.h"
#include "tenants.h"

struct server {
    const struct settings *settings;
    const struct route *routes; /* ends with a NULL method */
    struct service service;
    struct buffers buffers;
    struct access access;
    struct admission admission;
    struct connections connections;
    struct tenants tenants;
    struct telemetry telemetry; /* of all requests */
    struct log *log;
    int64_t started_ns;
};

/* The connections that a tenant may keep when all are taken. None are kept if it is the only one.
 */
static inline int64_t connections_for_each(const struct server *server)
{
    int64_t tenants = server->admission.tenants;
    return tenants > 1 ? max64(server->settings->max_connections / tenants, 1) : 0;
}

#endif
