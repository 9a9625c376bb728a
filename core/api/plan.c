/* Plans: a request's way through the library. Validate and claim the cache; write to it, summarise
 * the mask, and run the passes; commit. */
#include "core/cache/write.h"
#include "core/diagnose/diagnose.h"
#include "core/problem/mask.h"
#include "engine.h"
#include "ladder.h"

#include <math.h>
#include <stdlib.h>

struct attn_plan {
    attn_engine *engine;
    attn_options options;
    struct control control;
    struct problem problem;
    struct transaction transaction;
    attn_outputs outputs; /* without data */
    attn_tensor mask, candidate, scores, probs;
    bool succeeded;
};

/* Gives words to the failures that the pool and the stages report by status alone. */
static attn_status explain(attn_status status, const attn_options *options, attn_error *error)
{
    switch (status) {
    case ATTN_DEADLINE:
        return attn_fail(error, status, "timeout_ms", "the deadline of %g ms passed",
                         options->timeout_ms);
    case ATTN_CANCELLED: return attn_fail(error, status, NULL, "the request was cancelled");
    case ATTN_NO_MEMORY: return out_of_memory(error);
    default: return status;
    }
}

static bool is_step(const struct problem *problem, const attn_request *request)
{
    enum { MOST_STEP_TOKENS = 16 }; /* a speculative step checks several */
    return request->q.dtype && problem->q_rows <= MOST_STEP_TOKENS && !request->candidate.dtype &&
           request->options.precision != ATTN_F64;
}

static attn_status prepare(attn_plan *plan, const attn_request *request, attn_error *error)
{
    attn_options *options = &plan->options;
    TRY(problem_begin(&plan->problem, request, error));
    int64_t now = now_ns();
    plan->control = (struct control){.cancelled = request->cancelled,
                                     .context = request->context,
.step = is_step(&plan->problem, request),
                                     .next_poll_ns = now + POLL_NS};
    if (options->timeout_ms > 0)
        plan->control.deadline_ns = now + (int64_t)fmin(options->timeout_ms * 1e6, 0x1p62);
    if (!options->verify)
        options->verify = request->cache ? ATTN_UNVERIFIED : ATTN_SAMPLE;
    TRY(transaction_open(&plan->transaction, request, &plan->problem, &plan->control, error));
    return problem_complete(&plan->problem, request, &plan->outputs, error);
}

attn_status attn_plan_create(attn_engine *engine, const attn_request *request, attn_plan **plan,
                             attn_error *error)
{
    *plan = malloc(sizeof **plan);
    if (!*plan)
        return out_of_memory(error);
    **plan = (attn_plan){.engine = engine,
                         .options = request->options,
                         .mask = request->mask,
                         .candidate = request->candidate,
                         .scores = request->scores,
                         .probs = request->probs};
    attn_status status = explain(prepare(*plan, request, error), &request->options, error);
    if (status != ATTN_OK) {
        attn_plan_destroy(*plan);
        *plan = NULL;
    }
    return status;
}

void attn_plan_commit(attn_plan *plan)
{
    if (plan->succeeded)
        transaction_commit(&plan->transaction);
}

attn_outputs attn_plan_outputs(const attn_plan *plan)
{
    return plan->outputs;
}

attn_demand attn_plan_demand(const attn_plan *plan)
{
    enum { EXP_FLOPS = 128, F64_FACTOR = 10 };
    const struct problem *problem = &plan->problem;
    const attn_options *options = &plan->options;
    bool diagnosis = plan->candidate.dtype,
         budget = !isnan(options->min_pcc) || !isnan(options->max_rel_l2);
    double width = problem->head_dim + problem->value_dim, pairs = 0;
    for (int64_t b = 0; b < problem->batch; b++) {
        int64_t q_len = problem->sequences[b].q_len;
        struct span ends[] = {problem_span(problem, b, 0), problem_span(problem, b, q_len / 2),
                              problem_span(problem, b, q_len)};
        for (size_t i = 0; i < COUNT(ends); i++) /* Simpson's rule */
            pairs += (i == 1 ? 4 : 1) / 6.0 * (double)(ends[i].end - ends[i].first) *
                     (double)(q_len * problem->q_heads);
    }
    bool exact = diagnosis || options->precision == ATTN_F64 || options->verify == ATTN_FULL;
    attn_demand demand = {pairs * (2 * width + EXP_FLOPS) * (exact ? F64_FACTOR : 1),
                          256 * (double)problem->batch};

    double heads = (double)(problem->batch * problem->q_heads),
           rows = heads * (double)problem->q_rows;
    double keys_in_use = (double)problem->kv_rows * plan->engine->threads;
    attn_tensor blocks = problem_blocks(problem);
    demand.bytes += (budget || diagnosis ? 2048 * heads : 0) + (exact ? 64 * rows : 0);
    demand.bytes += (double)attn_tensor_bytes(&plan->mask) / 16 + (problem->mask.data ? rows : 0);
    demand.bytes += diagnosis ? keys_in_use * (width + 4) * sizeof(double) : 0;
    demand.bytes += problem->k.dtype == ATTN_I8 ? rows * problem->head_dim * sizeof(float) : 0;
    if (options->sparse)
        demand.bytes += (double)attn_tensor_bytes(&blocks) +
                        keys_in_use * (4096 / (double)problem->block_size + 32);
    return demand;
}

