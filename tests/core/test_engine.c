/* Threads, deadlines, cancellation and the host's limits. */
#include "core/runtime/host.h"
#include "core/runtime/numa.h"
#include "core/runtime/pool.h"
#include "files.h"

#include <pthread.h>

enum { CALLERS = 6, REPEATS = 8 };

struct caller {
    pthread_t thread;
    attn_plan *plan;
    attn_tensor expected;
    bool same;
};

static void *call_repeatedly(void *argument)
{
    struct caller *caller = argument;
    attn_error error;
    caller->same = true;
    for (int i = 0; i < REPEATS; i++) {
        attn_tensor got = filled(caller->plan->outputs.output, NAN);
        caller->same &=
            attn_plan_execute(caller->plan, &error) == ATTN_OK && same_bits(got, caller->expected);
    }
    return NULL;
}

START_TEST(concurrent_requests_give_the_bits_that_they_give_alone)
{
    attn_engine *engine = engine_new(_i, 3);
    struct random random = random_seeded(3);
    attn_tensor keys = normal(TENSOR(ATTN_BF16, 3000, 32), &random);
    struct caller callers[CALLERS];
    for (int64_t i = 0; i < CALLERS; i++) {
        attn_error error;
        struct request request =
            request_of(normal(TENSOR(ATTN_F32, 1 + i * i * 3, 32), &random), keys, keys);
        callers[i].expected = run_request(engine, &request).outputs.output;
        callers[i].plan = plan_of(engine, &request, &error);
    }
    for (int i = 0; i < CALLERS; i++)
        pthread_create(&callers[i].thread, NULL, call_repeatedly, &callers[i]);
    for (int i = 0; i < CALLERS; i++) {
        pthread_join(callers[i].thread, NULL);
        ck_assert(callers[i].same);
        attn_plan_destroy(callers[i].plan);
    }
    attn_engine_destroy(engine);
}
END_TEST

static bool on_third_poll(void *polls)
{
    return atomic_fetch_add((atomic_int *)polls, 1) >= 2;
}

START_TEST(a_deadline_or_a_callback_stops_a_run)
{
    attn_engine *engine = engine_new(0, 2);
    attn_tensor rows = filled(TENSOR(ATTN_F32, 1 << 20, 1), 0); /* a trillion pairs */
    struct request request = request_of(rows, rows, rows);
    request.options.precision = _i ? ATTN_F64 : ATTN_F32;
    request.options.timeout_ms = 5;
    ck_assert_int_eq(try_request(engine, &request).error.status, ATTN_DEADLINE);
    atomic_int polls = 0;
    request.options.timeout_ms = 0;
    request.cancelled = on_third_poll;
    request.context = &polls;
    ck_assert_int_eq(try_request(engine, &request).error.status, ATTN_CANCELLED);
    attn_engine_destroy(engine);
}
END_TEST

/* A heavy job that holds the only thread until a light one has run. */
struct hog {
    struct pool *pool;
    atomic_bool started, released;
};

static void hold(void *context, int64_t task, struct worker *worker)
{
    (void)task;
    struct hog *hog = context;
    hog->started = true;
    while (!hog->released && worker_proceed(worker))
        sched_yield();
}

static void release(void *context, int64_t task, struct worker *worker)
{
    (void)task;
    (void)worker;
    ((struct hog *)context)->released = true;
}

static void *run_hog(void *context)
{
    pool_run(((struct hog *)context)->pool, &(struct job){hold, context, 1, 1e12},
             &(struct control){0});
    return NULL;
}

START_TEST(a_light_job_or_any_step_overtakes_a_heavy_task_and_others_wait)
{
    struct hog hog = {.pool = pool_create(1)};
    pthread_t thread;
    pthread_create(&thread, NULL, run_hog, &hog);
    while (!hog.started)
        sched_yield();
    struct control hurried = {.deadline_ns = now_ns() + 1000000};
    ck_assert_int_eq(pool_run(hog.pool, &(struct job){release, &hog, 1, 1e12}, &hurried),
                     ATTN_DEADLINE);
    ck_assert(!hog.released);
    struct job urgent = {release, &hog, 1, _i ? 1e12 : 1e3};
    ck_assert_int_eq(pool_run(hog.pool, &urgent, &(struct control){.step = _i}), ATTN_OK);
    pthread_join(thread, NULL);
    pool_destroy(hog.pool);
}
END_TEST

