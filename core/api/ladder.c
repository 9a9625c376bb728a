#include "ladder.h"

#include "core/attend/coverage.h"
#include "core/attend/loop.h"
#include "core/reference/verify.h"
#include "core/sparse/select.h"
#include "core/sparse/sift.h"

#include <math.h>
#include <stdlib.h>

/* The approximations of a pass. */
struct level {
    bool sparse, fast;
    attn_dtype precision;
    const char *kernel;
};

enum { MOST_LEVELS = 6 };

struct ladder {
    struct run *run;
    const struct problem *asked;
    struct problem attempt; /* the same, at the present level */
    const struct options *options;
    struct metrics *metrics;
    attn_tensor blocks; /* chosen */
    struct sieve *sieves;
    struct level levels[MOST_LEVELS];
    int level;
    struct verification verification;
    /* With a budget, for each head of each sequence: */
    int64_t heads;
    uint8_t *head_levels;
    bool *redo;
};

static attn_status attend(struct ladder *ladder)
{
    struct level *level = &ladder->levels[ladder->level];
    ladder->attempt.fast = level->fast;
    ladder->attempt.precision = level->precision;
    ladder->attempt.sieves = level->sparse ? ladder->sieves : NULL;
    ladder->run->problem = &ladder->attempt;
    TRY(loop_run(ladder->run));
    level->precision = ladder->run->tally.precision;
    level->kernel = ladder->run->tally.kernel;
    level->fast &= level->precision != ATTN_F64;
    return ATTN_OK;
}

static attn_status verify(struct ladder *ladder)
{
    struct problem exact = *ladder->asked; /* without the choice, so that its cost shows */
    exact.heads = ladder->attempt.heads;
    struct run run = {.problem = &exact,
                      .backend = ladder->run->backend,
                      .pool = ladder->run->pool,
                      .control = ladder->run->control};
    int64_t start = busy_ns(run.control);
    attn_status status = verify_run(&run, &ladder->verification);
    ladder->metrics->verify_ms += (double)(busy_ns(run.control) - start) * 1e-6;
    return status;
}

/* Whether the budget holds with the squared error `doubt` times as large. */
static bool holds(const struct ladder *ladder, const struct error_stats *stats, double doubt)
{
    const struct options *options = ladder->options;
    double rel_l2 = error_stats_rel_l2(stats) * sqrt(doubt), pcc = error_stats_pcc(stats);
    double shortfall =
        isnan(pcc) || ladder->run->tally.nonfinite ? rel_l2 * rel_l2 / 2 : (1 - pcc) * doubt;
    return !(rel_l2 > options->max_rel_l2) && !(shortfall > 1 - options->min_pcc); /* NaN is off */
}

static bool needs_rerun(const struct ladder *ladder, const struct findings *findings)
{
    const struct verification *verification = &ladder->verification;
    bool sampled = verification->rows_checked < verification->rows_total;
    if (holds(ladder, &findings->output, sampled ? findings_doubt(findings) : 1))
        return false;
    if (holds(ladder, &findings->floor, 1)) /* a rerun can help, unless only doubt is left */
        return error_stats_rel_l2(&findings->output) > error_stats_rel_l2(&findings->floor);
    /* The output's dtype cannot meet the budget, so being near its best is enough. */
    return error_stats_rel_l2(&findings->output) > 2 * error_stats_rel_l2(&findings->floor);
}

/* Moves to the next level, if there is one. */
static void raise_level(struct ladder *ladder)
{
    struct level next = ladder->levels[ladder->level];
    if (next.sparse)
        next.sparse = false;
    else if (next.fast)
        next.fast = false;
    else if (next.precision != ATTN_F64)
        next.precision = wider_precision(next.precision);
    else
        return;
    ladder->levels[++ladder->level] = next;
}

/* Marks the heads below the present level: all, or those that missed. Returns how many. */
static int64_t mark_heads(struct ladder *ladder, bool all)
{
    int64_t count = 0;
    for (int64_t h = 0; h < ladder->heads; h++) {
        ladder->redo[h] = ladder->head_levels[h] < ladder->level &&
                          (all || needs_rerun(ladder, &ladder->verification.heads[h]));
        count += ladder->redo[h];
    }
    return count;
}

