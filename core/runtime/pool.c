/* The thread pool.
 *
 * A thread computes only while it holds one of the `threads` seats, each with its own scratch
 * memory. The caller of pool_run takes a free seat itself, so a small job costs no hand-over,
 * and the pool's own threads take the rest.
 *
 * Jobs are served in order of arrival, but heavy ones take turns, and a heavy task lends its
 * thread to light jobs between tiles. A decode step so waits for a tile, not for a prefill. */
#include "pool.h"

#include <assert.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/queue.h>
#ifdef __x86_64__
#include <xmmintrin.h>
#endif

enum {
    LIGHT_COST_NS = 30000000, /* a job up to this cost is light */
    LOAN_NS = 8000000,        /* a heavy task lends its thread for this long at most, */
    LOAN_RATIO = 4,           /* and then keeps it for at least 1/LOAN_RATIO of the loan */
    CLAIM_NS = 10000,         /* shorter tasks are claimed several at a time */
    SEAT_BYTES = 2 * TASK_SCRATCH_BYTES, /* a heavy task and the light one that it hosts */
};

/* A job in progress. It lives on its caller's stack; the pool's lock guards it. */
struct ticket {
    const struct job *job;
    struct control *control;
    bool light;
    int64_t next_task, tasks_per_claim, started_ns;
    int running;
    pthread_cond_t finished;
    TAILQ_ENTRY(ticket) link;
};

struct worker {
    _Alignas(CACHE_LINE) struct pool *pool;
    char *scratch;
    size_t scratch_used;
    struct ticket *ticket; /* whose task is running */
    int64_t next_loan_ns;
    SLIST_ENTRY(worker) link;
};

struct pool {
    pthread_mutex_t lock;
    pthread_cond_t work;
    TAILQ_HEAD(, ticket) queue; /* tickets with unclaimed tasks */
    atomic_int light_tickets;   /* in the queue */
    SLIST_HEAD(, worker) free_seats;
    bool stopping;
    int threads, started;
    struct worker *seats;
    pthread_t *thread_ids;
    char *scratch;
};

/* Tasks run with denormal results flushed to zero: tiny softmax weights would otherwise cost
 * a microcode assist each on many x86 CPUs. */
#ifdef __x86_64__
static unsigned flush_denormals(void)
{
    unsigned mode = _mm_getcsr();
    _mm_setcsr(mode | _MM_FLUSH_ZERO_ON);
    return mode;
}

static void restore_denormals(unsigned mode)
{
    _mm_setcsr(mode);
}
#else
static unsigned flush_denormals(void)
{
    return 0;
}
static void restore_denormals(unsigned mode)
{
    (void)mode;
}
#endif

static bool control_proceed(struct control *control, int64_t now)
{
    if (control->status != ATTN_OK)
        return false;
    if (control->deadline_ns && now >= control->deadline_ns) {
        control->status = ATTN_DEADLINE;
    } else if (control->cancelled && now >= control->next_poll_ns) {
        control->next_poll_ns = now + POLL_NS;
        if (control->cancelled(control->context))
            control->status = ATTN_CANCELLED;
    }
    return control->status == ATTN_OK;
}

static void nap(pthread_cond_t *condition, pthread_mutex_t *lock)
{
    struct timespec until = timespec_in(INT64_C(10) * POLL_NS);
    pthread_cond_clockwait(condition, lock, CLOCK_MONOTONIC, &until);
}

bool control_wait(struct control *control, pthread_cond_t *condition, pthread_mutex_t *lock)
{
    int64_t start = now_ns();
    nap(condition, lock);
    if (!control)
        return true;
    control->queued_ns += now_ns() - start;
    return control_proceed(control, now_ns());
}

static bool is_queued(const struct ticket *ticket)
{
    return ticket->next_task < ticket->job->tasks;
}

