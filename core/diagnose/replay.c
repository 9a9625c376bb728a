#include "replay.h"

#include "core/problem/mask.h"
#include "core/problem/pages.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

/* Like round_to, but quick short of an overflow, and ATTN_NO_DTYPE rounds nothing. */
static inline double rounded(attn_dtype dtype, double x)
{
    static const struct {
        int fraction_bits;
        double least_normal, largest;
    } formats[] = {[ATTN_F16] = {10, 0x1p-14, 65504},
                   [ATTN_BF16] = {7, 0x1p-126, 0x1p127},
                   [ATTN_F8_E4M3] = {3, 0x1p-6, 448},
                   [ATTN_F8_E5M2] = {2, 0x1p-14, 57344}};
    if (!dtype || dtype == ATTN_F64)
        return x;
    if (dtype == ATTN_F32)
        return (float)x;
    if (!(fabs(x) <= formats[dtype].largest))
        return round_to(dtype, x);
    /* A number whose last bit has the weight of the result's last bit makes the sum round there. */
    double power = fabs(x) > formats[dtype].least_normal ? x : formats[dtype].least_normal;
    uint64_t bits;
    memcpy(&bits, &power, sizeof bits);
    bits = ((bits >> 52 & 0x7ff) + 52 - (uint64_t)formats[dtype].fraction_bits) << 52 | UINT64_C(1)
                                                                                            << 51;
    memcpy(&power, &bits, sizeof bits);
    return x + power - power;
}

struct flaws flaws_joined(struct flaws flaws, const struct flaws *more)
{
#define MEMBER(name)                                                                               \
    {                                                                                              \
        offsetof(struct flaws, name), sizeof flaws.name                                            \
    }
    static const struct {
        size_t offset, size;
    } members[] = {MEMBER(inputs),
                   MEMBER(stored_keys),
                   MEMBER(stored_values),
                   MEMBER(lse),
                   MEMBER(probs),
                   MEMBER(f32_dots),
                   MEMBER(prescaled),
                   MEMBER(q_factor),
                   MEMBER(k_factor),
                   MEMBER(interleaved_heads),
                   MEMBER(q_origin.batch),
                   MEMBER(q_origin.head),
                   MEMBER(k_origin.batch),
                   MEMBER(k_origin.head),
                   MEMBER(v_origin.batch),
                   MEMBER(v_origin.head),
                   MEMBER(mask_origin.batch),
                   MEMBER(mask_origin.head),
                   MEMBER(channels_lost),
                   MEMBER(products),
                   MEMBER(scaled),
                   MEMBER(biased),
                   MEMBER(scale_error),
                   MEMBER(cap_error),
                   MEMBER(mask_error),
                   MEMBER(slope_error),
                   MEMBER(clamp),
                   MEMBER(mask),
                   MEMBER(blocks),
                   MEMBER(lengths_ignored),
                   MEMBER(causal_ignored),
                   MEMBER(softcap_ignored),
                   MEMBER(alibi_ignored),
                   MEMBER(realigned),
                   MEMBER(shift),
                   MEMBER(left),
                   MEMBER(right),
                   MEMBER(keys_added),
                   MEMBER(unshifted),
                   MEMBER(sinks_ignored),
                   MEMBER(sink_offset),
                   MEMBER(sink_error),
                   MEMBER(zero_keys),
                   MEMBER(padded_to),
                   MEMBER(exp),
                   MEMBER(exp_parameter),
                   MEMBER(weights),
                   MEMBER(sum),
                   MEMBER(weights_scaled),
                   MEMBER(sum_tile),
                   MEMBER(online),
                   MEMBER(empty),
                   MEMBER(values_multiplied),
                   MEMBER(accumulator),
                   MEMBER(gain_error),
                   MEMBER(output)};
    static const char zeros[sizeof(double)];
    for (size_t i = 0; i < COUNT(members); i++) {
        const char *member = (const char *)more + members[i].offset;
        if (memcmp(member, zeros, members[i].size) != 0)
            memcpy((char *)&flaws + members[i].offset, member, members[i].size);
    }
    return flaws;
}