/* Prepares the next pass. False if nothing is left to try. */
static bool plan_rerun(struct ladder *ladder)
{
    const struct problem *asked = ladder->asked;
    raise_level(ladder);
    /* A short sequence's heads share tiles, so they cost no less apart than together. */
    bool all = asked->q_rows < MAX_TILE_ROWS || ladder->run->tally.nonfinite;
    if (mark_heads(ladder, all) == 0 && mark_heads(ladder, true) == 0)
        return false;
    double pairs = 0;
    for (int64_t h = 0; h < ladder->heads; h++) {
        ladder->redo[h] |= all;
        if (!ladder->redo[h])
            continue;
        if (ladder->blocks.data)
            select_everything(asked, &ladder->blocks, h / asked->q_heads, h % asked->q_heads);
        ladder->head_levels[h] = (uint8_t)ladder->level;
        int64_t b = h / asked->q_heads;
        pairs += (double)asked->sequences[b].q_len * problem_mean_keys(asked, b);
    }
    bool exact = ladder->levels[ladder->level].precision == ATTN_F64 || ladder->verification.full;
    control_spend(ladder->run->control, pairs * pair_flops(asked, exact));
    ladder->attempt.heads = all ? NULL : ladder->redo;
    ladder->run->tally.nonfinite = 0;
    ladder->verification.round++;
    return true;
}

/* Chooses the blocks or the keys of a sparse first pass. */
static attn_status choose(struct ladder *ladder)
{
    int64_t start = busy_ns(ladder->run->control);
    TRY(ladder->options->sparse == ATTN_SKETCH ? sift_keys(ladder->run, &ladder->sieves)
                                               : select_blocks(ladder->run, &ladder->blocks));
    if (ladder->blocks.data)
        ladder->attempt.block_mask = view_of(&ladder->blocks, ATTN_BHLD);
    ladder->levels[0].sparse = ladder->blocks.data || ladder->sieves;
    if (ladder->levels[0].sparse)
        ladder->metrics->select_ms = (double)(busy_ns(ladder->run->control) - start) * 1e-6;
    return ATTN_OK;
}

static attn_status run_passes(struct ladder *ladder)
{
    if (ladder->options->sparse)
        TRY(choose(ladder));
    do {
        TRY(attend(ladder));
        if (ladder->metrics->verified)
            TRY(verify(ladder));
    } while (ladder->heads && needs_rerun(ladder, &ladder->verification.overall) &&
             plan_rerun(ladder));
    return ATTN_OK;
}

static void report(const struct ladder *ladder, struct metrics *metrics)
{
    int lowest = ladder->level;
    for (int64_t h = 0; h < ladder->heads; h++)
        lowest = ladder->head_levels[h] < lowest ? ladder->head_levels[h] : lowest;
    metrics->precision = ladder->levels[lowest].precision;
    metrics->kernel = ladder->levels[lowest].kernel;
    metrics->softmax = ladder->levels[lowest].fast ? ATTN_FAST : ATTN_ACCURATE;
    metrics->sparse = ladder->levels[lowest].sparse ? ladder->options->sparse : ATTN_DENSE;
    metrics->rows_redone = ladder->run->tally.rows_redone;

    const struct verification *verification = &ladder->verification;
    const struct error_stats *stats = &verification->overall.output;
    metrics->accuracy =
        (attn_accuracy){.rows_checked = verification->rows_checked,
                        .rows_total = verification->rows_total,
                        .pcc = ladder->run->tally.nonfinite ? NAN : error_stats_pcc(stats),
                        .rel_l2 = error_stats_rel_l2(stats),
                        .max_abs = error_stats_max_abs(stats),
                        .nonfinite = ladder->run->tally.nonfinite,
                        .budget_met = holds(ladder, stats, 1),
                        .retries = verification->round};
}

attn_status ladder_run(struct run *run, const struct options *options,
                       const attn_tensor *block_mask, struct metrics *metrics)
{
    const struct problem *asked = run->problem;
    struct ladder ladder = {.run = run,
                            .asked = asked,
                            .attempt = *asked,
                            .options = options,
                            .metrics = metrics,
                            .levels = {{.fast = asked->fast, .precision = asked->precision}},
                            .verification = {.full = options->verify == ATTN_FULL}};
    attn_status status = ATTN_OK;
    if (options_have_budget(options)) {
        ladder.heads = asked->batch * asked->q_heads;
        ladder.head_levels = calloc((size_t)ladder.heads, sizeof *ladder.head_levels);
        ladder.redo = calloc((size_t)ladder.heads, sizeof *ladder.redo);
        ladder.verification.heads = calloc((size_t)ladder.heads, sizeof *ladder.verification.heads);
        status = ladder.head_levels && ladder.redo && ladder.verification.heads ? ATTN_OK
                                                                                : ATTN_NO_MEMORY;
    }
    metrics->verified = options->verify != ATTN_UNVERIFIED || ladder.heads;
    if (status == ATTN_OK)
        status = run_passes(&ladder);
    if (status == ATTN_OK)
        status = coverage_count(run, metrics, block_mask);
    if (status == ATTN_OK)
        report(&ladder, metrics);
    run->problem = asked;
    free(ladder.blocks.data);
    sieves_free(ladder.sieves, asked->batch);
    free(ladder.head_levels);
    free(ladder.redo);
    free(ladder.verification.heads);
    return status;
}
