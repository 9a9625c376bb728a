#include "replay.h"

#include "core/problem/mask.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

/* Like round_to, but quick for normal 16-bit numbers, and ATTN_NO_DTYPE rounds nothing. */
static inline double rounded(attn_dtype dtype, double x)
{
    if (!dtype || dtype == ATTN_F64)
        return x;
    if (dtype == ATTN_F32)
        return (float)x;
    if (!(fabs(x) > 0x1p-14 && fabs(x) < 0x1p15))
        return round_to(dtype, x);
    double spread = x * (dtype == ATTN_F16 ? 0x1p42 + 1 : 0x1p45 + 1); /* Veltkamp's split */
    double near = spread - (spread - x);
    return fabs(x - near) * (dtype == ATTN_F16 ? 0x1p12 : 0x1p9) < fabs(x)
               ? near
               : round_to(dtype, x); /* ties */
}

bool bench_open(struct bench *bench, const struct problem *problem, const struct row_ops *ops,
                int64_t batch, struct row_id id)
{
    size_t keys = (size_t)problem->kv_rows;
    *bench = (struct bench){problem, ops, batch, id,
                            .logits = malloc(sizeof(double) * keys *
                                             (size_t)(4 + problem->head_dim + problem->value_dim))};
    if (!bench->logits)
        return false;
    bench->probs = bench->logits + keys;
    bench->dots = bench->probs + keys;
    bench->entries = bench->dots + keys;
    bench->keys = bench->entries + keys;
    bench->values = bench->keys + keys * (size_t)problem->head_dim;
    const struct view *mask = &problem->mask;
    for (int64_t j = 0; mask->data && j < problem->kv_rows; j++)
        bench->entries[j] = attn_load(
            view_row(mask, batch, id.head, id.index) + j * mask->stride[3], mask->dtype, 0);
    return true;
}

void bench_close(struct bench *bench)
{
    free(bench->logits);
}

static void load_rows(const struct bench *bench, const struct view *view, struct row_id first,
                      int64_t count, int width, attn_dtype dtype, double *to)
{
    for (int64_t i = 0; i < count; i++) {
        struct rows row =
            view_one_row(view, bench->batch, (struct row_id){first.head, first.index + i}, width);
        bench->ops->to_f64(to + i * width, &row);
    }
    for (int64_t i = 0; dtype && dtype != view->dtype && i < count * width; i++)
        to[i] = rounded(dtype, to[i]);
}

static void load_head(struct bench *bench, const struct flaws *flaws)
{
    const struct problem *problem = bench->problem;
    if (bench->has_keys && bench->loaded.inputs == flaws->inputs &&
        bench->loaded.interleaved_heads == flaws->interleaved_heads)
        return;
    struct row_id first = {flaws->interleaved_heads ? bench->id.head % problem->kv_heads
                                                    : bench->id.head / problem->group,
                           0};
    load_rows(bench, &problem->k, first, problem->kv_rows, problem->head_dim, flaws->inputs,
              bench->keys);
    load_rows(bench, &problem->v, first, problem->kv_rows, problem->value_dim, flaws->inputs,
              bench->values);
    bench->loaded = *flaws;
    bench->has_keys = true;
    bench->has_dots = false;
}

static void multiply(struct bench *bench, const struct flaws *flaws)
{
    const struct problem *problem = bench->problem;
    if (bench->has_dots && !bench->dotted.prescaled && !flaws->prescaled &&
        bench->dotted.f32_dots == flaws->f32_dots)
        return;
    int width = problem->head_dim;
    double query[ATTN_MAX_HEAD_DIM];
    load_rows(bench, &problem->q, bench->id, 1, width, flaws->inputs, query);
    for (int d = 0; flaws->prescaled && d < width; d++)
        query[d] =
            rounded(flaws->prescaled, (float)query[d] * (float)flaws->q_factor) / flaws->q_factor;
    for (int64_t j = 0; j < problem->kv_rows; j++) {
        const double *key = bench->keys + j * width;
        double dot = 0;
        for (int d = 0; d < width; d++) {
            dot += query[d] * (flaws->k_factor ? rounded(flaws->prescaled,
                                                         (float)key[d] * (float)flaws->k_factor) /
                                                     flaws->k_factor
                                               : key[d]);
            dot = flaws->f32_dots ? (float)dot : dot;
        }
        bench->dots[j] = dot;
    }
    bench->dotted = *flaws;
    bench->has_dots = true;
}

static bool in_skipped_block(const struct bench *bench, int64_t key)
{
    const struct problem *problem = bench->problem;
    const struct view *blocks = &problem->block_mask;
    return blocks->data && !block_kept(blocks,
                                       view_row(blocks, bench->batch, bench->id.head,
                                                bench->id.index / problem->block_size),
                                       key / problem->block_size);
}

/* What the dense mask adds to a key's logit; -inf if it hides the key. */
static double mask_term(const struct bench *bench, enum mask_flaw flaw, int64_t key)
{
    const struct problem *problem = bench->problem;
    if (!problem->mask.data || flaw == MASK_IGNORED)
        return 0;
    double entry = bench->entries[key];
    double term = attn_dtype_is_float(problem->mask.dtype) ? entry : entry ? 0 : -INFINITY;
    if (flaw == MASK_INVERTED)
        return term < -1e3 ? 0 : -INFINITY;
    return flaw == MASK_SCALED ? term * fabs(problem->scale) : term;
}