static int64_t keys_in_memory(const struct problem *problem, int64_t batch)
{
    enum { OVERRUN = 256 }; /* into the sequences that follow a packed one */
    int64_t length = problem->sequences[batch].kv_len;
    if (problem->pages.entries)
        return round_up(length, problem->pages.page_rows);
    return problem->kv_starts
               ? min64(problem->kv_starts[problem->batch] - problem->kv_starts[batch],
                       length + OVERRUN)
               : problem->kv_rows;
}

bool replay_open(struct row_replay *replay, const struct problem *problem,
                 const struct row_ops *ops, int64_t batch, struct row_id id)
{
    size_t keys = (size_t)max64(keys_in_memory(problem, batch), 1);
    *replay =
        (struct row_replay){problem,
                            ops,
                            batch,
                            id,
                            (int64_t)keys,
                            .logits = malloc(sizeof(double) * keys *
                                             (size_t)(4 + problem->head_dim + problem->value_dim))};
    if (!replay->logits)
        return false;
    replay->probs = replay->logits + keys;
    replay->dots = replay->probs + keys;
    replay->entries = replay->dots + keys;
    replay->keys = replay->entries + keys;
    replay->values = replay->keys + keys * (size_t)problem->head_dim;
    return true;
}

void replay_close(struct row_replay *replay)
{
    free(replay->logits);
}

static void round_all(attn_dtype dtype, attn_dtype given, double *numbers, int64_t count)
{
    for (int64_t i = 0; dtype && dtype != given && i < count; i++)
        numbers[i] = rounded(dtype, numbers[i]);
}

/* What the other sequence does not have in memory counts as zero. */
static void load_side(const struct row_replay *replay, const struct flaws *flaws, enum side side)
{
    const struct problem *problem = replay->problem;
    const struct view *view = side == KEYS ? &problem->k : &problem->v;
    struct origin origin = side == KEYS ? flaws->k_origin : flaws->v_origin;
    int width = side == KEYS ? problem->head_dim : problem->value_dim;
    double *to = side == KEYS ? replay->keys : replay->values;
    int64_t batch = replay->batch + origin.batch,
            head = origin.head + (flaws->interleaved_heads ? replay->id.head % problem->kv_heads
                                                           : replay->id.head / problem->group);
    int64_t held = min64(replay->count, keys_in_memory(problem, batch));
    for (int64_t j = 0; j < held; j++) {
        const char *row = problem->pages.entries ? paged_row(problem, view, batch, head, j)
                                                 : view_row(view, batch, head, j);
        struct rows one = plain_rows(row, 0, view->dtype, 1, width);
        replay->ops->to_f64(to + j * width, &one);
    }
    memset(to + held * width, 0, sizeof *to * (size_t)((replay->count - held) * width));
    attn_dtype stored = side == KEYS ? flaws->stored_keys : flaws->stored_values;
    round_all(stored ? stored : flaws->inputs, view->dtype, to, held * width);
}

static void load_mask(const struct row_replay *replay, const struct flaws *flaws)
{
    const struct problem *problem = replay->problem;
    const struct view *mask = &problem->mask;
    const char *plane = view_row(mask, replay->batch + flaws->mask_origin.batch,
                                 replay->id.head + flaws->mask_origin.head, 0);
    int64_t row = flaws->mask == MASK_FIRST_ROW ? 0 : replay->id.index;
    bool swapped = flaws->mask == MASK_TRANSPOSED; /* which only a square mask can be */
    for (int64_t j = 0; j < replay->count; j++) {
        int64_t column = min64(j, problem->kv_rows - 1);
        replay->entries[j] = attn_load(plane + row * mask->stride[swapped ? COLUMN : ROW] +
                                           column * mask->stride[swapped ? ROW : COLUMN],
                                       mask->dtype, 0);
    }
}

static bool same_origin(struct origin a, struct origin b)
{
    return a.batch == b.batch && a.head == b.head;
}

