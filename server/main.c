/* attnd: starts the engine and the HTTP front, and keeps house until a signal ends it. */
#include "core/plan/engine.h"
#include "server/http/http.h"
#include "server/routes/routes.h"

#include <err.h>
#include <semaphore.h>
#include <signal.h>
#include <stdio.h>
#include <sys/resource.h>

enum { BUFFER_IDLE_S = 10, MOST_IDLE_BYTES = 512 << 20 };

static sem_t stop_requested;

/* A handler, not sigwait: OpenBLAS starts threads before main, and they block no signals. */
static void on_signal(int number)
{
    (void)number;
    sem_post(&stop_requested);
}

static void catch_signals(void)
{
    sem_init(&stop_requested, 0, 0);
    struct sigaction action = {.sa_handler = on_signal, .sa_flags = SA_RESTART};
    sigaction(SIGINT, &action, NULL);
    sigaction(SIGTERM, &action, NULL);
    sigaction(SIGPIPE, &(struct sigaction){.sa_handler = SIG_IGN}, NULL);
}

/* Waits a moment, and then does the chores. False if a signal came. */
static bool keep_house(struct service *service, int64_t wait_ms)
{
    struct timespec until = timespec_in(wait_ms * 1000000);
    bool signalled = sem_clockwait(&stop_requested, CLOCK_MONOTONIC, &until) == 0;
    connections_drop_late(&service->connections);
    registry_expire(&service->registry);
    attn_engine_trim(service->engine);
    buffers_trim(&service->buffers, BUFFER_IDLE_S * INT64_C(1000000000));
    return !signalled;
}

/* Fails readiness, then refuses new requests, and waits for the rest. Another signal cuts it short.
 */
static void drain(struct service *service)
{
    const struct settings *settings = service->settings;
    int64_t start = now_ns();
    bool patient = true;
    service->admission.state = UNREADY;
    while (patient && ms_since(start) < 1e3 * (double)settings->drain_delay_s)
        patient = keep_house(service, 10);
    service->admission.state = DRAINING;
    while (patient && service->admission.in_flight &&
           ms_since(start) < 1e3 * (double)(settings->drain_delay_s + settings->drain_timeout_s))
        patient = keep_house(service, 10);
}

/* The usual soft limit, 1024, is below the connections that are allowed. */
static void raise_descriptor_limit(void)
{
    struct rlimit limit;
    if (getrlimit(RLIMIT_NOFILE, &limit) == 0)
        setrlimit(RLIMIT_NOFILE, &(struct rlimit){limit.rlim_max, limit.rlim_max});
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

static attn_status open_caches(struct service *service, attn_error *error)
{
    const struct settings *settings = service->settings;
    struct storage_settings folder = {settings->data_dir, settings->store_url,
                                      settings->data_limit};
    attn_status status = registry_open(&service->registry, service->engine, &folder, error);
    service->storage = service->registry.storage;
    return status;
}

int main(int argc, char **argv)
{
    static struct settings settings;
    settings_read(&settings, argc, argv);
    catch_signals();

    raise_descriptor_limit();

    static struct log log; /* static, so that a failed start is no leak */
    static struct service service;
    service = (struct service){.settings = &settings,
                               .routes = routes,
                               .log = &log,
                               .buffers =
                                   BUFFERS_INIT(min64(settings.max_in_flight / 4, MOST_IDLE_BYTES)),
                               .admission = ADMISSION_INIT(&settings),
                               .connections = CONNECTIONS_INIT,
                               .telemetry = TELEMETRY_INIT};
    attn_engine_config config = {.threads = (int)settings.threads,
                                 .backend = settings.backend,
                                 .cache_memory = settings.cache_memory};
    static struct http http;
    struct listener listener;
    attn_error error;
    if (access_load(&service.access, &settings, &error) != ATTN_OK ||
        listener_resolve(&listener, settings.host, (int)settings.port,
                         service.access.has_key || settings.allow_anonymous, &error) != ATTN_OK ||
        attn_engine_create(&config, &service.engine, &error) != ATTN_OK ||
        open_caches(&service, &error) != ATTN_OK || log_start(&log, &error) != ATTN_OK ||
        http_start(&http, &service, &listener, &error) != ATTN_OK)
        errx(error.status == ATTN_INVALID ? USAGE_ERROR : 1, "%s", error.message);
    for (int i = 0; attn_engine_notice(service.engine, i); i++)
        warnx("warning: %s", attn_engine_notice(service.engine, i));
    greet(&http, service.engine);

    while (keep_house(&service, 250))
        continue;
    drain(&service);

    http_stop(&http);
    log_stop(&log);
    buffers_trim(&service.buffers, 0);
    bool saved = registry_close(&service.registry, &error) == ATTN_OK;
    if (!saved)
        warnx("some caches could not be saved: %s", error.message);
    access_free(&service.access);
    attn_engine_destroy(service.engine);
    return saved ? 0 : 1;
}
