/* The server's settings: one table serves flags, ATTND_* variables and --help. */
#ifndef SERVER_SETTINGS_H
#define SERVER_SETTINGS_H

#include "core/base.h"

struct settings {
    const char *host, *backend;
    int64_t port, threads;
    int64_t max_body, max_json, max_reply, cache_memory; /* bytes */
    int64_t timeout_ms, idle_timeout_s;
};

/* Reads the environment, then the flags. Exits after --help, --version or a bad setting. */
void settings_read(struct settings *settings, int argc, char **argv);

#endif