static void load_head(struct row_replay *replay, const struct flaws *flaws)
{
    const struct flaws *had = &replay->loaded;
    bool alike = replay->has_keys && had->inputs == flaws->inputs &&
                 had->stored_keys == flaws->stored_keys &&
                 had->stored_values == flaws->stored_values &&
                 had->interleaved_heads == flaws->interleaved_heads;
    if (!alike || !same_origin(had->k_origin, flaws->k_origin)) {
        load_side(replay, flaws, KEYS);
        replay->has_dots = false;
    }
    if (!alike || !same_origin(had->v_origin, flaws->v_origin))
        load_side(replay, flaws, VALUES);
    if (replay->problem->mask.data && (!replay->has_keys || had->mask != flaws->mask ||
                                       !same_origin(had->mask_origin, flaws->mask_origin)))
        load_mask(replay, flaws);
    replay->loaded = *flaws;
    replay->has_keys = true;
}

static double dot_key(const double *query, const double *key, int width, const struct flaws *flaws)
{
    double sums[4] = {0};
    int d = 0;
    for (; !flaws->f32_dots && !flaws->k_factor && d + 4 <= width; d += 4)
        for (int i = 0; i < 4; i++)
            sums[i] += query[d + i] * key[d + i];
    double dot = sums[0] + sums[1] + sums[2] + sums[3];
    for (; d < width; d++) {
        double channel = key[d];
        if (flaws->k_factor)
            channel = rounded(flaws->prescaled, (float)channel * (float)flaws->k_factor) /
                      flaws->k_factor;
        dot += query[d] * channel;
        dot = flaws->f32_dots ? (float)dot : dot;
    }
    return dot;
}

static void multiply(struct row_replay *replay, const struct flaws *flaws)
{
    const struct problem *problem = replay->problem;
    const struct flaws *had = &replay->dotted;
    if (replay->has_dots && had->prescaled == flaws->prescaled &&
        had->q_factor == flaws->q_factor && had->k_factor == flaws->k_factor &&
        had->f32_dots == flaws->f32_dots && had->channels_lost == flaws->channels_lost &&
        same_origin(had->q_origin, flaws->q_origin))
        return;
    int width = problem->head_dim;
    double query[ATTN_MAX_HEAD_DIM];
    struct rows row = view_one_row(
        &problem->q, replay->batch + flaws->q_origin.batch,
        (struct row_id){replay->id.head + flaws->q_origin.head, replay->id.index}, width);
    replay->ops->to_f64(query, &row);
    round_all(flaws->inputs, row.dtype, query, width);
    for (int d = 0; flaws->prescaled && d < width; d++)
        query[d] =
            rounded(flaws->prescaled, (float)query[d] * (float)flaws->q_factor) / flaws->q_factor;
    for (int64_t j = 0; j < replay->count; j++)
        replay->dots[j] =
            dot_key(query, replay->keys + j * width, width - flaws->channels_lost, flaws);
    replay->dotted = *flaws;
    replay->has_dots = true;
}

static bool in_skipped_block(const struct row_replay *replay, int64_t key)
{
    const struct problem *problem = replay->problem;
    const struct view *blocks = &problem->block_mask;
    return blocks->data && !block_kept(blocks,
                                       view_row(blocks, replay->batch, replay->id.head,
                                                replay->id.index / problem->block_size),
                                       min64(key, problem->kv_rows - 1) / problem->block_size);
}

/* What the dense mask adds to a key's logit; -inf if it hides the key. */
static double mask_term(const struct row_replay *replay, const struct flaws *flaws, int64_t key)
{
    const struct problem *problem = replay->problem;
    if (!problem->mask.data || flaws->mask == MASK_IGNORED)
        return 0;
    double entry = replay->entries[key];
    double term = attn_dtype_is_float(problem->mask.dtype) ? entry : entry ? 0 : -INFINITY;
    if (flaws->mask == MASK_INVERTED)
        return term < -1e3 ? 0 : -INFINITY;
    if (flaws->mask == MASK_SCALED)
        return term * fabs(problem->scale);
    return term < -1e3 ? term : term * (1 + flaws->mask_error);
}

