/* The thread pool.
 *
 * A thread computes only while it holds one of the `threads` workers, each with its own scratch
 * memory. The caller of pool_run takes a free worker itself, so a small job costs no hand-over,
 * and the pool's own threads take the rest. If the host program lends a team of threads, those come
 * first: they are awake already, and would otherwise spin on the cores that ours need.
 *
 * A thread takes the lock to join a job and to leave it. In between it claims tasks from an atomic
 * cursor. Each NUMA node has a cursor over its own run of the tasks, since neighbouring tasks read
 * the same keys, and helps the other nodes when it is done.
 *
 * Jobs are served in order of arrival, but those that are not light take turns. A request's later
 * jobs get credit for the time that it has queued already, so they find its tensors still in the
 * CPU's caches. Between tiles, a task yields its thread to more urgent jobs. A decode step so waits
 * for a tile, and not for a prefill.
 *
 * Among tenants, the next task is of the one that has lately had the fewest cores. A tile of a
 * prefill can take longer than a whole decode step, and a step's own threads need a core too. So
 * while one tenant decodes, the prefills of the others leave half of the workers free.
 *
 * Waking a thread takes as long as a small job, and a request's jobs follow each other closely. So
 * a thread that runs out of work, or waits for a job's last task, spins briefly before it sleeps.
 *
 * The pool's lock is a leaf: no task and no `cancelled` function runs under it. */
#include "pool.h"

#include "float_mode.h"
#include "numa.h"
#include "share.h"

#include <assert.h>
#include <sched.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/queue.h>

enum urgency { LIGHT, STEP, HEAVY, URGENCIES }; /* most urgent first */

enum {
    LIGHT_COST_NS = 30000000,       /* a job up to this cost is light */
    BRIEF_COST_NS = 200000,         /* a job up to this cost delays no other tenant's step much */
    CLAIM_NS = 10000,               /* shorter tasks are claimed several at a time */
    SPIN_NS = 60000,                /* before a thread sleeps */
    YIELD_NS = 8000000,             /* a task that yields runs no further job after this long */
    QUEUED_POLL_NS = 100 * POLL_NS, /* between calls of `cancelled` for a job that waits */
    WORKER_SCRATCH_BYTES = URGENCIES * TASK_SCRATCH_BYTES, /* a task, and those that it yields to */
};

struct cursor {
    _Alignas(CACHE_LINE) _Atomic int64_t next;
    int64_t end;
};

/* A job from its submission to its end. It lives on its caller's stack. The pool's lock guards what
 * is not atomic. */
struct submission {
    struct cursor cursors[MOST_NODES];
    struct pool *pool;
    const struct job *job;
    struct control *control;
    struct share *share; /* or NULL */
    bool prefill;        /* of a tenant, and not brief */
    enum urgency urgency;
    int nodes;
    int64_t tasks_per_claim, started_ns;
    int64_t turn_ns; /* by which the queue is sorted */
    bool queued;
    atomic_int serving; /* threads */
    pthread_cond_t finished;
    TAILQ_ENTRY(submission) link;
};

struct worker {
    _Alignas(CACHE_LINE) struct pool *pool;
    int node;
    char *scratch;
    size_t scratch_used;
    struct submission *submission; /* whose task is running */
    bool prefilling;               /* in that task, or in one that has yielded to it */
    int64_t next_yield_ns[URGENCIES];
    SLIST_ENTRY(worker) link;
};

struct pool {
    pthread_mutex_t lock;
    pthread_cond_t work;
    TAILQ_HEAD(submissions, submission) queue; /* submissions that may have unclaimed tasks */
    atomic_int waiting[URGENCIES];             /* those that are at least this urgent */
    atomic_int waiting_shares;                 /* that have submissions in the queue */
    struct recent_shares decoding;
    int prefilling;   /* workers */
    int spinning;     /* threads, which need no signal of `work` */
    atomic_int wakes; /* counts the times that those were given work */
    SLIST_HEAD(, worker) idle_workers;
    bool stopping;
    int threads, started;
    struct worker *workers;
    pthread_t *thread_ids;
    char *scratch;
};

