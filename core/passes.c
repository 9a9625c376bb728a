#include "passes.h"

#include "census.h"
#include "sparse/select.h"
#include "verify.h"

#include <math.h>
#include <stdlib.h>

/* The approximations of a pass. */
struct level {
    bool sparse, fast;
    attn_dtype precision;
};

enum { MOST_LEVELS = 5 };

struct passes {
    struct run *run;
    const struct problem *asked;
    struct problem attempt; /* the same, at the present level */
    const attn_options *options;
    attn_metrics *metrics;
    attn_tensor blocks; /* chosen */
    struct level levels[MOST_LEVELS];
    int level;
    struct verification verification;
    /* With a budget, for each head of each sequence: */
    int64_t heads;
    uint8_t *head_levels;
    bool *redo;
};

static attn_status attend(struct passes *passes)
{
    struct level *level = &passes->levels[passes->level];
    passes->attempt.fast = level->fast;
    passes->attempt.precision = level->precision;
    passes->run->problem = &passes->attempt;
    TRY(loop_run(passes->run));
    level->precision = passes->run->tally.precision;
    level->fast &= level->precision != ATTN_F64;
    return ATTN_OK;
}

static attn_status verify(struct passes *passes)
{
    struct problem exact = *passes->asked; /* without the chosen blocks, so that their cost shows */
    exact.heads = passes->attempt.heads;
    struct run run = {.problem = &exact,
                      .backend = passes->run->backend,
                      .pool = passes->run->pool,
                      .control = passes->run->control};
    int64_t start = busy_ns(run.control);
    attn_status status = verify_run(&run, &passes->verification);
    passes->metrics->verify_ms += (double)(busy_ns(run.control) - start) * 1e-6;
    return status;
}

/* Whether the budget holds with the squared error `doubt` times as large. */
static bool holds(const struct passes *passes, const struct moments *moments, double doubt)
{
    const attn_options *options = passes->options;
    double rel_l2 = moments_rel_l2(moments) * sqrt(doubt), pcc = moments_pcc(moments);
    double shortfall =
        isnan(pcc) || passes->run->tally.nonfinite ? rel_l2 * rel_l2 / 2 : (1 - pcc) * doubt;
    return !(rel_l2 > options->max_rel_l2) && !(shortfall > 1 - options->min_pcc); /* NaN is off */
}

static bool needs_rerun(const struct passes *passes, const struct findings *findings)
{
    const struct verification *verification = &passes->verification;
    bool sampled = verification->rows_checked < verification->rows_total;
    if (holds(passes, &findings->output, sampled ? findings_doubt(findings) : 1))
        return false;
    if (holds(passes, &findings->floor, 1)) /* a rerun can help, unless only doubt is left */
        return moments_rel_l2(&findings->output) > moments_rel_l2(&findings->floor);
    /* The output's dtype cannot meet the budget, so being near its best is enough. */
    return moments_rel_l2(&findings->output) > 2 * moments_rel_l2(&findings->floor);
}

/* Moves to the next level, if there is one. */
static void raise_level(struct passes *passes)
{
    struct level next = passes->levels[passes->level];
    if (next.sparse)
        next.sparse = false;
    else if (next.fast)
        next.fast = false;
    else if (next.precision != ATTN_F64)
        next.precision = next.precision == ATTN_BF16 ? ATTN_F32 : ATTN_F64;
    else
        return;
    passes->levels[++passes->level] = next;
}

/* Marks the heads below the present level: all, or those that missed. Returns how many. */
static int64_t mark_heads(struct passes *passes, bool all)
{
    int64_t count = 0;
    for (int64_t h = 0; h < passes->heads; h++) {
        passes->redo[h] = passes->head_levels[h] < passes->level &&
                          (all || needs_rerun(passes, &passes->verification.heads[h]));
        count += passes->redo[h];
    }
    return count;
}