/* How queries stand against keys under the alignment that was not asked for. */
static int64_t other_shift(const struct sequence *sequence)
{
    return sequence->shift ? 0 : sequence->kv_len - sequence->q_len;
}

/* What turns a row's products into its logits. */
struct scoring {
    int64_t position, length;
    struct span seen;
    double scale, cap, limit, slope;
};

static struct scoring scoring_of(const struct row_replay *replay, const struct flaws *flaws)
{
    const struct problem *problem = replay->problem;
    const struct sequence *sequence = &problem->sequences[replay->batch];
    int64_t position = replay->id.index + flaws->shift +
                       (flaws->realigned ? other_shift(sequence) : sequence->shift);
    int64_t end =
        flaws->causal_ignored ? UNLIMITED : position + problem->reach_right + flaws->right + 1;
    return (struct scoring){position,
                            sequence->kv_len,
                            {position - problem->reach_left - flaws->left,
                             min64(end, flaws->lengths_ignored ? replay->count : sequence->kv_len)},
                            problem->scale * exp2(flaws->scale_error),
                            flaws->softcap_ignored ? 0 : problem->softcap * exp2(flaws->cap_error),
                            flaws->clamp ? exp2(flaws->clamp) : INFINITY,
                            flaws->alibi_ignored
                                ? 0
                                : head_value(&problem->slopes, replay->id.head, 0) *
                                      (1 + flaws->slope_error)};
}

static double visible_logit(const struct scoring *by, const struct flaws *flaws, double dot,
                            double bias)
{
    double logit = rounded(flaws->products, dot), early = flaws->mask == MASK_CAPPED ? bias : 0;
    logit =
        flaws->scaled ? rounded(flaws->scaled, (float)logit * (float)by->scale) : logit * by->scale;
    if (by->cap)
        logit = by->cap * tanh((logit + early) / by->cap);
    if (fabs(logit) > by->limit)
        logit = copysign(by->limit, logit);
    return rounded(flaws->biased, logit + (bias - early));
}

static double logit_of(const struct row_replay *replay, const struct scoring *by,
                       const struct flaws *flaws, int64_t j)
{
    double term = j < by->seen.first || j >= by->seen.end ? -INFINITY : mask_term(replay, flaws, j);
    if (term < -1e3 && flaws->mask == MASK_SCORE_ZERO && j < by->length)
        return 0;
    if (term == -INFINITY && flaws->mask == MASK_CAPPED && j < by->length)
        return -by->cap;
    if (term == -INFINITY)
        return flaws->keys_added && j < round_up(max64(by->seen.end, 0), flaws->keys_added)
                   ? replay->dots[j] + term
                   : term;
    if (flaws->blocks != BLOCKS_IGNORED && in_skipped_block(replay, j))
        return flaws->blocks == BLOCKS_SCORE_ZERO || flaws->blocks == BLOCKS_SWELL_SUM ? 0
                                                                                       : -INFINITY;
    return visible_logit(by, flaws, replay->dots[j],
                         term - by->slope * fabs((double)(by->position - j)));
}

void stage_scores(struct row_replay *replay, const struct flaws *flaws)
{
    const struct scoring scoring = scoring_of(replay, flaws);
    load_head(replay, flaws);
    multiply(replay, flaws);
    for (int64_t j = 0; j < replay->count; j++)
        replay->logits[j] = logit_of(replay, &scoring, flaws, j);
}