static void insert(struct pool *pool, struct submission *submission)
{
    struct submission *before = TAILQ_LAST(&pool->queue, submissions);
    while (before && before->turn_ns > submission->turn_ns)
        before = TAILQ_PREV(before, submissions, link);
    if (before)
        TAILQ_INSERT_AFTER(&pool->queue, before, submission, link);
    else
        TAILQ_INSERT_HEAD(&pool->queue, submission, link);
}

static void set_queued(struct pool *pool, struct submission *submission, bool queued)
{
    if (submission->queued == queued)
        return;
    submission->queued = queued;
    if (queued)
        insert(pool, submission);
    else
        TAILQ_REMOVE(&pool->queue, submission, link);
    for (enum urgency urgency = submission->urgency; urgency < URGENCIES; urgency++)
        pool->waiting[urgency] += queued ? 1 : -1;
    if (submission->share && (queued ? submission->share->jobs++ : --submission->share->jobs) == 0)
        pool->waiting_shares += queued ? 1 : -1;
}

static bool may_prefill(const struct pool *pool, const struct share *share, int64_t now)
{
    return 2 * pool->prefilling < pool->threads || !recent_other(&pool->decoding, share, now);
}

/* The submission that an idle worker should serve, or NULL. For a worker that is `yielding`, one
 * that is more urgent than its own, and not of a tenant that has had more cores. */
static struct submission *next_submission(struct pool *pool, const struct worker *yielding)
{
    const struct submission *own = yielding ? yielding->submission : NULL;
    struct submission *best = NULL;
    int64_t now = pool->waiting_shares ? now_ns() : 0;
    for (struct submission *each = TAILQ_FIRST(&pool->queue); each; each = TAILQ_NEXT(each, link)) {
        if (own && each->urgency >= own->urgency)
            continue;
        if (!each->share)
            return each;
        double load = share_load(each->share, now);
        if ((best && load >= best->share->load) || (own && load > share_load(own->share, now)))
            continue;
        if (!each->prefill || (yielding && yielding->prefilling) ||
            may_prefill(pool, each->share, now))
            best = each;
        if (best && pool->waiting_shares == 1)
            break;
    }
    return best;
}

/* Moves a worker from one submission's share to another's. Either may be NULL. */
static void move_worker(const struct submission *from, const struct submission *to)
{
    const struct submission *both[] = {from, to};
    for (int i = 0; i < 2; i++)
        if (both[i] && both[i]->share) {
            share_load(both[i]->share, now_ns());
            both[i]->share->workers += i ? 1 : -1;
        }
}

/* Whether its worker may claim more tasks without a look at the queue. */
static bool keeps_turn(const struct pool *pool, const struct submission *submission)
{
    if (submission->share && (submission->prefill || pool->waiting_shares > 1))
        return false;
    return submission->urgency == LIGHT || pool->waiting[submission->urgency] <= 1;
}

/* Runs the next few tasks. False if there are none, or the request has stopped. */
static bool run_claim(struct worker *worker, struct submission *submission)
{
    for (int i = 0; i < submission->nodes; i++) {
        struct cursor *cursor = &submission->cursors[(worker->node + i) % submission->nodes];
        if (cursor->next >= cursor->end)
            continue;
        int64_t task = atomic_fetch_add(&cursor->next, submission->tasks_per_claim);
        int64_t end = min64(task + submission->tasks_per_claim, cursor->end);
        if (!control_proceed(submission->control, now_ns()))
            return false;
        for (size_t scratch_used = worker->scratch_used; task < end; task++) {
            submission->job->run(submission->job->context, task, worker);
            worker->scratch_used = scratch_used;
        }
        return true;
    }
    return false;
}

/* Runs the submission's tasks until it is done, or until it is another's turn. Holds the pool's
 * lock on entry and on return. */
