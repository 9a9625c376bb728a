/* attnd: starts the engine and the HTTP front, and serves until a signal ends it. */
#include "core/api/engine.h"
#include "core/plan/engine.h"
#include "proto/json_heap.h"
#include "server/http/http.h"
#include "server/routes/routes.h"

#include <err.h>
#include <semaphore.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/resource.h>

enum { BUFFER_IDLE_S = 10, MOST_IDLE_BYTES = 512 << 20 };

static sem_t signalled;
static atomic_int stops_requested;
static atomic_bool reload_requested;

/* A handler, not sigwait: OpenBLAS starts threads before main, and they block no signals. */
static void on_signal(int number)
{
    if (number == SIGHUP)
        reload_requested = true;
    else
        stops_requested++;
    sem_post(&signalled);
}

static void catch_signals(const struct settings *settings)
{
    sem_init(&signalled, 0, 0);
    struct sigaction action = {.sa_handler = on_signal, .sa_flags = SA_RESTART};
    sigaction(SIGINT, &action, NULL);
    sigaction(SIGTERM, &action, NULL);
    if (settings->tenants_file)
        sigaction(SIGHUP, &action, NULL);
    sigaction(SIGPIPE, &(struct sigaction){.sa_handler = SIG_IGN}, NULL);
}

/* Waits, and then lets go of late connections and idle memory. False if a signal says stop. It must
 * not touch the disk, or a signal would wait for that. */
static bool wait_and_trim(struct server *server, int64_t wait_ms)
{
    struct timespec until = timespec_in(wait_ms * 1000000);
    sem_clockwait(&signalled, CLOCK_MONOTONIC, &until);
    connections_drop_late(&server->connections);
    attn_engine_trim(server->service.engine);
    buffers_trim(&server->buffers, BUFFER_IDLE_S * INT64_C(1000000000));
    bool stop = stops_requested > 0;
    stops_requested -= stop;
    return !stop;
}

static void reload_tenants(struct server *server)
{
    struct tenants_file file;
    attn_error error;
    char line[sizeof error.message + 64];
    if (access_read_tenants(&server->access, server->settings, &file, &error) == ATTN_OK &&
        tenants_apply(&server->tenants, &file, &error) == ATTN_OK)
        snprintf(line, sizeof line, "attnd: read the tenants file again; it lists %zu\n",
                 file.entry_count);
    else
        snprintf(line, sizeof line, "attnd: warning: the tenants stay as they were: %s\n",
                 error.message);
    log_line(server->log, line, strlen(line));
    tenants_file_free(&file);
}

/* Fails readiness, then refuses new requests, and waits for the rest. Another signal cuts it short.
 */
static void drain(struct server *server)
{
    const struct settings *settings = server->settings;
    int64_t start = now_ns();
    bool patient = true;
    server->admission.state = UNREADY;
    while (patient && ms_since(start) < 1e3 * (double)settings->drain_delay_s)
        patient = wait_and_trim(server, 10);
    server->admission.state = DRAINING;
    while (patient && server->admission.in_flight &&
           ms_since(start) < 1e3 * (double)(settings->drain_delay_s + settings->drain_timeout_s))
        patient = wait_and_trim(server, 10);
}

/* The usual soft limit, 1024, is below the connections that are allowed. */
static void raise_descriptor_limit(void)
{
    struct rlimit limit;
    if (getrlimit(RLIMIT_NOFILE, &limit) == 0)
        setrlimit(RLIMIT_NOFILE, &(struct rlimit){limit.rlim_max, limit.rlim_max});
}

static attn_status start_engine(struct server *server, const struct engine_config *config,
                                attn_engine **engine, attn_error *error)
{
    TRY(engine_open(config, engine, error));
    server->admission.cores = attn_engine_describe(*engine).threads;
    return ATTN_OK;
}

static void greet(const struct http *http, const attn_engine *engine)
{
    attn_engine_info info = attn_engine_describe(engine);
    printf("attnd %s is listening on %s (backend %s, %s vectors, OpenBLAS kernel %s, threads %d)\n"
           "Try: curl %s/v1/attention -d '{\"q\": [[1, 0]], \"k\": [[1, 0], [0, 1]], \"v\": [[1, "
           "2], [3, 4]]}'\n",
           ATTN_VERSION, http->url, info.backend, info.simd, info.blas_kernel, info.threads,
           http->url);
    fflush(stdout);
}

int main(int argc, char **argv)
{
    static struct settings settings;
    settings_read(&settings, argc, argv);
    catch_signals(&settings);
    raise_descriptor_limit();
    json_heap_install();
    routes_init();

    static struct log log; /* static, so that a failed start is no leak */
    static struct server server;
    server =
        (struct server){.settings = &settings,
                        .routes = routes,
                        .log = &log,
                        .buffers = BUFFERS_INIT(min64(settings.max_in_flight / 4, MOST_IDLE_BYTES)),
                        .admission = ADMISSION_INIT(&settings),
                        .connections = CONNECTIONS_INIT,
                        .telemetry = TELEMETRY_INIT,
                        .started_ns = now_ns()};
    struct engine_config config = {.threads = (int)settings.threads,
                                   .backend = settings.backend,
                                   .cache_memory = settings.cache_memory};
    struct service_limits limits = {settings.timeout_ms, settings.max_gflop, settings.max_reply};
    struct storage_settings storage = {settings.data_dir, settings.store_url, settings.data_limit};
    static attn_engine *engine;
    static struct http http;
    static struct tenants_file tenants;
    struct listener listener;
    attn_error error;
    if (access_load(&server.access, &settings, &error) != ATTN_OK ||
        access_read_tenants(&server.access, &settings, &tenants, &error) != ATTN_OK ||
        listener_resolve(&listener, settings.host, (int)settings.port,
                         server.access.has_key || settings.allow_anonymous, &error) != ATTN_OK ||
        start_engine(&server, &config, &engine, &error) != ATTN_OK ||
        service_open(&server.service, engine, limits, &storage, &error) != ATTN_OK ||
        tenants_open(&server.tenants, &server.service.registry, &server.admission, &error) !=
            ATTN_OK ||
        tenants_apply(&server.tenants, &tenants, &error) != ATTN_OK ||
        log_start(&log, &error) != ATTN_OK ||
        http_start(&http, &server, &listener, &error) != ATTN_OK)
        errx(error.status == ATTN_INVALID ? USAGE_ERROR : 1, "%s", error.message);
    tenants_file_free(&tenants);
    for (int i = 0; attn_engine_notice(engine, i); i++)
        warnx("warning: %s", attn_engine_notice(engine, i));
    greet(&http, engine);

    while (wait_and_trim(&server, 250))
        if (atomic_exchange(&reload_requested, false))
            reload_tenants(&server);
    drain(&server);

    http_stop(&http);
    log_stop(&log);
    buffers_trim(&server.buffers, 0);
    bool saved = service_close(&server.service, &error) == ATTN_OK;
    if (!saved)
        warnx("some caches could not be saved: %s", error.message);
    tenants_close(&server.tenants);
    access_free(&server.access);
    attn_engine_destroy(engine);
    return saved ? 0 : 1;
}