/* Prepares the next pass. False if nothing is left to try. */
static bool plan_rerun(struct passes *passes)
{
    const struct problem *asked = passes->asked;
    raise_level(passes);
    /* A short sequence's heads share tiles, so they cost no less apart than together. */
    bool all = asked->q_rows < MAX_TILE_ROWS || passes->run->tally.nonfinite;
    if (mark_heads(passes, all) == 0 && mark_heads(passes, true) == 0)
        return false;
    for (int64_t h = 0; h < passes->heads; h++) {
        passes->redo[h] |= all;
        if (!passes->redo[h])
            continue;
        if (passes->blocks.data)
            select_everything(asked, &passes->blocks, h / asked->q_heads, h % asked->q_heads);
        passes->head_levels[h] = (uint8_t)passes->level;
    }
    passes->attempt.heads = all ? NULL : passes->redo;
    passes->run->tally.nonfinite = 0;
    passes->verification.round++;
    return true;
}

static attn_status choose_blocks(struct passes *passes)
{
    int64_t start = busy_ns(passes->run->control);
    TRY(select_blocks(passes->run, &passes->blocks));
    if (passes->blocks.data) {
        passes->attempt.block_mask = view_of(&passes->blocks, ATTN_BHLD);
        passes->levels[0].sparse = true;
        passes->metrics->select_ms = (double)(busy_ns(passes->run->control) - start) * 1e-6;
    }
    return ATTN_OK;
}

static attn_status run_passes(struct passes *passes)
{
    if (passes->options->sparse == ATTN_XATTENTION)
        TRY(choose_blocks(passes));
    do {
        TRY(attend(passes));
        if (passes->metrics->verified)
            TRY(verify(passes));
    } while (passes->heads && needs_rerun(passes, &passes->verification.overall) &&
             plan_rerun(passes));
    return ATTN_OK;
}

static void report(const struct passes *passes, attn_metrics *metrics)
{
    int lowest = passes->level;
    for (int64_t h = 0; h < passes->heads; h++)
        lowest = passes->head_levels[h] < lowest ? passes->head_levels[h] : lowest;
    metrics->precision = passes->levels[lowest].precision;
    metrics->softmax = passes->levels[lowest].fast ? ATTN_FAST : ATTN_ACCURATE;
    metrics->sparse = passes->levels[lowest].sparse ? ATTN_XATTENTION : ATTN_DENSE;
    metrics->rows_redone = passes->run->tally.rows_redone;

    const struct verification *verification = &passes->verification;
    const struct moments *moments = &verification->overall.output;
    metrics->accuracy =
        (attn_accuracy){.rows_checked = verification->rows_checked,
                        .rows_total = verification->rows_total,
                        .pcc = passes->run->tally.nonfinite ? NAN : moments_pcc(moments),
                        .rel_l2 = moments_rel_l2(moments),
                        .max_abs = moments_max_abs(moments),
                        .nonfinite = passes->run->tally.nonfinite,
                        .budget_met = holds(passes, moments, 1),
                        .retries = verification->round};
}

attn_status passes_run(struct run *run, const attn_options *options, const attn_tensor *block_mask,
                       attn_metrics *metrics)
{
    const struct problem *asked = run->problem;
    struct passes passes = {.run = run,
                            .asked = asked,
                            .attempt = *asked,
                            .options = options,
                            .metrics = metrics,
                            .levels = {{.fast = asked->fast, .precision = asked->precision}},
                            .verification = {.full = options->verify == ATTN_FULL}};
    attn_status status = ATTN_OK;
    if (!isnan(options->min_pcc) || !isnan(options->max_rel_l2)) {
        passes.heads = asked->batch * asked->q_heads;
        passes.head_levels = calloc((size_t)passes.heads, sizeof *passes.head_levels);
        passes.redo = calloc((size_t)passes.heads, sizeof *passes.redo);
        passes.verification.heads = calloc((size_t)passes.heads, sizeof *passes.verification.heads);
        status = passes.head_levels && passes.redo && passes.verification.heads ? ATTN_OK
                                                                                : ATTN_NO_MEMORY;
    }
    metrics->verified = options->verify != ATTN_UNVERIFIED || passes.heads;
    if (status == ATTN_OK)
        status = run_passes(&passes);
    if (status == ATTN_OK) {
        census_take(run, metrics, block_mask);
        report(&passes, metrics);
    }
    run->problem = asked;
    free(passes.blocks.data);
    free(passes.head_levels);
    free(passes.redo);
    free(passes.verification.heads);
    return status;
}
