/* attnd: starts the engine and the HTTP front, and keeps house until a signal ends it. */
#include "http.h"

#include <err.h>
#include <semaphore.h>
#include <signal.h>
#include <stdio.h>

enum { BUFFER_IDLE_S = 10 };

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

/* True if a signal came within this time. */
static bool await_signal(int milliseconds)
{
    int64_t until = now_ns() + milliseconds * INT64_C(1000000);
    return sem_clockwait(&stop_requested, CLOCK_MONOTONIC,
                         &(struct timespec){until / 1000000000, until % 1000000000}) == 0;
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
    struct settings settings;
    settings_read(&settings, argc, argv);
    catch_signals();

    struct service service = {
        .settings = &settings, .buffers = BUFFERS_INIT, .registry = REGISTRY_INIT};
    attn_engine_config config = {.threads = (int)settings.threads,
                                 .backend = settings.backend,
                                 .cache_memory = settings.cache_memory};
    struct http http;
    attn_error error;
    if (attn_engine_create(&config, &service.engine, &error) != ATTN_OK ||
        http_start(&http, &service, &error) != ATTN_OK)
        errx(1, "%s", error.message);
    greet(&http, service.engine);

    while (!await_signal(250)) {
        registry_expire(&service.registry);
        attn_engine_trim(service.engine);
        buffers_trim(&service.buffers, BUFFER_IDLE_S * INT64_C(1000000000));
    }

    http_stop(&http);
    buffers_trim(&service.buffers, 0);
    registry_clear(&service.registry);
    attn_engine_destroy(service.engine);
    return 0;
}
