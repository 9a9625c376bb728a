/* Verification.
 *
 * The unpadded rows, in the order [batch, head, position], are cut into equal strata, and one row
 * of each is checked. Its place in the stratum follows the golden ratio, which spreads the sample
 * evenly over positions and depends on nothing but the shapes. */
#include "verify.h"

#include "moments.h"
#include "reference.h"

#include <math.h>
#include <stdlib.h>

enum {
    SAMPLE_ROWS = 64,
    SMALL_COST_NS = 1000000, /* a problem whose reference costs no more is checked in full */
    LEAST_TASKS = 8,
};

struct check {
    const struct run *run;
    int64_t *first_row; /* [batch + 1]: how many unpadded rows come before each sequence */
    int64_t total, sampled, rows_per_task;
    struct moments *moments; /* [tasks] */
};

static int64_t sampled_row(const struct check *check, int64_t i)
{
    int64_t size = check->total / check->sampled, larger = check->total % check->sampled;
    double place = fmod((double)(i + 1) * 0.6180339887498949, 1);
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

static void compare(const struct run *run, int64_t batch, const struct row_id *ids, int rows,
                    struct worker *worker, struct moments *moments)
{
    const struct problem *problem = run->problem;
    int width = problem->value_dim;
    double *candidate = worker_scratch(worker, sizeof(double) * (size_t)(rows + 1) * (size_t)width);
    struct reference reference = {.output = candidate + width};
    if (reference_rows(problem, run->backend->ops, batch, ids, rows, worker, &reference))
        for (int r = 0; r < rows; r++) {
            struct rows output = view_one_row(&problem->output, batch, ids[r], width);
            run->backend->ops->to_f64(candidate, &output);
            moments_add(moments, candidate, reference.output + (ptrdiff_t)r * width, width);
        }
    worker_release(worker, candidate);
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
        int64_t row = sampled_row(check, i), b = sequence_of(check, row);
        int64_t within = row - check->first_row[b], q_len = problem->sequences[b].q_len;
        struct row_id id = {within / q_len, within % q_len};
        if (rows && (b != batch || id.head / problem->group != ids[0].head / problem->group)) {
            compare(check->run, batch, ids, rows, worker, &check->moments[task]);
            rows = 0;
        }
        batch = b;
        ids[rows++] = id;
    }
    compare(check->run, batch, ids, rows, worker, &check->moments[task]);
}

/* Numbers the rows, and returns what the reference would cost on all of them. */
static double count_rows(struct check *check)
{
    const struct problem *problem = check->run->problem;
    double cost_ns = 0;
    for (int64_t b = 0; b < problem->batch; b++) {
        int64_t q_len = problem->sequences[b].q_len, rows = q_len * problem->q_heads;
        struct span middle = problem_span(problem, b, q_len / 2);
        cost_ns += (double)rows * reference_cost_ns(problem, (double)(middle.end - middle.first));
        check->first_row[b + 1] = check->total += rows;
    }
    return cost_ns;
}

static attn_status run_check(struct check *check, bool full, struct moments *moments)
{
    double cost_ns = count_rows(check);
    if (check->total == 0)
        return ATTN_OK;
    check->sampled =
        full || cost_ns <= SMALL_COST_NS ? check->total : min64(SAMPLE_ROWS, check->total);
    check->rows_per_task = clamp64(check->sampled / LEAST_TASKS, 1, REFERENCE_ROWS);
    struct job job = {check_rows, check, ceil_div(check->sampled, check->rows_per_task),
                      cost_ns * (double)check->sampled / (double)check->total};
    check->moments = calloc((size_t)job.tasks, sizeof *check->moments);
    if (!check->moments)
        return ATTN_NO_MEMORY;
    TRY(pool_run(check->run->pool, &job, check->run->control));
    for (int64_t task = 0; task < job.tasks; task++)
        moments_merge(moments, &check->moments[task]);
    return ATTN_OK;
}

attn_status verify_run(const struct run *run, bool full, attn_accuracy *accuracy)
{
    struct check check = {.run = run,
                          .first_row = calloc((size_t)run->problem->batch + 1, sizeof(int64_t))};
    struct moments moments = {0};
    attn_status status = check.first_row ? run_check(&check, full, &moments) : ATTN_NO_MEMORY;
    *accuracy = (attn_accuracy){.rows_checked = check.sampled,
                                .rows_total = check.total,
                                .pcc = run->tally.nonfinite ? NAN : moments_pcc(&moments),
                                .rel_l2 = moments_rel_l2(&moments),
                                .max_abs = moments_max_abs(&moments),
                                .nonfinite = run->tally.nonfinite};
    free(check.first_row);
    free(check.moments);
    return status;
}
