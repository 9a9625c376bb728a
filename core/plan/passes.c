#include "passes.h"

#include "core/attend/coverage.h"
#include "core/attend/loop.h"
#include "core/reference/verify.h"
#include "core/sparse/sketch_scan.h"
#include "core/sparse/xattention_select.h"

#include <math.h>
#include <stdlib.h>

/* The approximations of a pass. */
struct level {
    bool sparse, fast;
    attn_dtype precision;
    const char *kernel;
};

enum { MOST_LEVELS = 7 };

struct passes {
    struct run *run;
    const struct problem *asked;
    struct problem attempt; /* the same, at the present level */
    const struct options *options;
    struct metrics *metrics;
    attn_tensor blocks; /* those that XAttention selected */
    struct key_selection *selections;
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
    passes->attempt.selections = level->sparse ? passes->selections : NULL;
    passes->run->problem = &passes->attempt;
    TRY(loop_run(passes->run));
    level->precision = passes->run->tally.precision;
    level->kernel = passes->run->tally.kernel;
    level->fast &= level->precision != ATTN_F64;
    return ATTN_OK;
}

static attn_status verify(struct passes *passes)
{
    struct problem exact = *passes->asked; /* dense, so that the error of sparsity shows */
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

/* Whether the budget holds with the squared error `margin` times as large. */
static bool holds(const struct passes *passes, const struct error_stats *stats, double margin)
{
    const struct options *options = passes->options;
    double rel_l2 = error_stats_rel_l2(stats) * sqrt(margin), pcc = error_stats_pcc(stats);
    double shortfall =
        isnan(pcc) || passes->run->tally.nonfinite ? rel_l2 * rel_l2 / 2 : (1 - pcc) * margin;
    return !(rel_l2 > options->max_rel_l2) && !(shortfall > 1 - options->min_pcc); /* NaN is off */
}

static bool needs_rerun(const struct passes *passes, const struct checked_rows *checked)
{
    const struct verification *verification = &passes->verification;
    bool sampled = verification->rows_checked < verification->rows_total;
    if (holds(passes, &checked->output, sampled ? sampling_margin(checked) : 1))
        return false;
    if (holds(passes, &checked->floor, 1)) /* a rerun can help, unless only the margin is missed */
        return error_stats_rel_l2(&checked->output) > error_stats_rel_l2(&checked->floor);
    /* The output's dtype cannot meet the budget, so being near its best is enough. */
    return error_stats_rel_l2(&checked->output) > 2 * error_stats_rel_l2(&checked->floor);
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
        next.precision = wider_precision(next.precision);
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
    double pairs = 0;
    for (int64_t h = 0; h < passes->heads; h++) {
        passes->redo[h] |= all;
        if (!passes->redo[h])
            continue;
        if (passes->blocks.data)
            select_everything(asked, &passes->blocks, h / asked->q_heads, h % asked->q_heads);
        passes->head_levels[h] = (uint8_t)passes->level;
        int64_t b = h / asked->q_heads;
        pairs += (double)asked->sequences[b].q_len * problem_mean_keys(asked, b);
    }
    bool exact = passes->levels[passes->level].precision == ATTN_F64 || passes->verification.full;
    control_spend(passes->run->control, pairs * pair_flops(asked, exact));
    passes->attempt.heads = all ? NULL : passes->redo;
    passes->run->tally.nonfinite = 0;
    passes->verification.round++;
    return true;
}

/* Chooses the blocks or the keys of a sparse first pass. */
static attn_status choose(struct passes *passes)
{
    int64_t start = busy_ns(passes->run->control);
    TRY(passes->options->sparse == ATTN_SKETCH
            ? sketch_select_keys(passes->run, &passes->selections)
            : select_blocks(passes->run, &passes->blocks));
    if (passes->blocks.data)
        passes->attempt.block_mask = view_of(&passes->blocks, ATTN_BHLD);
    passes->levels[0].sparse = passes->blocks.data || passes->selections;
    if (passes->levels[0].sparse)
        passes->metrics->select_ms = (double)(busy_ns(passes->run->control) - start) * 1e-6;
    return ATTN_OK;
}

static attn_status run_passes(struct passes *passes)
{
    if (passes->options->sparse)
        TRY(choose(passes));
    do {
        TRY(attend(passes));
        if (passes->metrics->verified)
            TRY(verify(passes));
    } while (passes->heads && needs_rerun(passes, &passes->verification.overall) &&
             plan_rerun(passes));
    return ATTN_OK;
}

static void report(const struct passes *passes, struct metrics *metrics)
{
    int lowest = passes->level;
    for (int64_t h = 0; h < passes->heads; h++)
        lowest = passes->head_levels[h] < lowest ? passes->head_levels[h] : lowest;
    metrics->precision = passes->levels[lowest].precision;
    metrics->kernel = passes->levels[lowest].kernel;
    metrics->softmax = passes->levels[lowest].fast ? ATTN_FAST : ATTN_ACCURATE;
    metrics->sparse = passes->levels[lowest].sparse ? passes->options->sparse : ATTN_DENSE;
    metrics->rows_redone = passes->run->tally.rows_redone;

    const struct verification *verification = &passes->verification;
    const struct error_stats *stats = &verification->overall.output;
    metrics->accuracy =
        (attn_accuracy){.rows_checked = verification->rows_checked,
                        .rows_total = verification->rows_total,
                        .pcc = passes->run->tally.nonfinite ? NAN : error_stats_pcc(stats),
                        .rel_l2 = error_stats_rel_l2(stats),
                        .max_abs = error_stats_max_abs(stats),
                        .nonfinite = passes->run->tally.nonfinite,
                        .budget_met = holds(passes, stats, 1),
                        .retries = verification->round};
}

attn_status passes_run(struct run *run, const struct options *options,
                       const attn_tensor *block_mask, struct metrics *metrics)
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
    if (options_have_budget(options)) {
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
    if (status == ATTN_OK)
        status = coverage_count(run, metrics, block_mask);
    if (status == ATTN_OK)
        report(&passes, metrics);
    run->problem = asked;
    free(passes.blocks.data);
    key_selections_free(passes.selections, asked->batch);
    free(passes.head_levels);
    free(passes.redo);
    free(passes.verification.heads);
    return status;
}
