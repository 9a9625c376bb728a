/* Engines, calls and plans by key. The handles are opaque, so keys can be added in any release. */
#include "core/plan/plan.h"
#include "engine.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* Takes keys and values by turns, up to a NULL key. */
static attn_status set_all(void *object, const struct option_field *table,
                           const char *const pairs[], attn_error *error)
{
    for (; pairs && pairs[0]; pairs += 2)
        TRY(option_set(object, table, pairs[0], pairs[1], error));
    return ATTN_OK;
}

#define FIELD(type, name, ...)                                                                     \
    {                                                                                              \
#name, offsetof(type, name), __VA_ARGS__                                                   \
    }

attn_status attn_engine_open(const char *const settings[], attn_engine **engine, attn_error *error)
{
    struct given {
        int64_t threads, cache_memory;
        const char *backend;
    } given = {0};
    static const struct option_field table[] = {
        FIELD(struct given, threads, OPTION_INTEGER, ANY_CALL, NULL),
        FIELD(struct given, backend, OPTION_TEXT, ANY_CALL, NULL),
        FIELD(struct given, cache_memory, OPTION_INTEGER, ANY_CALL, NULL),
        {0}};
    TRY(set_all(&given, table, settings, error));
    struct engine_config config = {(int)clamp64(given.threads, INT32_MIN, INT32_MAX), given.backend,
                                   given.cache_memory};
    return engine_open(&config, engine, error);
}

struct attn_call {
    struct request request;
};

attn_status attn_call_create(attn_call **call, attn_error *error)
{
    if (!(*call = malloc(sizeof **call)))
        return out_of_memory(error);
    (*call)->request = (struct request){.options = options_default()};
    return ATTN_OK;
}

void attn_call_destroy(attn_call *call)
{
    free(call);
}

attn_status attn_call_set_tensor(attn_call *call, const char *name, const attn_tensor *tensor,
                                 attn_error *error)
{
    const struct tensor_field *field = tensor_find(ANY_CALL, name, " (it is an option)", error);
    if (!field)
        return error->status;
    *request_tensor(&call->request, field) = tensor ? *tensor : (attn_tensor){0};
    if (field->strides)
        *request_strides(&call->request, field) = (struct strides){0};
    return ATTN_OK;
}

attn_status attn_call_set_strides(attn_call *call, const char *name, int rank,
                                  const int64_t strides[], attn_error *error)
{
    struct strides *place = strcmp(name, "output") == 0 ? &call->request.output_strides : NULL;
    for (const struct tensor_field *field = tensor_fields; field->name; field++)
        if (strcmp(field->name, name) == 0)
            place = request_strides(&call->request, field);
    if (!place || rank < 0 || rank > ATTN_MAX_RANK)
        return attn_fail(error, ATTN_INVALID, name,
                         "'%.64s' is given %d strides, but only q, k, v, mask and output take any, "
                         "and at most %d",
                         name, rank, ATTN_MAX_RANK);
    *place = (struct strides){.given = rank > 0};
    for (int axis = 0; axis < rank; axis++)
        place->of[axis] = strides[axis];
    return ATTN_OK;
}

void attn_call_set_team(attn_call *call, attn_team_runner *run, int threads)
{
    call->request.team = (struct team){run, run ? threads : 0};
}

attn_status attn_call_set_option(attn_call *call, const char *name, const char *value,
                                 attn_error *error)
{
    struct options options = call->request.options;
    TRY(option_set(&options, option_fields, name, value, error));
    TRY(options_check(&options, error));
    call->request.options = options;
    return ATTN_OK;
}

attn_status attn_call_set_number(attn_call *call, const char *name, double value, attn_error *error)
{
    struct options options = call->request.options;
    const struct option_field *field = option_find(option_fields, ANY_CALL, name);
    if (!field || !option_store_number(&options, field, value)) {
        char text[32]; /* for the message */
        snprintf(text, sizeof text, "%.17g", value);
        return field ? option_refuse(field, text, error)
                     : attn_call_set_option(call, name, text, error);
    }
    TRY(options_check(&options, error));
    call->request.options = options;
    return ATTN_OK;
}

void attn_call_set_cache(attn_call *call, attn_cache *cache)
{
    call->request.cache = cache;
}