/* Moves the ticket's cursor to `end`, and the ticket to its new place in the queue, if any. */
static void advance(struct pool *pool, struct ticket *ticket, int64_t end)
{
    ticket->next_task = end;
    if (!is_queued(ticket)) {
        TAILQ_REMOVE(&pool->queue, ticket, link);
        pool->light_tickets -= ticket->light;
    } else if (!ticket->light) {
        TAILQ_REMOVE(&pool->queue, ticket, link);
        TAILQ_INSERT_TAIL(&pool->queue, ticket, link);
    }
}

/* Claims and runs the ticket's next tasks. Holds the pool's lock on entry and on return. */
static void serve(struct worker *worker, struct ticket *ticket)
{
    struct pool *pool = worker->pool;
    const struct job *job = ticket->job;
    int64_t first = ticket->next_task, end = min64(first + ticket->tasks_per_claim, job->tasks);
    advance(pool, ticket, end);
    ticket->running++;
    pthread_mutex_unlock(&pool->lock);

    int64_t now = now_ns();
    if (first == 0)
        ticket->started_ns = now;
    struct ticket *host = worker->ticket;
    size_t scratch_used = worker->scratch_used;
    worker->ticket = ticket;
    unsigned mode = flush_denormals();
    bool proceed = control_proceed(ticket->control, now);
    for (int64_t task = first; proceed && task < end; task++) {
        job->run(job->context, task, worker);
        worker->scratch_used = scratch_used;
    }
    restore_denormals(mode);
    worker->ticket = host;

    pthread_mutex_lock(&pool->lock);
    if (!proceed && is_queued(ticket))
        advance(pool, ticket, job->tasks);
    if (--ticket->running == 0 && !is_queued(ticket))
        pthread_cond_signal(&ticket->finished);
}

static struct worker *take_seat(struct pool *pool)
{
    struct worker *worker = SLIST_FIRST(&pool->free_seats);
    if (worker)
        SLIST_REMOVE_HEAD(&pool->free_seats, link);
    return worker;
}

static void *pool_thread(void *argument)
{
    struct pool *pool = argument;
    pthread_mutex_lock(&pool->lock);
    while (!pool->stopping) {
        struct worker *worker = TAILQ_EMPTY(&pool->queue) ? NULL : take_seat(pool);
        if (!worker) {
            pthread_cond_wait(&pool->work, &pool->lock);
            continue;
        }
        while (!TAILQ_EMPTY(&pool->queue))
            serve(worker, TAILQ_FIRST(&pool->queue));
        SLIST_INSERT_HEAD(&pool->free_seats, worker, link);
    }
    pthread_mutex_unlock(&pool->lock);
    return NULL;
}

static void wake_threads(struct pool *pool, int64_t count)
{
    for (struct worker *seat = SLIST_FIRST(&pool->free_seats); seat && count-- > 0;
         seat = SLIST_NEXT(seat, link))
        pthread_cond_signal(&pool->work);
}

/* Waits for the ticket's last task, and withdraws the ticket if its request stops in the queue. */
static void await(struct pool *pool, struct ticket *ticket)
{
    while (is_queued(ticket)) {
        nap(&ticket->finished, &pool->lock);
        if (is_queued(ticket) && !control_proceed(ticket->control, now_ns()))
            advance(pool, ticket, ticket->job->tasks);
    }
    while (ticket->running)
        pthread_cond_wait(&ticket->finished, &pool->lock);
}

attn_status pool_run(struct pool *pool, const struct job *job, struct control *control)
{
    if (job->tasks == 0 || control->status != ATTN_OK)
        return control->status;
    int64_t claims = job->cost_ns < PARALLEL_COST_NS ? 1 : (int64_t)(job->cost_ns / CLAIM_NS);
    int64_t submitted_ns = now_ns();
    struct ticket ticket = {.job = job,
                            .control = control,
                            .light = job->cost_ns <= LIGHT_COST_NS,
                            .tasks_per_claim = ceil_div(job->tasks, claims),
                            .started_ns = submitted_ns,
                            .finished = PTHREAD_COND_INITIALIZER};

    pthread_mutex_lock(&pool->lock);
    TAILQ_INSERT_TAIL(&pool->queue, &ticket, link);
    pool->light_tickets += ticket.light;
    struct worker *worker = take_seat(pool);
    if (worker) {
        wake_threads(pool, min64(claims, job->tasks) - 1);
        /* The caller serves only its own job, so it leaves when it is another's turn. */
        while (TAILQ_FIRST(&pool->queue) == &ticket)
            serve(worker, &ticket);
        SLIST_INSERT_HEAD(&pool->free_seats, worker, link);
        if (!TAILQ_EMPTY(&pool->queue))
            wake_threads(pool, 1);
    }
    await(pool, &ticket);
    pthread_mutex_unlock(&pool->lock);

    pthread_cond_destroy(&ticket.finished);
    control->queued_ns += ticket.started_ns - submitted_ns;
    return control->status;
}