static void serve(struct worker *worker, struct submission *submission)
{
    struct pool *pool = worker->pool;
    if (submission->urgency != LIGHT) {
        TAILQ_REMOVE(&pool->queue, submission, link);
        submission->turn_ns = now_ns();
        TAILQ_INSERT_TAIL(&pool->queue, submission, link);
    }
    if (!submission->started_ns)
        submission->started_ns = now_ns();
    submission->serving++;
    struct submission *interrupted = worker->submission;
    bool starts_prefill = submission->prefill && !worker->prefilling;
    move_worker(interrupted, submission);
    if (starts_prefill) {
        worker->prefilling = true;
        pool->prefilling++;
        if (!SLIST_EMPTY(&pool->idle_workers) && next_submission(pool, NULL))
            pthread_cond_signal(&pool->work); /* it may have been kept free until now */
    }
    pthread_mutex_unlock(&pool->lock);

    OWN_FLOAT_MODE(true);
    worker->submission = submission;
    bool more;
    do
        more = run_claim(worker, submission);
    while (more && keeps_turn(pool, submission));
    worker->submission = interrupted;

    pthread_mutex_lock(&pool->lock);
    move_worker(submission, interrupted);
    if (starts_prefill) {
        worker->prefilling = false;
        pool->prefilling--;
    }
    if (!more)
        set_queued(pool, submission, false);
    if (--submission->serving == 0 && !submission->queued)
        pthread_cond_signal(&submission->finished);
}

/* One on this node, if there is any, for the sake of its scratch memory. */
static struct worker *take_worker(struct pool *pool, int node)
{
    struct worker *worker = SLIST_FIRST(&pool->idle_workers);
    while (worker && worker->node != node && SLIST_NEXT(worker, link))
        worker = SLIST_NEXT(worker, link);
    if (worker)
        SLIST_REMOVE(&pool->idle_workers, worker, worker, link);
    return worker;
}

/* Lets go of the pool's lock while `word` keeps its value, for SPIN_NS at most. False if it has
 * changed. */
static bool spin_while_same(struct pool *pool, const atomic_int *word)
{
    int value = *word;
    pthread_mutex_unlock(&pool->lock);
    for (int64_t until = now_ns() + SPIN_NS; *word == value && now_ns() < until;)
        sched_yield();
    pthread_mutex_lock(&pool->lock);
    return *word == value;
}

static void *pool_thread(void *home)
{
    struct pool *pool = ((struct worker *)home)->pool;
    int node = ((struct worker *)home)->node;
    numa_settle(node);
    pthread_mutex_lock(&pool->lock);
    while (!pool->stopping) {
        struct worker *worker = next_submission(pool, NULL) ? take_worker(pool, node) : NULL;
        if (!worker) {
            pthread_cond_wait(&pool->work, &pool->lock);
            continue;
        }
        for (struct submission *submission; (submission = next_submission(pool, NULL));)
            serve(worker, submission);
        SLIST_INSERT_HEAD(&pool->idle_workers, worker, link);
        pool->spinning++;
        if (spin_while_same(pool, &pool->wakes))
            pool->spinning--;
    }
    pthread_mutex_unlock(&pool->lock);
    return NULL;
}

static void wake_threads(struct pool *pool, int64_t count)
{
    enum { FEW = 8 }; /* beyond which one system call for all is cheaper than one for each */
    int64_t woken = 0;
    for (struct worker *idle = SLIST_FIRST(&pool->idle_workers); idle && woken < count;
         idle = SLIST_NEXT(idle, link))
        woken++;
    if (woken > 0 && pool->spinning) {
        woken -= pool->spinning;
        pool->spinning = 0;
        pool->wakes++;
    }
    if (woken > FEW && woken > pool->threads / 2)
        pthread_cond_broadcast(&pool->work);
    else
        while (woken-- > 0)
            pthread_cond_signal(&pool->work);
}

/* When a request that waits must next ask whether it has stopped. */
static int64_t next_check_ns(const struct control *control)
{
    int64_t deadline = control->deadline_ns ? control->deadline_ns : INT64_MAX;
    return control->cancelled ? min64(deadline, now_ns() + QUEUED_POLL_NS) : deadline;
}

/* Waits for the submission's last task, and withdraws the submission if its request stops in the
 * queue. Holds the pool's lock on entry and on return. */