void attn_call_set_cancel(attn_call *call, bool (*cancelled)(void *context), void *context)
{
    call->request.cancelled = cancelled;
    call->request.context = context;
}

attn_status attn_call_plan(attn_engine *engine, const attn_call *call, attn_plan **plan,
                           attn_error *error)
{
    return plan_create(engine, &call->request, plan, error);
}

attn_tensor *attn_plan_output(attn_plan *plan, const char *name)
{
    for (const struct output_field *field = output_fields; field->name; field++)
        if (strcmp(field->name, name) == 0 && output_tensor(&plan->outputs, field)->dtype)
            return output_tensor(&plan->outputs, field);
    return NULL;
}

/* The n of "causes.n.member" after a diagnosis, or -1. */
static int cause_named(const attn_plan *plan, const char *name, const char *member)
{
    for (int n = 0; plan->analysis && n < plan->analysis->cause_count; n++) {
        char own[32];
        snprintf(own, sizeof own, "causes.%d.%s", n, member);
        if (strcmp(own, name) == 0)
            return n;
    }
    return -1;
}

double attn_plan_number(const attn_plan *plan, const char *name)
{
    int cause = cause_named(plan, name, "confirmed");
    if (cause >= 0)
        return plan->analysis->confirmed[cause];
    const struct metrics *m = &plan->metrics;
    const attn_accuracy *a = &m->accuracy;
    const struct {
        const char *name;
        double value;
    } all[] = {{"threads", (double)m->threads},
               {"time_ms.queue", m->queue_ms},
               {"time_ms.compute", m->compute_ms},
               {"time_ms.select", m->select_ms},
               {"time_ms.verify", m->verify_ms},
               {"throughput.tokens_per_s", per_second(m, (double)m->tokens)},
               {"throughput.gflops", per_second(m, m->flops * 1e-9)},
               {"throughput.kv_gb_per_s", per_second(m, m->kv_bytes * 1e-9)},
               {"sparsity.blocks_total", (double)m->blocks_total},
               {"sparsity.blocks_computed", (double)m->blocks_computed},
               {"sparsity.keys_total", (double)m->keys_total},
               {"sparsity.keys_computed", (double)m->keys_computed},
               {"quantisation.k_rel_l2", m->quantised ? loss_rel_l2(m->losses[KEYS]) : NAN},
               {"quantisation.v_rel_l2", m->quantised ? loss_rel_l2(m->losses[VALUES]) : NAN},
               {"rows_redone", (double)m->rows_redone},
               {"accuracy.rows_checked", (double)a->rows_checked},
               {"accuracy.rows_total", (double)a->rows_total},
               {"accuracy.pcc", a->pcc},
               {"accuracy.rel_l2", a->rel_l2},
               {"accuracy.max_abs", a->max_abs},
               {"accuracy.nonfinite", (double)a->nonfinite},
               {"accuracy.budget_met", a->budget_met},
               {"accuracy.retries", a->retries}};
    bool measured = plan->succeeded && (m->verified || strncmp(name, "accuracy.", 9) != 0);
    for (size_t i = 0; measured && i < COUNT(all); i++)
        if (strcmp(all[i].name, name) == 0)
            return all[i].value;
    return NAN;
}

const char *attn_plan_text(const attn_plan *plan, const char *name)
{
    const struct analysis *analysis = plan->analysis;
    int cause = cause_named(plan, name, "family");
    if (cause >= 0)
        return family_name(analysis->families[cause]);
    if (analysis && analysis->made && strcmp(name, "severity") == 0)
        return severity_name(analysis->severity);
    if (analysis && analysis->made && strcmp(name, "where") == 0)
        return analysis->where;
    const struct metrics *m = &plan->metrics;
    const char *const all[][2] = {{"backend", m->backend},
                                  {"kernel", m->kernel},
                                  {"precision", arithmetic_name(m->precision)},
                                  {"softmax", softmax_name(m->softmax)},
                                  {"sparsity.method", sparse_name(m->sparse)}};
    for (size_t i = 0; plan->succeeded && i < COUNT(all); i++)
        if (strcmp(all[i][0], name) == 0)
            return all[i][1];
    return NULL;
}