static void lend(struct worker *worker, int64_t start)
{
    struct pool *pool = worker->pool;
    int64_t now = start;
    pthread_mutex_lock(&pool->lock);
    while (pool->light_tickets && now - start < LOAN_NS) {
        struct ticket *ticket = TAILQ_FIRST(&pool->queue);
        while (!ticket->light)
            ticket = TAILQ_NEXT(ticket, link);
        serve(worker, ticket);
        now = now_ns();
    }
    pthread_mutex_unlock(&pool->lock);
    worker->next_loan_ns = now + (now - start) / LOAN_RATIO;
}

bool worker_proceed(struct worker *worker)
{
    int64_t now = now_ns();
    if (!worker->ticket->light && worker->pool->light_tickets && now >= worker->next_loan_ns)
        lend(worker, now);
    return control_proceed(worker->ticket->control, now);
}

void *worker_scratch(struct worker *worker, size_t bytes)
{
    void *scratch = worker->scratch + worker->scratch_used;
    worker->scratch_used += (size_t)round_up((int64_t)bytes, CACHE_LINE);
    assert(worker->scratch_used <= (worker->ticket->light ? SEAT_BYTES : TASK_SCRATCH_BYTES));
    return scratch;
}

void worker_release(struct worker *worker, void *scratch)
{
    worker->scratch_used = (size_t)((char *)scratch - worker->scratch);
}

struct pool *pool_create(int threads)
{
    struct pool *pool = malloc(sizeof *pool);
    if (!pool)
        return NULL;
    size_t count = (size_t)threads;
    *pool = (struct pool){
        .lock = PTHREAD_MUTEX_INITIALIZER,
        .work = PTHREAD_COND_INITIALIZER,
        .queue = TAILQ_HEAD_INITIALIZER(pool->queue),
        .threads = threads,
        .seats = aligned_alloc(CACHE_LINE, count * sizeof *pool->seats),
        .thread_ids = calloc(count, sizeof *pool->thread_ids),
        .scratch = mmap(NULL, count * SEAT_BYTES, PROT_READ | PROT_WRITE,
                        MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0),
    };
    if (pool->seats && pool->thread_ids && pool->scratch != MAP_FAILED) {
        madvise(pool->scratch, count * SEAT_BYTES, MADV_HUGEPAGE);
        for (size_t i = 0; i < count; i++) {
            pool->seats[i] =
                (struct worker){.pool = pool, .scratch = pool->scratch + i * SEAT_BYTES};
            SLIST_INSERT_HEAD(&pool->free_seats, &pool->seats[i], link);
        }
        while (pool->started < threads &&
               pthread_create(&pool->thread_ids[pool->started], NULL, pool_thread, pool) == 0)
            pool->started++;
    }
    if (pool->started == threads)
        return pool;
    pool_destroy(pool);
    return NULL;
}

void pool_destroy(struct pool *pool)
{
    pthread_mutex_lock(&pool->lock);
    pool->stopping = true;
    pthread_cond_broadcast(&pool->work);
    pthread_mutex_unlock(&pool->lock);
    for (int i = 0; i < pool->started; i++)
        pthread_join(pool->thread_ids[i], NULL);
    if (pool->scratch != MAP_FAILED)
        munmap(pool->scratch, (size_t)pool->threads * SEAT_BYTES);
    free(pool->thread_ids);
    free(pool->seats);
    free(pool);
}