static void await(struct pool *pool, struct submission *submission)
{
    while (submission->queued) {
        int64_t check_ns = next_check_ns(submission->control);
        if (check_ns == INT64_MAX) {
            pthread_cond_wait(&submission->finished, &pool->lock);
            continue;
        }
        struct timespec until = timespec_in(check_ns - now_ns());
        pthread_cond_clockwait(&submission->finished, &pool->lock, CLOCK_MONOTONIC, &until);
        if (!submission->queued)
            break;
        pthread_mutex_unlock(&pool->lock); /* `cancelled` may block, or use the pool */
        bool proceed = control_proceed(submission->control, now_ns());
        pthread_mutex_lock(&pool->lock);
        if (!proceed)
            set_queued(pool, submission, false);
    }
    while (submission->serving && !spin_while_same(pool, &submission->serving))
        continue;
    while (submission->serving)
        pthread_cond_wait(&submission->finished, &pool->lock);
}

/* A thread that is not the pool's serves only its own job, and leaves when it is another's turn.
 * Holds the pool's lock on entry and on return. */
static void join_job(struct submission *submission, int64_t helpers)
{
    struct pool *pool = submission->pool;
    struct worker *worker = next_submission(pool, NULL) ? take_worker(pool, numa_here()) : NULL;
    if (!worker)
        return;
    wake_threads(pool, helpers);
    while (next_submission(pool, NULL) == submission)
        serve(worker, submission);
    SLIST_INSERT_HEAD(&pool->idle_workers, worker, link);
    if (next_submission(pool, NULL))
        wake_threads(pool, 1);
}

static void join_job_from_team(void *context)
{
    struct submission *submission = context;
    pthread_mutex_lock(&submission->pool->lock);
    join_job(submission, 0);
    pthread_mutex_unlock(&submission->pool->lock);
}

/* Gives the submission to the calling thread's tenant. Light jobs never yield, so beside the steps
 * of a tenant that has had fewer cores, only a brief job counts as light. */
static void assign_share(struct pool *pool, struct submission *submission, int64_t now)
{
    struct share *share = submission->share = thread_share;
    if (!share)
        return;
    bool brief = submission->job->cost_ns <= BRIEF_COST_NS;
    struct share *other = recent_other(&pool->decoding, share, now);
    submission->prefill = !brief && !submission->control->step;
    if (submission->urgency == LIGHT && !brief && other &&
        share_load(other, now) < share_load(share, now))
        submission->urgency = STEP;
    if (submission->control->step)
        recent_note(&pool->decoding, share, now);
}

attn_status pool_run(struct pool *pool, const struct job *job, struct control *control)
{
    if (job->tasks == 0 || control->status != ATTN_OK)
        return control->status;
    const struct team *team = &control->team;
    bool worthwhile = job->cost_ns >= (team->threads > 1 ? 2 * CLAIM_NS : PARALLEL_COST_NS);
    int64_t claims = worthwhile ? (int64_t)(job->cost_ns / CLAIM_NS) : 1;
    int64_t wanted = min64(min64(claims, job->tasks), pool->threads);
    int64_t submitted_ns = now_ns();
    struct submission submission = {.pool = pool,
                                    .job = job,
                                    .control = control,
                                    .urgency = job->cost_ns <= LIGHT_COST_NS ? LIGHT
                                               : control->step               ? STEP
                                                                             : HEAVY,
                                    .nodes = claims > 1 ? numa_nodes() : 1,
                                    .tasks_per_claim = ceil_div(job->tasks, claims),
                                    .turn_ns = submitted_ns - control->queued_ns,
                                    .finished = PTHREAD_COND_INITIALIZER};
    for (int node = 0; node < submission.nodes; node++) {
        atomic_init(&submission.cursors[node].next, job->tasks * node / submission.nodes);
        submission.cursors[node].end = job->tasks * (node + 1) / submission.nodes;
    }

    pthread_mutex_lock(&pool->lock);
    assign_share(pool, &submission, submitted_ns);
    set_queued(pool, &submission, true);
    if (wanted > 1 && team->threads > 1) {
        wake_threads(pool, wanted - team->threads);
        pthread_mutex_unlock(&pool->lock);
        /* Always the whole team, since OpenMP ends the threads that a smaller one leaves out. */
        team->run(join_job_from_team, &submission, (unsigned)team->threads, 0);
        pthread_mutex_lock(&pool->lock);
    } else {
        join_job(&submission, wanted - 1);
    }
    await(pool, &submission);
    pthread_mutex_unlock(&pool->lock);

    pthread_cond_destroy(&submission.finished);
    control->queued_ns += (submission.started_ns ? submission.started_ns : now_ns()) - submitted_ns;
    return control->status;
}