void attn_plan_destroy(attn_plan *plan)
{
    if (!plan)
        return;
    transaction_close(&plan->transaction);
    problem_free(&plan->problem);
    free(plan);
}

/* Gives a planned output the caller's memory. */
static attn_status bind_output(attn_tensor *planned, const attn_tensor *given, const char *name,
                               attn_error *error)
{
    if (planned->dtype && (!given->data || attn_tensor_bytes(given) != attn_tensor_bytes(planned)))
        return attn_fail(error, ATTN_INVALID, name, "%s needs %zu bytes of data", name,
                         attn_tensor_bytes(planned));
    planned->data = given->data;
    return ATTN_OK;
}

static struct run run_of(attn_plan *plan)
{
    const attn_engine *engine = plan->engine;
    return (struct run){.problem = &plan->problem,
                        .backend = &engine->backend,
                        .pool = engine->pool,
                        .threads = engine->threads,
                        .control = &plan->control};
}

static attn_status run_stages(attn_plan *plan, struct run *run, const attn_outputs *outputs,
                              attn_metrics *metrics, attn_error *error)
{
    int64_t start = busy_ns(run->control);
    TRY(transaction_write(&plan->transaction, &plan->problem, run, error));
    TRY(mask_summarise(run->problem, run->pool, run->control, &run->summary));
    TRY(ladder_run(run, &plan->options, &outputs->block_mask, metrics));
    metrics->compute_ms = (double)(busy_ns(run->control) - start) * 1e-6 - metrics->verify_ms;
    return ATTN_OK;
}

attn_status attn_plan_run(attn_plan *plan, const attn_outputs *outputs, attn_metrics *metrics,
                          attn_error *error)
{
    const attn_options *options = &plan->options;
    const attn_engine *engine = plan->engine;
    if (plan->transaction.committed)
        return attn_fail(error, ATTN_INVALID, NULL, "the plan has been committed");
    attn_outputs bound = plan->outputs;
    TRY(bind_output(&bound.output, &outputs->output, "output", error));
    TRY(bind_output(&bound.lse, &outputs->lse, "lse", error));
    TRY(bind_output(&bound.block_mask, &outputs->block_mask, "block_mask", error));
    plan->problem.output = view_of(&bound.output, options->layout);
    if (bound.lse.dtype)
        bound.lse.shape[bound.lse.rank++] = 1; /* rows of one element */
    plan->problem.lse = view_of(&bound.lse, ATTN_BHLD);

    struct run run = run_of(plan);
    *metrics = (attn_metrics){.backend = engine->backend.name, .threads = engine->threads};
    attn_status status = run_stages(plan, &run, &bound, metrics, error);
    plan->succeeded = status == ATTN_OK;
    metrics->queue_ms = (double)plan->control.queued_ns * 1e-6;
    free(run.summary.data);
    return explain(status, options, error);
}

attn_status attn_plan_diagnose(attn_plan *plan, attn_diagnosis *diagnosis, attn_error *error)
{
    struct problem *problem = &plan->problem;
    if (!plan->candidate.dtype)
        return attn_fail(error, ATTN_INVALID, "candidate",
                         "tensor candidate, the output to be judged, is missing");
    if (plan->transaction.cache)
        return attn_fail(error, ATTN_INVALID, "candidate",
                         "a diagnosis takes k and v, not a cache");
    attn_tensor matrix = {
        NULL, ATTN_F32, 4, {problem->batch, problem->q_heads, problem->q_rows, problem->kv_rows}};
    TRY(check_floats_like(&plan->candidate, "candidate", &plan->outputs.output, error));
    TRY(check_floats_like(&plan->scores, "scores", &matrix, error));
    TRY(check_floats_like(&plan->probs, "probs", &matrix, error));
    problem->output = view_of(&plan->candidate, plan->options.layout);
    struct view scores = view_of(&plan->scores, ATTN_BHLD),
                probs = view_of(&plan->probs, ATTN_BHLD);
    struct run run = run_of(plan);
    *diagnosis = (attn_diagnosis){0};
    attn_status status = diagnose_run(&run, &scores, &probs, &plan->options, diagnosis);
    if (status != ATTN_OK)
        attn_diagnosis_free(diagnosis);
    return explain(status, &plan->options, error);
}
