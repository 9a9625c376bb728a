#include "plan.h"

#include "core/cache/write.h"
#include "core/problem/checks.h"
#include "core/problem/mask.h"
#include "core/problem/validation.h"
#include "core/runtime/float_mode.h"
#include "core/sparse/sketch_scan.h"
#include "core/sparse/xattention_select.h"
#include "passes.h"

#include <stdlib.h>

static bool is_step(const struct problem *problem, const struct request *request)
{
    enum { MOST_STEP_TOKENS = 16 }; /* a speculative step checks several */
    return request->q.dtype && problem->q_rows <= MOST_STEP_TOKENS && !request->candidate.dtype &&
           request->options.precision != ATTN_F64;
}

static attn_status prepare(attn_plan *plan, attn_error *error)
{
    struct request *request = &plan->request;
    struct options *options = &request->options;
    struct problem *problem = &plan->problem;
    control_start(&plan->control, options->timeout_ms, request->cancelled, request->context);
    TRY(widen_request(&plan->widening, request, error));
    attn_cache_geometry geometry;
    if (request->cache)
        TRY(cached_call_geometry(request, &geometry, error));
    TRY(problem_begin(problem, request, request->cache ? &geometry : NULL, error));
    plan->control.step = is_step(problem, request);
    plan->control.team = request->team;
    plan->control.most_flops = request->most_flops;
    if (!options->verify)
        options->verify = request->cache ? ATTN_UNVERIFIED : ATTN_SAMPLE;
    if (request->cache)
        TRY(cached_call_open(&plan->cached, request, problem, &plan->control, error));
    TRY(problem_complete(problem, request, &plan->outputs, error));
    TRY(cached_call_check_reach(&plan->cached, problem, error));
    if (request->q.dtype && options->sparse == ATTN_XATTENTION)
        TRY(select_check(problem, error));
    if (request->q.dtype && options->sparse == ATTN_SKETCH)
        TRY(sketch_check(problem, error));
    if (request->most_flops)
        control_spend(&plan->control, attn_plan_demand(plan).flops);
    return plan->control.status;
}

attn_status plan_create(attn_engine *engine, const struct request *request, attn_plan **plan,
                        attn_error *error)
{
    OWN_FLOAT_MODE(false);
    *plan = malloc(sizeof **plan);
    if (!*plan)
        return out_of_memory(error);
    **plan = (attn_plan){.engine = engine, .request = *request};
    attn_status status = control_explain(&(*plan)->control, prepare(*plan, error), error);
    if (status != ATTN_OK) {
        attn_plan_destroy(*plan);
        *plan = NULL;
    }
    return status;
}

void attn_plan_commit(attn_plan *plan)
{
    if (plan->succeeded)
        transaction_commit(&plan->cached.transaction);
}

void attn_plan_destroy(attn_plan *plan)
{
    if (!plan)
        return;
    cached_call_close(&plan->cached);
    problem_free(&plan->problem);
    widening_free(&plan->widening);
    free(plan->analysis);
    free(plan);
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

static attn_status run_stages(attn_plan *plan, struct run *run, attn_error *error)
{
    int64_t start = busy_ns(run->control);
    TRY(widening_fill(&plan->widening, run->control));
    if (plan->request.cache)
        TRY(cached_call_write(&plan->cached, &plan->problem, run, &plan->metrics, error));
    TRY(mask_summarise(run->problem, run->pool, run->control, &run->summary));
    TRY(passes_run(run, &plan->request.options, &plan->outputs.block_mask, &plan->metrics));
    plan->metrics.compute_ms =
        (double)(busy_ns(run->control) - start) * 1e-6 - plan->metrics.verify_ms;
    return ATTN_OK;
}

attn_status attn_plan_execute(attn_plan *plan, attn_error *error)
{
    OWN_FLOAT_MODE(false);
    if (plan->cached.transaction.committed)
        return attn_fail(error, ATTN_INVALID, NULL, "the plan has been committed");
    for (const struct output_field *field = output_fields; field->name; field++) {
        const attn_tensor *output = output_tensor(&plan->outputs, field);
        if (output->dtype && !output->data)
            return attn_fail(error, ATTN_INVALID, field->name, "%s needs %zu bytes of data",
                             field->name, attn_tensor_bytes(output));
    }
    const struct request *request = &plan->request;
    struct problem *problem = &plan->problem;
    TRY(check_strides(&plan->outputs.output, &request->output_strides, "output", error));
    problem->lse = problem_view_like_lse(problem, &plan->outputs.lse);
    problem->output = problem_view_like_q(problem, &plan->outputs.output, &request->output_strides,
                                          request->options.layout);

    struct run run = run_of(plan);
    plan->metrics = (struct metrics){.backend = run.backend->name, .threads = run.threads};
    attn_status status = run_stages(plan, &run, error);
    plan->succeeded = status == ATTN_OK;
    plan->metrics.queue_ms = (double)plan->control.queued_ns * 1e-6;
    free(run.summary.data);
    return control_explain(&plan->control, status, error);
}

attn_status attn_plan_diagnose(attn_plan *plan, attn_diagnosis *diagnosis, attn_error *error)
{
    OWN_FLOAT_MODE(false);
    const struct request *request = &plan->request;
    struct problem *problem = &plan->problem;
    if (!request->candidate.dtype)
        return attn_fail(error, ATTN_INVALID, "candidate",
                         "tensor candidate, the output to be judged, is missing");
    if (request->cache)
        return attn_fail(error, ATTN_INVALID, "candidate",
                         "a diagnosis takes k and v, not a cache");
    attn_tensor matrix = {
        NULL, ATTN_F32, 4, {problem->batch, problem->q_heads, problem->q_rows, problem->kv_rows}};
    TRY(check_floats_like(&request->candidate, "candidate", &plan->outputs.output, error));
    TRY(check_floats_like(&request->scores, "scores", &matrix, error));
    TRY(check_floats_like(&request->probs, "probs", &matrix, error));
    problem->output = problem_view_like_q(problem, &request->candidate, &(struct strides){0},
                                          request->options.layout);
    attn_tensor lse = problem_lse(problem);
    TRY(check_floats_like(&request->lse, "lse", &lse, error));
    struct evidence evidence = {view_of(&request->scores, ATTN_BHLD),
                                view_of(&request->probs, ATTN_BHLD),
                                problem_view_like_lse(problem, &request->lse), &plan->widening};
    free(plan->analysis);
    if (!(plan->analysis = calloc(1, sizeof *plan->analysis)))
        return out_of_memory(error);
    struct run run = run_of(plan);
    *diagnosis = (attn_diagnosis){0};
    attn_status status = widening_fill(&plan->widening, &plan->control);
    if (status == ATTN_OK)
        status = diagnose_run(&run, &evidence, &request->options, diagnosis, plan->analysis);
    if (status != ATTN_OK)
        attn_diagnosis_free(diagnosis);
    return control_explain(&plan->control, status, error);
}