/* So that it cannot starve, a task keeps its thread for a while after it has yielded: for a quarter
 * of the time that it gave up, or for a sixteenth if that was long. */
static void yield_to_urgent(struct worker *worker, int64_t start)
{
    struct pool *pool = worker->pool;
    enum urgency urgency = worker->submission->urgency;
    int64_t yielded_ns = 0;
    pthread_mutex_lock(&pool->lock);
    for (struct submission *submission;
         yielded_ns < YIELD_NS && (submission = next_submission(pool, worker));) {
        serve(worker, submission);
        yielded_ns = now_ns() - start;
    }
    pthread_mutex_unlock(&pool->lock);
    worker->next_yield_ns[urgency] =
        start + yielded_ns + max64(min64(yielded_ns, YIELD_NS) / 4, yielded_ns / 16);
}

bool worker_proceed(struct worker *worker)
{
    int64_t now = now_ns();
    enum urgency urgency = worker->submission->urgency;
    if (urgency > LIGHT && worker->pool->waiting[urgency - 1] &&
        now >= worker->next_yield_ns[urgency])
        yield_to_urgent(worker, now);
    return control_proceed(worker->submission->control, now);
}

void *worker_scratch(struct worker *worker, size_t bytes)
{
    void *scratch = worker->scratch + worker->scratch_used;
    worker->scratch_used += (size_t)round_up((int64_t)bytes, CACHE_LINE);
    assert(worker->scratch_used <= (URGENCIES - worker->submission->urgency) * TASK_SCRATCH_BYTES);
    return scratch;
}

void worker_release(struct worker *worker, void *scratch)
{
    worker->scratch_used = (size_t)((char *)scratch - worker->scratch);
}

static struct pool *create(int threads, int own_threads)
{
    struct pool *pool = malloc(sizeof *pool);
    if (!pool)
        return NULL;
    size_t count = (size_t)threads;
    *pool = (struct pool){
        .lock = PTHREAD_ADAPTIVE_MUTEX_INITIALIZER_NP,
        .work = PTHREAD_COND_INITIALIZER,
        .queue = TAILQ_HEAD_INITIALIZER(pool->queue),
        .threads = threads,
        .workers = aligned_alloc(CACHE_LINE, count * sizeof *pool->workers),
        .thread_ids = calloc(count, sizeof *pool->thread_ids),
        .scratch = mmap(NULL, count * WORKER_SCRATCH_BYTES, PROT_READ | PROT_WRITE,
                        MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0),
    };
    bool allocated = pool->workers && pool->thread_ids && pool->scratch != MAP_FAILED;
    if (allocated) {
        madvise(pool->scratch, count * WORKER_SCRATCH_BYTES, MADV_HUGEPAGE);
        for (size_t i = 0; i < count; i++) {
            pool->workers[i] = (struct worker){.pool = pool,
                                               .node = numa_home((int)i, threads),
                                               .scratch = pool->scratch + i * WORKER_SCRATCH_BYTES};
            SLIST_INSERT_HEAD(&pool->idle_workers, &pool->workers[i], link);
        }
        while (pool->started < own_threads &&
               pthread_create(&pool->thread_ids[pool->started], NULL, pool_thread,
                              &pool->workers[pool->started]) == 0)
            pool->started++;
    }
    if (allocated && pool->started == own_threads)
        return pool;
    pool_destroy(pool);
    return NULL;
}

struct pool *pool_create(int threads)
{
    return create(threads, threads);
}

struct pool *pool_create_for_team(int threads)
{
    return create(threads, 0);
}

void pool_destroy(struct pool *pool)
{
    pthread_mutex_lock(&pool->lock);
    pool->stopping = true;
    pthread_cond_broadcast(&pool->work);
    pthread_mutex_unlock(&pool->lock);
    for (int i = 0; i < pool->started; i++)
        pthread_join(pool->thread_ids[i], NULL);
    pool_discard(pool);
}

void pool_discard(struct pool *pool)
{
    if (pool->scratch != MAP_FAILED)
        munmap(pool->scratch, (size_t)pool->threads * WORKER_SCRATCH_BYTES);
    free(pool->thread_ids);
    free(pool->workers);
    free(pool);
}
