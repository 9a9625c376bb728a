/* Verification.
 *
 * The unpadded rows, in the order [batch, head, position], are cut into equal strata, and one row
 * of each is checked. Its place in the stratum follows the golden ratio, which spreads the sample
 * evenly over positions and depends on nothing but the shapes. */
#include "verify.h"

#include "reference.h"

#include <math.h>
#include <stdlib.h>

enum {
    SAMPLE_ROWS = 64,
    BUDGET_ROWS = 512,        /* a budget rests on a larger sample, */
    BUDGET_ROWS_PER_HEAD = 4, /* which also tells the heads apart */
    SMALL_COST_NS = 1000000,  /* a problem whose reference costs no more is checked in full */
    LEAST_TASKS = 8,
};

struct check {
    const struct run *run;
    struct verification *verification;
    int64_t *first_row; /* [batch + 1]: how many unpadded rows come before each sequence */
    int64_t total, sampled, rows_per_task;
    /* A task's findings for one head, numbered by the sum of both numbers, so that threads share
     * none and they merge in a fixed order. Without a budget, all heads count as head 0. */
    struct piece {
        int64_t head;
        bool found;
        struct checked_rows findings;
    } * pieces;
};

int64_t stratified_row(int64_t total, int64_t sampled, int64_t i, int round)
{
    int64_t size = total / sampled, larger = total % sampled;
    double place = fmod((double)(i + 1) * 0.6180339887498949 + round * M_SQRT2, 1);
    return i * size + min64(i, larger) + (int64_t)(place * (double)(size + (i < larger)));
}

static int64_t sequence_of(const struct check *check, int64_t row)
{
    int64_t low = 0, high = check->run->problem->batch - 1;
    while (low < high) {
        int64_t middle = (low + high) / 2;
        if (check->first_row[middle + 1] > row)
            high = middle;
        else
            low = middle + 1;
    }
    return low;
}

static void findings_merge(struct checked_rows *into, const struct checked_rows *other)
{
    error_stats_merge(&into->output, &other->output);
    error_stats_merge(&into->floor, &other->floor);
    into->ee += other->ee;
    into->ey += other->ey;
    into->yy += other->yy;
}

/* The squared relative error is a ratio of two sums over rows. This is its standard error. */
double sampling_margin(const struct checked_rows *checked)
{
    enum { STANDARD_ERRORS = 3 };
    long double error = checked->output.error, energy = error_stats_energy(&checked->output);
    if (error == 0 || energy == 0)
        return 1;
    long double ratio = error / energy,
                variance = checked->ee - 2 * ratio * checked->ey + ratio * ratio * checked->yy;
    return 1 + STANDARD_ERRORS * (double)(sqrtl(fmaxl(variance, 0)) / error);
}

static void check_row(const struct check *check, int64_t task, int64_t batch, struct row_id id,
                      const double *exact)
{
    const struct problem *problem = check->run->problem;
    int width = problem->value_dim;
    double candidate[ATTN_MAX_HEAD_DIM];
    struct rows output = view_one_row(&problem->output, batch, id, width);
    struct checked_rows row = {0};
    check->run->backend->ops->to_f64(candidate, &output);
    error_stats_add(&row.output, candidate, exact, width);
    int64_t head = 0;
    if (check->verification->heads) {
        head = batch * problem->q_heads + id.head;
        for (int d = 0; d < width; d++)
            candidate[d] = round_to(output.dtype, exact[d]);
        error_stats_add(&row.floor, candidate, exact, width);
        long double e = row.output.error, y = error_stats_energy(&row.output);
        row.ee = e * e;
        row.ey = e * y;
        row.yy = y * y;
    }
    struct piece *piece = &check->pieces[task + head];
    piece->head = head;
    piece->found = true;
    findings_merge(&piece->findings, &row);
}

static void compare(const struct check *check, int64_t task, int64_t batch,
                    const struct row_id *ids, int rows, struct worker *worker)
{
    const struct problem *problem = check->run->problem;
    size_t width = (size_t)problem->value_dim;
    struct reference reference = {
        .output = worker_scratch(worker, sizeof(double) * (size_t)rows * width)};
    if (rows &&
        reference_rows(problem, check->run->backend->ops, batch, ids, rows, worker, &reference))
        for (int r = 0; r < rows; r++)
            check_row(check, task, batch, ids[r], reference.output + (size_t)r * width);
    worker_release(worker, reference.output);
}

