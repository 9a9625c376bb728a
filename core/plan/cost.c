/* What a plan will take, as far as that is known before it runs. */
#include "core/attend/schedule.h"
#include "core/problem/run.h"
#include "core/sparse/sketch_scan.h"
#include "plan.h"

attn_demand attn_plan_demand(const attn_plan *plan)
{
    const struct problem *problem = &plan->problem;
    const struct options *options = &plan->request.options;
    const attn_cache *cache = plan->request.cache;
    bool diagnosis = plan->request.candidate.dtype, budget = options_have_budget(options);
    double width = problem->head_dim + problem->value_dim, pairs = 0;
    for (int64_t b = 0; b < problem->batch; b++)
        pairs += (double)(problem->sequences[b].q_len * problem->q_heads) *
                 problem_mean_keys(problem, b);
    bool exact = diagnosis || options->precision == ATTN_F64 || options->verify == ATTN_FULL;
    double heads = (double)(problem->batch * problem->q_heads),
           rows = (double)(problem->q_heads * problem->q_tokens);
    /* The cache's pending writes, and the schedule's work items. */
    attn_demand demand = {pairs * pair_flops(problem, exact),
                          384 * (double)(problem->batch * (1 + problem->kv_heads)) + 2 * rows};

    demand.bytes += schedule_merge_bytes(problem, plan->engine->threads);
    double keys_in_use = (double)problem->kv_rows * plan->engine->threads;
    attn_tensor blocks = problem_blocks(problem);
    demand.bytes += (budget || diagnosis ? 2048 * heads : 0) + (exact ? 64 * rows : 0);
    demand.bytes += diagnosis ? rows * (64 + 4.0 * problem->value_dim) + plan->widening.bytes : 0;
    demand.bytes +=
        (double)attn_tensor_bytes(&plan->request.mask) / 16 + (problem->mask.data ? rows : 0);
    demand.bytes += diagnosis ? keys_in_use * (2 * width + 8) * sizeof(double) : 0;
    demand.bytes +=
        cache && plan->cached.layouts[0]->rotated ? rows * problem->head_dim * sizeof(float) : 0;
    if (options->sparse == ATTN_SKETCH)
        demand.bytes += sketch_scan_bytes(problem);
    if (options->sparse == ATTN_XATTENTION)
        demand.bytes += (double)attn_tensor_bytes(&blocks) +
                        keys_in_use * (4096 / (double)problem->block_size + 32);
    return demand;
}