/* The job takes the pool's lock, and then leaves at its deadline, since the hog has the thread. */
static bool use_pool_and_cancel(void *context)
{
    struct hog *hog = context;
    struct control late = {.deadline_ns = 1};
    return pool_run(hog->pool, &(struct job){release, hog, 1, 1e12}, &late) == ATTN_DEADLINE;
}

START_TEST(a_queued_job_asks_its_caller_outside_the_pools_lock)
{
    struct hog hog = {.pool = pool_create(1)};
    pthread_t thread;
    pthread_create(&thread, NULL, run_hog, &hog);
    while (!hog.started)
        sched_yield();
    struct control control = {.cancelled = use_pool_and_cancel, .context = &hog};
    ck_assert_int_eq(pool_run(hog.pool, &(struct job){release, &hog, 1, 1e12}, &control),
                     ATTN_CANCELLED);
    ck_assert(!hog.released);
    hog.released = true;
    pthread_join(thread, NULL);
    pool_destroy(hog.pool);
}
END_TEST

static void count_run(void *runs, int64_t task, struct worker *worker)
{
    (void)worker;
    ((atomic_int *)runs)[task]++;
}

START_TEST(every_task_runs_once_on_192_threads_in_4_nodes)
{
    enum { THREADS = 192, TASKS = 10007 };
    static atomic_int runs[TASKS];
    setenv("HWLOC_SYNTHETIC", "package:4 [numa] [numa] core:48 pu:1", 1); /* with HBM beside DRAM */
    ck_assert_int_eq(numa_nodes(), 4);
    for (int i = 0; i < THREADS; i++)
        ck_assert_int_eq(numa_home(i, THREADS), i / 48);
    struct pool *pool = pool_create(THREADS);
    static const double costs[] = {1e3, 1e6, 1e12};
    for (size_t i = 0; i < COUNT(costs); i++)
        pool_run(pool, &(struct job){count_run, runs, TASKS, costs[i]}, &(struct control){0});
    pool_destroy(pool);
    for (int task = 0; task < TASKS; task++)
        if (runs[task] != COUNT(costs))
            ck_abort_msg("task %d ran %d times", task, runs[task]);
}
END_TEST

START_TEST(an_unknown_backend_is_refused_with_the_known_ones)
{
    attn_engine *engine;
    attn_error error;
    ck_assert_int_eq(attn_engine_open((const char *[]){"backend", "cuda", NULL}, &engine, &error),
                     ATTN_INVALID);
    assert_contains(error.message, "openblas");
}
END_TEST

START_TEST(cgroup_limits_bound_cpus_and_memory)
{
    static const char *const roots[] = {"tests/fixtures/cgroup-v1", "tests/fixtures/cgroup-v2",
                                        "tests/fixtures/cgroup-high"};
    ck_assert_int_eq(host_cpus(roots[_i]), 1);
    ck_assert_int_eq(host_memory(roots[_i]), 64 << 20);
    ck_assert_int_gt(host_memory("tests/fixtures/no-cgroup"), 64 << 20);
}
END_TEST

void engine_tests(TCase *tests)
{
    tcase_add_loop_test(tests, concurrent_requests_give_the_bits_that_they_give_alone, 0,
                        backend_count());
    tcase_add_loop_test(tests, a_deadline_or_a_callback_stops_a_run, 0, 2);
    tcase_add_loop_test(tests, a_light_job_or_any_step_overtakes_a_heavy_task_and_others_wait, 0,
                        2);
    tcase_add_test(tests, a_queued_job_asks_its_caller_outside_the_pools_lock);
    tcase_add_test(tests, every_task_runs_once_on_192_threads_in_4_nodes);
    tcase_add_test(tests, an_unknown_backend_is_refused_with_the_known_ones);
    tcase_add_loop_test(tests, cgroup_limits_bound_cpus_and_memory, 0, 3);
}
