/* The server's settings: one table serves flags, ATTND_* variables and --help. */
#ifndef SERVER_SETTINGS_H
#define SERVER_SETTINGS_H

#include "core/base/base.h"

enum { LOG_ALL, LOG_ERRORS, LOG_NONE };

enum { USAGE_ERROR = 2 }; /* the exit status for a bad setting */

struct text_list {
    const char **items;
    size_t count;
};

/* A text that was not given is NULL. */
struct settings {
    const char *host, *socket, *backend, *api_key, *api_key_file, *tls_cert, *tls_key;
    const char *data_dir, *store_url, *tenants_file;
    struct text_list allow_host, allow_origin;
    bool allow_anonymous;
    int64_t port, threads, log;
    int64_t max_body, max_json, max_reply, max_in_flight, cache_memory, data_limit; /* bytes */
    int64_t max_gflop, max_queue, max_connections;
    int64_t timeout_ms, idle_timeout_s, transfer_timeout_s, drain_delay_s, drain_timeout_s;
};

/* The bytes of a size such as 512M, 2 GiB or 4096. NaN if the text is none. */
double size_from_text(const char *text);

/* Reads the flags, and the environment for the rest. Exits after --help, --version or a bad
 * setting. The settings last as long as the process. */
void settings_read(struct settings *settings, int argc, char **argv);

#endif