/* Whether a head's findings of the last round still stand. A sample's never do: it picked the
 * heads that were redone, and so flatters the rest. */
static bool stands(const struct check *check, int64_t head)
{
    const bool *redone = check->run->problem->heads;
    return redone && !redone[head] && check->sampled == check->total;
}

/* Neighbouring rows that read the same key head go to the reference together. */
static void check_rows(void *context, int64_t task, struct worker *worker)
{
    const struct check *check = context;
    const struct problem *problem = check->run->problem;
    struct row_id ids[REFERENCE_ROWS];
    int64_t batch = 0, first = task * check->rows_per_task;
    int rows = 0;
    for (int64_t i = first; i < min64(first + check->rows_per_task, check->sampled); i++) {
        int64_t row = stratified_row(check->total, check->sampled, i, check->verification->round),
                b = sequence_of(check, row);
        int64_t within = row - check->first_row[b], q_len = problem->sequences[b].q_len;
        struct row_id id = {within / q_len, within % q_len};
        if (stands(check, b * problem->q_heads + id.head))
            continue;
        if (rows && (b != batch || id.head / problem->group != ids[0].head / problem->group)) {
            compare(check, task, batch, ids, rows, worker);
            rows = 0;
        }
        batch = b;
        ids[rows++] = id;
    }
    compare(check, task, batch, ids, rows, worker);
}

/* Numbers the rows, and returns what the reference would cost on all of them. */
static double count_rows(struct check *check)
{
    const struct problem *problem = check->run->problem;
    double cost_ns = 0;
    for (int64_t b = 0; b < problem->batch; b++) {
        int64_t q_len = problem->sequences[b].q_len, rows = q_len * problem->q_heads;
        cost_ns += (double)rows * reference_cost_ns(problem, problem_mean_keys(problem, b));
        check->first_row[b + 1] = check->total += rows;
    }
    return cost_ns;
}

static void gather(const struct check *check, int64_t pieces, int64_t heads)
{
    struct verification *verification = check->verification;
    struct checked_rows *by_head = heads ? verification->heads : &verification->overall;
    for (int64_t head = 0; head < heads; head++)
        if (!stands(check, head))
            by_head[head] = (struct checked_rows){0};
    for (const struct piece *piece = check->pieces; piece < check->pieces + pieces; piece++)
        if (piece->found)
            findings_merge(&by_head[piece->head], &piece->findings);
    for (int64_t head = 0; head < heads; head++)
        findings_merge(&verification->overall, &by_head[head]);
}

static attn_status run_check(struct check *check)
{
    const struct problem *problem = check->run->problem;
    double cost_ns = count_rows(check);
    if (check->total == 0)
        return ATTN_OK;
    int64_t heads = check->verification->heads ? problem->batch * problem->q_heads : 0;
    int64_t sample = heads ? max64(BUDGET_ROWS, BUDGET_ROWS_PER_HEAD * heads) : SAMPLE_ROWS;
    check->sampled = check->verification->full || cost_ns <= SMALL_COST_NS
                         ? check->total
                         : min64(sample, check->total);
    check->rows_per_task = clamp64(check->sampled / LEAST_TASKS, 1, REFERENCE_ROWS);
    struct job job = {check_rows, check, ceil_div(check->sampled, check->rows_per_task),
                      cost_ns * (double)check->sampled / (double)check->total};
    check->pieces = calloc((size_t)(job.tasks + heads), sizeof *check->pieces);
    if (!check->pieces)
        return ATTN_NO_MEMORY;
    TRY(pool_run(check->run->pool, &job, check->run->control));
    gather(check, job.tasks + heads, heads);
    return ATTN_OK;
}

attn_status verify_run(const struct run *run, struct verification *verification)
{
    struct check check = {run, verification,
                          .first_row = calloc((size_t)run->problem->batch + 1, sizeof(int64_t))};
    verification->overall = (struct checked_rows){0};
    attn_status status = check.first_row ? run_check(&check) : ATTN_NO_MEMORY;
    verification->rows_checked = check.sampled;
    verification->rows_total = check.total;
    free(check.first_row);
    free(check.pieces);
    return status;
}