static double flawed_exp(const struct flaws *flaws, double x)
{
    double n = flaws->exp_parameter, t = x * M_LOG2E;
    if (flaws->exp == EXP_EXACT || !(fabs(t) < 1000))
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
static double weigh(struct row_replay *replay, const struct flaws *flaws, struct span keys,
                    double base, double max)
{
    double sum = 0, decay = base == max ? 1 : exp(base - max),
           lift = flaws->weights_scaled ? 256 : 1;
    for (int64_t j = keys.first; j < keys.end; j++) {
        replay->probs[j] = 0;
        if (replay->logits[j] == -INFINITY)
            continue;
        double weight = flawed_exp(flaws, replay->logits[j] - base);
        sum += weight;
        replay->probs[j] = rounded(flaws->weights, weight * lift) / lift * decay;
        replay->empty = false;
    }
    return sum;
}

/* The logit of all that only adds to the denominator: the sink, and keys that are zero. */
static double idle_logit(const struct row_replay *replay, const struct flaws *flaws)
{
    const struct problem *problem = replay->problem;
    int64_t length = problem->sequences[replay->batch].kv_len;
    double sink = head_value(&problem->sinks, replay->id.head, -INFINITY);
    if (flaws->sinks_ignored)
        sink = -INFINITY;
    if (isfinite(sink))
        sink += sink * flaws->sink_error + flaws->sink_offset;
    double zeros = exp2(flaws->zero_keys) - 1 +
                   (double)(flaws->padded_to ? round_up(length, flaws->padded_to) - length : 0);
    return zeros > 0 ? log(exp(sink) + zeros) : sink;
}

static void divide(struct row_replay *replay, const struct flaws *flaws, double max, double sum)
{
    int64_t keys = replay->count;
    if (flaws->lse && sum > 0)
        sum = exp(rounded(flaws->lse, max + log(sum)) - max);
    replay->sum = sum;
    for (int64_t j = 0; j < keys; j++)
        if (replay->logits[j] != -INFINITY)
            replay->probs[j] = flaws->blocks == BLOCKS_SWELL_SUM && in_skipped_block(replay, j)
                                   ? 0
                                   : rounded(flaws->probs, replay->probs[j] / sum);
    for (int64_t j = 0; replay->empty && flaws->empty && j < keys; j++)
        replay->probs[j] = flaws->empty == EMPTY_NAN ? NAN : 1 / (double)keys;
}

void stage_softmax(struct row_replay *replay, const struct flaws *flaws)
{
    int64_t keys = replay->count, tile = flaws->sum_tile ? flaws->sum_tile : keys;
    double sink = idle_logit(replay, flaws);
    double max = flaws->unshifted ? 0 : largest(replay->logits, keys, sink);
    double running = flaws->online ? sink : max, sum = sink == -INFINITY ? 0 : exp(sink - running);
    replay->empty = true;
    for (int64_t first = 0; first < keys; first += tile) {
        int64_t end = min64(first + tile, keys);
        double raised =
            flaws->online ? largest(replay->logits + first, end - first, running) : running;
        double part = weigh(replay, flaws, (struct span){first, end}, raised, max);
        if (part != 0 || raised != running)
            sum =
                rounded(flaws->sum, (raised == running ? sum : sum * exp(running - raised)) + part);
        running = raised;
    }
    divide(replay, flaws, max, sum);
}

void stage_output(struct row_replay *replay, const struct flaws *flaws)
{
    enum { ACCUMULATED = 16 }; /* keys between roundings of the accumulator */
    int width = replay->problem->value_dim;
    double *restrict output = replay->output;
    load_head(replay, flaws);
    memset(output, 0, sizeof *output * (size_t)width);
    int64_t multiplied = 0;
    if (flaws->values_multiplied)
        multiplied = round_up(problem_span(replay->problem, replay->batch, replay->id.index).end,
                              flaws->values_multiplied);
    for (int64_t j = 0; j < replay->count; j++) {
        const double weight = replay->probs[j], *value = replay->values + j * width;
        if (weight != 0 || j < multiplied ||
            (flaws->blocks == BLOCKS_MULTIPLIED && in_skipped_block(replay, j)))
            for (int d = 0; d < width; d++)
                output[d] += weight * value[d];
        if (flaws->accumulator && replay->sum > 0 && (j + 1) % ACCUMULATED == 0)
            for (int d = 0; d < width; d++)
                output[d] = rounded(flaws->accumulator, output[d] * replay->sum) / replay->sum;
    }
    for (int d = 0; d < width; d++)
        output[d] = rounded(flaws->output, output[d] * (1 + flaws->gain_error));
}
