/* The f64 reference.
 *
 * It shares no arithmetic with the fast loop, and reads the masks element by element instead of
 * through their summary. Keys come a tile at a time, so memory does not grow with the context,
 * and both products are dgemm calls. A row whose logits overflow even f64 is computed once more,
 * slowly, in long double. */
#include "reference.h"

#include "core/problem/mask.h"
#include "core/runtime/blas.h"

#include <math.h>
#include <string.h>

struct row {
    struct row_id id;
    struct span span;
    int64_t position;
    const char *mask, *blocks;
    double slope, mask_factor, sink;
    double max, sum, min, largest_product;
    bool sees_nonfinite_value;
    bool overflowed; /* a visible logit was not finite */
};

struct pass {
    const struct problem *problem;
    const struct row_ops *ops;
    int64_t batch, kv_head;
    int rows, count; /* queries; keys in the present tile */
    struct span span;
    struct row row[REFERENCE_ROWS];
    uint64_t visible[REFERENCE_ROWS];
    double scores[REFERENCE_ROWS][KEY_TILE]; /* and then weights */
    double bias[REFERENCE_ROWS][KEY_TILE];
    double *queries, *keys, *values, *output;
    char *room;
};

static void open_row(struct pass *pass, int r, struct row_id id)
{
    const struct problem *problem = pass->problem;
    struct row *row = &pass->row[r];
    *row = (struct row){.id = id,
                        .span = problem_span(problem, pass->batch, id.index),
                        .position = id.index + problem->sequences[pass->batch].shift,
                        .slope = head_value(&problem->slopes, id.head, 0),
                        .mask_factor = head_value(&problem->mask_factors, id.head, 1),
                        .sink = head_value(&problem->sinks, id.head, -INFINITY),
                        .max = -INFINITY,
                        .min = INFINITY};
    if (problem->mask.data)
        row->mask = view_row(&problem->mask, pass->batch, id.head, id.index);
    if (problem->block_mask.data)
        row->blocks =
            view_row(&problem->block_mask, pass->batch, id.head, id.index / problem->block_size);
    pass->span.first = min64(pass->span.first, row->span.first / KEY_TILE * KEY_TILE);
    pass->span.end = max64(pass->span.end, row->span.end);
    struct rows query = view_one_row(&problem->q, pass->batch, id, problem->head_dim);
    pass->ops->to_f64(pass->queries + (ptrdiff_t)r * problem->head_dim, &query);
}

/* Fills the row's bias for the key tile at `first`, and returns the keys that it sees there. */
static uint64_t find_visible_keys(struct pass *pass, int r, int64_t first)
{
    const struct problem *problem = pass->problem;
    const struct row *row = &pass->row[r];
    const struct view *mask = &problem->mask;
    bool additive = attn_dtype_is_float(mask->dtype);
    uint64_t visible = 0;
    for (int64_t j = max64(first, row->span.first); j < min64(first + KEY_TILE, row->span.end);
         j++) {
        double bias = -row->slope * fabs((double)(row->position - j));
        if (row->blocks && !block_kept(&problem->block_mask, row->blocks, j / problem->block_size))
            continue;
        if (additive) {
            double entry = attn_load(row->mask + j * mask->stride[3], mask->dtype, 0);
            if (entry == -INFINITY)
                continue;
            bias += row->mask_factor * entry;
        } else if (row->mask && !row->mask[j * mask->stride[3]]) {
            continue;
        }
        pass->bias[r][j - first] = bias;
        visible |= UINT64_C(1) << (j - first);
    }
    return visible;
}

/* Returns false if some value may not be finite. */
static bool fetch(struct pass *pass, int64_t first)
{
    struct rows keys, values;
    problem_fetch(pass->problem, pass->batch, pass->kv_head, (struct span){first, pass->span.end},
                  pass->room, &keys, &values);
    pass->count = keys.count;
    pass->ops->to_f64(pass->keys, &keys);
    return pass->ops->to_f64(pass->values, &values);
}