void stage_scores(struct bench *bench, const struct flaws *flaws)
{
    const struct problem *problem = bench->problem;
    const struct sequence *sequence = &problem->sequences[bench->batch];
    load_head(bench, flaws);
    multiply(bench, flaws);
    int64_t position = bench->id.index + sequence->shift + flaws->shift;
    int64_t first = position - problem->reach_left - flaws->left;
    int64_t end = min64(flaws->causal_ignored ? UNLIMITED
                                              : position + problem->reach_right + flaws->right + 1,
                        flaws->lengths_ignored ? problem->kv_rows : sequence->kv_len);
    double scale = problem->scale * exp2(flaws->scale_error),
           slope = flaws->alibi_ignored ? 0 : head_value(&problem->slopes, bench->id.head, 0);
    for (int64_t j = 0; j < problem->kv_rows; j++) {
        double term = j < first || j >= end ? -INFINITY : mask_term(bench, flaws->mask, j);
        bench->logits[j] = -INFINITY;
        if (term == -INFINITY)
            continue;
        if (flaws->blocks != BLOCKS_IGNORED && in_skipped_block(bench, j)) {
            bench->logits[j] =
                flaws->blocks == BLOCKS_SCORE_ZERO || flaws->blocks == BLOCKS_SWELL_SUM ? 0
                                                                                        : -INFINITY;
            continue;
        }
        double logit = rounded(flaws->products, bench->dots[j]);
        logit = flaws->scaled ? rounded(flaws->scaled, (float)logit * (float)scale) : logit * scale;
        if (problem->softcap && !flaws->softcap_ignored)
            logit = problem->softcap * tanh(logit / problem->softcap);
        bench->logits[j] =
            rounded(flaws->biased, logit + term - slope * fabs((double)(position - j)));
    }
}

static double flawed_exp(const struct flaws *flaws, double x)
{
    double n = flaws->exp_parameter, t = x * M_LOG2E;
    if (flaws->exp == EXP_EXACT || !(t > -1000))
        return rounded(flaws->unshifted, exp(x));
    if (flaws->exp == EXP_LIMIT)
        return pow(fmax(1 + x / n, 0), n);
    if (flaws->exp == EXP_LINEAR)
        return ldexp(1 + (t - n) - floor(t - n), (int)floor(t - n));
    double whole = flaws->exp == EXP_TAYLOR ? floor(t) : rint(t), sum = 1;
    for (int power = (int)n; power > 0; power--)
        sum = 1 + sum * (t - whole) * M_LN2 / power;
    return ldexp(sum, (int)whole);
}

static double largest(const double *values, int64_t count, double least)
{
    for (int64_t i = 0; i < count; i++)
        least = values[i] > least ? values[i] : least;
    return least;
}

/* Weighs keys against `base`, and returns their sum. `probs` gets the weights against `max`. */
static double weigh(struct bench *bench, const struct flaws *flaws, struct span keys, double base,
                    double max)
{
    double sum = 0, decay = base == max ? 1 : exp(base - max);
    for (int64_t j = keys.first; j < keys.end; j++) {
        bench->probs[j] = 0;
        if (bench->logits[j] == -INFINITY)
            continue;
        double weight = flawed_exp(flaws, bench->logits[j] - base);
        sum += weight;
        bench->probs[j] = rounded(flaws->weights, weight) * decay;
        bench->empty = false;
    }
    return sum;
}

void stage_softmax(struct bench *bench, const struct flaws *flaws)
{
    int64_t keys = bench->problem->kv_rows, tile = flaws->sum_tile ? flaws->sum_tile : keys;
    double sink = flaws->sinks_ignored
                      ? -INFINITY
                      : head_value(&bench->problem->sinks, bench->id.head, -INFINITY);
    if (flaws->zero_keys) /* like a sink, they only add to the denominator */
        sink = log(exp(sink) + flaws->zero_keys);
    double max = flaws->unshifted ? 0 : largest(bench->logits, keys, sink);
    double running = flaws->online ? sink : max, sum = sink == -INFINITY ? 0 : exp(sink - running);
    bench->empty = true;
    for (int64_t first = 0; first < keys; first += tile) {
        int64_t end = min64(first + tile, keys);
        double raised =
            flaws->online ? largest(bench->logits + first, end - first, running) : running;
        double part = weigh(bench, flaws, (struct span){first, end}, raised, max);
        if (part != 0 || raised != running)
            sum =
                rounded(flaws->sum, (raised == running ? sum : sum * exp(running - raised)) + part);
        running = raised;
    }
    for (int64_t j = 0; j < keys; j++)
        if (bench->logits[j] != -INFINITY)
            bench->probs[j] = flaws->blocks == BLOCKS_SWELL_SUM && in_skipped_block(bench, j)
                                  ? 0
                                  : bench->probs[j] / sum;
}

void stage_output(struct bench *bench, const struct flaws *flaws)
{
    int width = bench->problem->value_dim;
    double *output = bench->output;
    load_head(bench, flaws);
    memset(output, 0, sizeof *output * (size_t)width);
    for (int64_t j = 0; j < bench->problem->kv_rows; j++) {
        double weight = bench->probs[j];
        if (weight != 0 || (flaws->blocks == BLOCKS_MULTIPLIED && in_skipped_block(bench, j)))
            for (int d = 0; d < width; d++)
                output[d] += weight * bench->values[j * width + d];
    }
    for (int d = 0; d < width; d++)
        output[d] = rounded(flaws->output, output[d] * (1 + flaws->gain_error));
}
