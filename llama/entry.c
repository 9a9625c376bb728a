/* The entry from ggml: decides who computes a node, says so, and runs the library.
 *
 * Each thread that computes graphs has a session, with all the memory that its ops need. So
 * contexts on different threads share nothing that changes. */
#include "attnd_ggml.h"

#include "core/api/engine.h"
#include "core/plan/engine.h"
#include "core/plan/passes.h"
#include "core/runtime/float_mode.h"
#include "core/sparse/xattention_select.h"
#include "masks.h"
#include "op.h"
#include "settings.h"
#include "team.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* For each thread: more than a decode step's schedule takes, however long the context grows. */
enum { STEP_BYTES = 1 << 20 };

struct session {
    struct pool *pool;
    int threads; /* that the pool has room for */
    struct op op;
    struct masks masks;
    struct workspace workspace;
};

/* These do not change after attnd_ggml_init. */
static struct settings settings;
static struct backend backend;
static pthread_key_t session_key;

/* Lines go straight to stderr. llama.cpp's programs hide what ggml logs below a warning. */
#define SAY(format, ...) fprintf(stderr, "attnd: " format "\n", __VA_ARGS__)

/* True the first time that it is given this constant. */
static bool is_news(const char *topic)
{
    static _Atomic(const char *) told[16];
    for (size_t i = 0; i < COUNT(told); i++) {
        const char *other = told[i];
        if (!other && atomic_compare_exchange_strong(&told[i], &other, topic))
            return true;
        if (other == topic)
            break;
    }
    return false;
}

static void close_session(void *own)
{
    struct session *session = own;
    if (session->pool)
        pool_destroy(session->pool);
    op_free(&session->op);
    masks_free(&session->masks);
    workspace_free(&session->workspace);
    free(session);
}

/* NULL if memory has run out. */
static struct session *open_session(int threads)
{
    struct session *session = pthread_getspecific(session_key);
    if (!session && (session = calloc(1, sizeof *session)))
        pthread_setspecific(session_key, session);
    if (session && session->threads < threads) {
        if (session->pool)
            pool_destroy(session->pool);
        session->pool = pool_create_for_team(threads);
        session->threads = session->pool ? threads : 0;
        buffer_reserve(&session->workspace.lists, (size_t)threads * STEP_BYTES);
        buffer_reserve(&session->workspace.results, (size_t)threads * STEP_BYTES);
    }
    return session && session->pool ? session : NULL;
}

/* An engine checks its kernels as it starts. Those that pass are all that is needed of it. */
static attn_status choose_backend(attn_error *error)
{
    attn_engine *engine;
    TRY(engine_open(&(struct engine_config){.threads = 1, .backend = settings.backend}, &engine,
                    error));
    backend = engine->backend;
    for (int i = 0; attn_engine_notice(engine, i); i++)
        SAY("%s", attn_engine_notice(engine, i));
    attn_engine_destroy(engine);
    return pthread_key_create(&session_key, close_session) ? out_of_memory(error) : ATTN_OK;
}

static void init_once(void)
{
    attn_error error;
    if (settings_read(&settings, &error) != ATTN_OK ||
        (settings.enabled && choose_backend(&error) != ATTN_OK)) {
        SAY("%s", error.message);
        exit(EXIT_FAILURE);
    }
}

void attnd_ggml_init(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, init_once);
}

void attnd_ggml_begin_graph(void)
{
    struct session *session = settings.enabled ? pthread_getspecific(session_key) : NULL;
    if (session)
        masks_forget(&session->masks);
}

/* XAttention always keeps the blocks on the diagonal, and only a causal mask says which those are.
 */
static attn_sparse choose_sparsity(const struct problem *problem)
{
    attn_error error;
    if (!settings.options.sparse || problem->reach_right != 0)
        return ATTN_DENSE;
    if (select_check(problem, &error) == ATTN_OK)
        return settings.options.sparse;
    if (is_news("sparsity"))
        SAY("attention stays dense, since %s", error.message);
    return ATTN_DENSE;
}

static void report(const struct session *session, const struct ggml_tensor *node,
                   const struct metrics *metrics)
{
    const struct problem *problem = &session->op.problem;
    if (is_news("running"))
        SAY("flash attention runs on attnd %s (%s, K %s, V %s%s); ATTND_GGML=0 turns that off",
            ATTN_VERSION, backend.simd, ggml_type_name(node->src[SRC_K]->type),
            ggml_type_name(node->src[SRC_V]->type), settings.options.sparse ? ", XAttention" : "");
    if (settings.trace)
        SAY("ran kernel=%s queries=%lld keys=%lld causal=%d summaries=%lld blocks=%lld/%lld "
            "redone=%lld",
            metrics->kernel, (long long)problem->q_tokens, (long long)problem->sequences->kv_len,
            problem->reach_right == 0, (long long)session->masks.summaries,
            (long long)metrics->blocks_computed, (long long)metrics->blocks_total,
            (long long)metrics->rows_redone);
}

static attn_status attend(struct team team, struct ggml_cgraph *graph, int node)
{
    OWN_FLOAT_MODE(false);
    struct session *session = open_session(team.threads);
    if (!session)
        return ATTN_NO_MEMORY;
    struct problem *problem = &session->op.problem;
    struct control control = {.team = team};
    struct run run = {.problem = problem,
                      .backend = &backend,
                      .pool = session->pool,
                      .threads = team.threads,
                      .control = &control,
                      .workspace = &session->workspace};
    TRY(op_read(&session->op, ggml_graph_node(graph, node), &settings.options));
    TRY(masks_apply(&session->masks, graph, node, problem, &run));
    struct options options = settings.options;
    options.sparse = choose_sparsity(problem);
    struct metrics metrics = {0};
    TRY(passes_run(&run, &options, &(attn_tensor){0}, &metrics));
    report(session, ggml_graph_node(graph, node), &metrics);
    return ATTN_OK;
}

/* NULL if attnd computes the node; or else why it does not. */
static const char *reason_to_decline(const struct ggml_tensor *node)
{
    if (!settings.enabled)
        return "ATTND_GGML is 0";
    if (node->op == GGML_OP_SOFT_MAX)
        return "flash attention is off, by -fa off or for this model";
    return op_refusal(node);
}

bool attnd_ggml_compute(const struct attnd_ggml_thread *thread, struct ggml_cgraph *graph, int node)
{
    const struct ggml_tensor *tensor = ggml_graph_node(graph, node);
    if (tensor->op == GGML_OP_SOFT_MAX && !tensor->src[1])
        return false; /* without a mask it is rarely attention's */
    const char *reason = reason_to_decline(tensor);
    if (reason) {
        if (thread->index == 0 && (is_news(reason) || settings.trace))
            SAY("ggml computes attention, because %s", reason);
        return false;
    }
    if (thread->index > 0) {
        team_follow(thread);
        return true;
    }
    if (attend(team_lead(thread), graph, node) != ATTN_OK)
        GGML_ABORT("attnd: out of memory"); /* an op has no way to fail */
    team_dismiss(thread);
    return true;
}