/* Turns the row's dot products into weights, and brings its earlier sums to the new maximum. */
static void softmax_update(struct pass *pass, int r)
{
    const struct problem *problem = pass->problem;
    struct row *row = &pass->row[r];
    double *scores = pass->scores[r], max = row->max;
    for (int j = 0; j < pass->count; j++) {
        if (!(pass->visible[r] >> j & 1)) {
            scores[j] = -INFINITY;
            continue;
        }
        double logit = scores[j] * problem->scale;
        row->largest_product =
            fabs(scores[j]) > row->largest_product ? fabs(scores[j]) : row->largest_product;
        row->overflowed |= !isfinite(logit + pass->bias[r][j]);
        if (problem->softcap)
            logit = problem->softcap * tanh(logit / problem->softcap);
        scores[j] = logit + pass->bias[r][j];
        max = scores[j] > max ? scores[j] : max;
        row->min = scores[j] < row->min ? scores[j] : row->min;
    }
    if (max > row->max) {
        double decay = exp(row->max - max);
        for (int d = 0; d < problem->value_dim; d++)
            pass->output[r * problem->value_dim + d] *= decay;
        row->sum *= decay;
        row->max = max;
    }
    for (int j = 0; j < pass->count; j++) {
        scores[j] = scores[j] == -INFINITY ? 0 : exp(scores[j] - max);
        row->sum += scores[j];
    }
}

/* Adds each value that is not finite to just the rows that see it, and zeroes it for dgemm. */
static void add_nonfinite_values(struct pass *pass)
{
    int width = pass->problem->value_dim;
    for (int j = 0; j < pass->count; j++)
        for (int d = 0; d < width; d++) {
            double *value = &pass->values[j * width + d];
            if (isfinite(*value))
                continue;
            for (int r = 0; r < pass->rows; r++)
                if (pass->visible[r] >> j & 1) {
                    pass->output[r * width + d] += pass->scores[r][j] * *value;
                    pass->row[r].sees_nonfinite_value = true;
                }
            *value = 0;
        }
}

/* Returns the number of visible pairs. */
static int64_t step(struct pass *pass, int64_t first)
{
    int head_dim = pass->problem->head_dim, value_dim = pass->problem->value_dim;
    int64_t pairs = 0;
    int top = pass->rows, bottom = 0; /* the rows that see anything lie between these */
    for (int r = 0; r < pass->rows; r++) {
        pass->visible[r] = find_visible_keys(pass, r, first);
        if (pass->visible[r]) {
            pairs += __builtin_popcountll(pass->visible[r]);
            top = r < top ? r : top;
            bottom = r + 1;
        }
    }
    if (pairs == 0)
        return 0;
    bool finite = fetch(pass, first);
    blas_dgemm(TRANSPOSE_B, bottom - top, pass->count, head_dim,
               pass->queries + (ptrdiff_t)top * head_dim, head_dim, pass->keys, head_dim, 0,
               pass->scores[top], KEY_TILE);
    for (int r = top; r < bottom; r++)
        softmax_update(pass, r);
    if (!finite)
        add_nonfinite_values(pass);
    blas_dgemm(TRANSPOSE_NONE, bottom - top, value_dim, pass->count, pass->scores[top], KEY_TILE,
               pass->values, value_dim, 1, pass->output + (ptrdiff_t)top * value_dim, value_dim);
    return pairs;
}

static long double extended_logit(const struct pass *pass, int r, int j)
{
    const struct problem *problem = pass->problem;
    const double *query = pass->queries + (ptrdiff_t)r * problem->head_dim;
    const double *key = pass->keys + (ptrdiff_t)j * problem->head_dim;
    long double logit = 0;
    for (int d = 0; d < problem->head_dim; d++)
        logit += (long double)query[d] * key[d];
    logit *= problem->scale;
    if (problem->softcap)
        logit = problem->softcap * tanhl(logit / problem->softcap);
    return logit + pass->bias[r][j];
}

/* One row, key by key, with the range of long double. Returns its lse. */
static double extended_row(struct pass *pass, int r, long double *output)
{
    const struct row *row = &pass->row[r];
    int width = pass->problem->value_dim;
    long double max = row->sink, sum = max != -INFINITY;
    memset(output, 0, (size_t)width * sizeof *output);
    for (int64_t first = pass->span.first; first < row->span.end && !isnan(sum);
         first += KEY_TILE) {
        uint64_t visible = find_visible_keys(pass, r, first);
        if (visible)
            fetch(pass, first);
        for (; visible && !isnan(sum); visible &= visible - 1) {
            int j = __builtin_ctzll(visible);
            long double logit = extended_logit(pass, r, j);
            long double decay = logit > max ? expl(max - logit) : 1;
            max = logit > max ? logit : max;
            long double weight = logit == -INFINITY ? 0 : expl(logit - max);
            sum = sum * decay + weight;
            for (int d = 0; !isnan(sum) && d < width; d++)
                output[d] = output[d] * decay + weight * pass->values[j * width + d];
        }
    }
    for (int d = 0; d < width; d++)
        pass->output[r * width + d] = isnan(sum) ? NAN : (double)(output[d] / sum);
    return (double)(max + logl(sum));
}

/* Divides the row by its sum. False if f64 did not have the range for it. */
static bool close_row(struct pass *pass, int r, double *lse)
{
    const struct row *row = &pass->row[r];
    if (row->overflowed)
        return false;
    if (row->sum == 0) {
        *lse = row->sink;
        return true;
    }
    double max = fmax(row->max, row->sink), decay = exp(row->max - max);
    double sum = row->sum * decay + (row->sink == max ? 1 : exp(row->sink - max));
    *lse = max + log(sum);
    double *output = pass->output + (ptrdiff_t)r * pass->problem->value_dim;
    bool finite = true;
    for (int d = 0; d < pass->problem->value_dim; d++) {
        finite &= isfinite(output[d]) != 0;
        output[d] = output[d] * decay / sum;
    }
    return finite || row->sees_nonfinite_value;
}

bool reference_rows(const struct problem *problem, const struct row_ops *ops, int64_t batch,
                    const struct row_id *ids, int rows, struct worker *worker,
                    struct reference *result)
{
    size_t key_bytes = sizeof(double) * (size_t)problem->head_dim;
    size_t value_bytes = sizeof(double) * (size_t)problem->value_dim;
    struct pass *pass = worker_scratch(worker, sizeof *pass);
    pass->problem = problem;
    pass->ops = ops;
    pass->batch = batch;
    pass->kv_head = ids[0].head / problem->group;
    pass->rows = rows;
    pass->span = (struct span){UNLIMITED, 0};
    pass->queries = worker_scratch(worker, (size_t)rows * key_bytes);
    pass->keys = worker_scratch(worker, KEY_TILE * key_bytes);
    pass->values = worker_scratch(worker, KEY_TILE * value_bytes);
    pass->room = worker_scratch(worker, problem->source.room_bytes);
    pass->output = memset(result->output, 0, (size_t)rows * value_bytes);
    long double *extended = worker_scratch(worker, sizeof *extended * (size_t)problem->value_dim);
    for (int r = 0; r < rows; r++)
        open_row(pass, r, ids[r]);

    bool proceed = true;
    result->pairs = 0;
    for (int64_t first = pass->span.first; proceed && first < pass->span.end; first += KEY_TILE) {
        result->pairs += step(pass, first);
        proceed = worker_proceed(worker);
    }
    for (int r = 0; r < rows; r++)
        result->range[r] =
            (struct logit_range){pass->row[r].min, pass->row[r].max, pass->row[r].largest_product};
    for (int r = 0; proceed && r < rows; r++)
        if (!close_row(pass, r, &result->lse[r])) {
            result->lse[r] = extended_row(pass, r, extended);
            proceed = worker_proceed(worker);
        }
    worker_release(worker, pass);
    return proceed;
}
