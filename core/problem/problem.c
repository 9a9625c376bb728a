/* Validation: turns a request into a problem, or names the rule that it breaks. */
#include "problem.h"

#include "checks.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>

enum { MOST_HEADS = 1 << 20 };

static attn_status read_operand(const attn_tensor *tensor, const char *name, attn_layout layout,
                                struct view *view, struct extent *shape, attn_error *error)
{
    if (!tensor->dtype)
        return attn_fail(error, ATTN_INVALID, name, "tensor %s is missing", name);
    TRY(check_tensor(tensor, name, FLOATS, 2, error));
    *shape = extent_of(tensor, layout);
    *view = view_of(tensor, layout);
    if (shape->size[COLUMN] > ATTN_MAX_HEAD_DIM)
        return attn_fail(error, ATTN_INVALID, name,
                         "%s has head size %" PRId64 ", but the most is %d", name,
                         shape->size[COLUMN], ATTN_MAX_HEAD_DIM);
    return ATTN_OK;
}

static attn_status match_axis(const char *name, const struct extent *shape, int axis,
                              const char *other, int64_t expected, attn_error *error)
{
    static const char *const axes[] = {"batch size", "head count", "length", "head size"};
    if (shape->size[axis] == expected)
        return ATTN_OK;
    return attn_fail(error, ATTN_INVALID, name, "%s has %s %" PRId64 ", but %s has %" PRId64, name,
                     axes[axis], shape->size[axis], other, expected);
}

/* With a cache, q may be absent, or k and v together. They then have no rows. */
static attn_status read_cached_operands(struct problem *problem, const struct request *request,
                                        const attn_cache_geometry *geometry, struct extent *q,
                                        struct extent *k, struct extent *v, attn_error *error)
{
    attn_layout layout = request->options.layout;
    bool writes = request->k.dtype || request->v.dtype;
    if (request->q.dtype || !writes)
        TRY(read_operand(&request->q, "q", layout, &problem->q, q, error));
    *k = (struct extent){{q->size[BATCH], geometry->kv_heads, 0, geometry->head_dim}};
    *v = (struct extent){{q->size[BATCH], geometry->kv_heads, 0, geometry->value_dim}};
    if (writes) {
        TRY(read_operand(&request->k, "k", layout, &problem->k, k, error));
        TRY(read_operand(&request->v, "v", layout, &problem->v, v, error));
    }
    if (!request->q.dtype)
        *q = (struct extent){{k->size[BATCH], geometry->kv_heads, 0, geometry->head_dim}};
    TRY(match_axis("q", q, COLUMN, "the cache", geometry->head_dim, error));
    TRY(match_axis("k", k, HEAD, "the cache", geometry->kv_heads, error));
    TRY(match_axis("k", k, COLUMN, "the cache", geometry->head_dim, error));
    return match_axis("v", v, COLUMN, "the cache", geometry->value_dim, error);
}

static void fetch_from_tensors(const void *context, int64_t batch, int64_t kv_head, int64_t first,
                               int count, struct rows rows[2])
{
    const struct problem *problem = context;
    rows[KEYS] =
        view_rows(&problem->k, batch, (struct row_id){kv_head, first}, count, problem->head_dim);
    rows[VALUES] =
        view_rows(&problem->v, batch, (struct row_id){kv_head, first}, count, problem->value_dim);
}

static attn_status read_operands(struct problem *problem, const struct request *request,
                                 const attn_cache_geometry *geometry, attn_error *error)
{
    attn_layout layout = request->options.layout;
    struct extent q = {0}, k = {0}, v = {0};
    if (geometry) {
        TRY(read_cached_operands(problem, request, geometry, &q, &k, &v, error));
    } else {
        TRY(read_operand(&request->q, "q", layout, &problem->q, &q, error));
        TRY(read_operand(&request->k, "k", layout, &problem->k, &k, error));
        TRY(read_operand(&request->v, "v", layout, &problem->v, &v, error));
        problem->source = (struct key_source){fetch_from_tensors, NULL, problem,
                                              .dtypes = {request->k.dtype, request->v.dtype}};
    }
    TRY(match_axis("k", &k, BATCH, "q", q.size[BATCH], error));
    TRY(match_axis("k", &k, COLUMN, "q", q.size[COLUMN], error));
    for (int axis = BATCH; axis <= ROW; axis++)
        TRY(match_axis("v", &v, axis, "k", k.size[axis], error));
    problem->batch = q.size[BATCH];
    problem->q_heads = q.size[HEAD];
    problem->q_rows = q.size[ROW];
    problem->kv_heads = k.size[HEAD];
    problem->kv_rows = k.size[ROW];
    problem->head_dim = (int)k.size[COLUMN];
    problem->value_dim = (int)v.size[COLUMN];
    problem->group = problem->q_heads / problem->kv_heads;
    if (problem->batch * problem->q_heads > MOST_HEADS)
        return attn_fail(error, ATTN_TOO_LARGE, "q",
                         "the batch has %" PRId64 " heads in all, but the most is %d",
                         problem->batch * problem->q_heads, MOST_HEADS);
    if (problem->q_heads % problem->kv_heads)
        return attn_fail(error, ATTN_INVALID, "q",
                         "q has %" PRId64 " heads, which is not a multiple of the %" PRId64
                         " key heads (layout is %s)",
                         problem->q_heads, problem->kv_heads,
                         layout == ATTN_BLHD ? "blhd" : "bhld");
    return ATTN_OK;
}

static int64_t reach(int64_t window)
{
    return window < 0 ? UNLIMITED : min64(window, UNLIMITED);
}

static void read_options(struct problem *problem, const struct options *options)
{
    problem->scale = isnan(options->scale) ? 1 / sqrt(problem->head_dim) : options->scale;
    problem->softcap = options->softcap;
    problem->reach_left = reach(options->window_left);
    problem->reach_right = options->causal ? 0 : reach(options->window_right);
    problem->block_size = min64(options->block_size, UNLIMITED);
    problem->sparse_stride = (int)options->sparse_stride;
    problem->sparse_threshold = options->sparse_threshold;
    problem->sparse_min_weight = options->sparse_min_weight;
    problem->fast = options->softmax == ATTN_FAST;
    attn_dtype keys = problem->source.dtypes[KEYS];
    bool all_bf16 = problem->q.dtype == ATTN_BF16 && keys == problem->source.dtypes[VALUES] &&
                    (keys == ATTN_BF16 || !attn_dtype_is_float(keys));
    bool narrow = all_bf16 || keys == ATTN_I4; /* whose own error is a hundred times as large */
    problem->precision = options->precision ? options->precision : narrow ? ATTN_BF16 : ATTN_F32;
}

static attn_status read_length(const attn_tensor *lengths, const char *name, int64_t batch,
                               int64_t most, int64_t *length, attn_error *error)
{
    double value =
        lengths->dtype ? attn_load(lengths->data, lengths->dtype, (size_t)batch) : (double)most;
    if (value < 0 || value > (double)most)
        return attn_fail(error, ATTN_INVALID, name,
                         "%s[%" PRId64
                         "] is %.0f, but must be from 0 to the padded length, %" PRId64,
                         name, batch, value, most);
    *length = (int64_t)value;
    return ATTN_OK;
}

static attn_status read_lengths(struct problem *problem, const struct request *request,
                                attn_error *error)
{
    if (request->kv_lens.dtype && !request->k.dtype)
        return attn_fail(error, ATTN_INVALID, "kv_lens",
                         "kv_lens describes a write, but the request has no k and v");
    TRY(check_integers(&request->q_lens, "q_lens", problem->batch, error));
    TRY(check_integers(&request->kv_lens, "kv_lens", problem->batch, error));
    problem->sequences = calloc((size_t)problem->batch, sizeof *problem->sequences);
    if (!problem->sequences)
        return out_of_memory(error);
    for (int64_t b = 0; b < problem->batch; b++) {
        struct sequence *sequence = &problem->sequences[b];
        TRY(read_length(&request->q_lens, "q_lens", b, problem->q_rows, &sequence->q_len, error));
        TRY(read_length(&request->kv_lens, "kv_lens", b, problem->kv_rows, &sequence->kv_len,
                        error));
    }
    return ATTN_OK;
}

static attn_status align_queries(struct problem *problem, attn_align align, attn_error *error)
{
    bool positional =
        problem->reach_left < UNLIMITED || problem->reach_right < UNLIMITED || problem->slopes.data;
    for (int64_t b = 0; b < problem->batch; b++) {
        struct sequence *sequence = &problem->sequences[b];
        int64_t excess = sequence->kv_len - sequence->q_len;
        sequence->shift = align == ATTN_BOTTOM_RIGHT ? excess : 0;
        if (positional && !align && excess && sequence->q_len && sequence->kv_len)
            return attn_fail(error, ATTN_INVALID, "align",
                             "align is required, since a sequence has %" PRId64
                             " queries and %" PRId64
                             " keys: top_left puts query i at position i, as PyTorch does; "
                             "bottom_right puts the last query at the last key, as "
                             "FlashAttention does",
                             sequence->q_len, sequence->kv_len);
    }
    return ATTN_OK;
}

static attn_status read_mask(const attn_tensor *mask, const char *name, int kinds,
                             const struct extent *full, struct view *view, attn_error *error)
{
    if (!mask->dtype)
        return ATTN_OK;
    TRY(check_tensor(mask, name, kinds, 0, error));
    struct extent shape = extent_of(mask, ATTN_BHLD);
    for (int axis = 0; axis < 4; axis++)
        if (shape.size[axis] != 1 && shape.size[axis] != full->size[axis])
            return attn_fail(
                error, ATTN_INVALID, name, "%s has shape %s, which does not broadcast to %s", name,
                format_shape(mask->shape, mask->rank).text, format_shape(full->size, 4).text);
    if (!attn_dtype_is_float(mask->dtype) && mask->dtype != ATTN_BOOL)
        TRY(check_zeros_and_ones(mask, name, error));
    *view = view_of(mask, ATTN_BHLD);
    return ATTN_OK;
}

attn_tensor problem_blocks(const struct problem *problem)
{
    return (attn_tensor){NULL,
                         ATTN_BOOL,
                         4,
                         {problem->batch, problem->q_heads,
                          ceil_div(problem->q_rows, problem->block_size),
                          ceil_div(problem->kv_rows, problem->block_size)}};
}

static attn_status read_modifiers(struct problem *problem, const struct request *request,
                                  attn_error *error)
{
    struct extent scores = {{problem->batch, problem->q_heads, problem->q_rows, problem->kv_rows}};
    attn_tensor all_blocks = problem_blocks(problem);
    struct extent blocks = extent_of(&all_blocks, ATTN_BHLD);
    TRY(read_mask(&request->mask, "mask", FLOATS | INTEGERS | BOOLS, &scores, &problem->mask,
                  error));
    TRY(read_mask(&request->block_mask, "block_mask", INTEGERS | BOOLS, &blocks,
                  &problem->block_mask, error));
    TRY(check_vector(&request->sinks, "sinks", FLOATS, problem->q_heads, "query head", error));
    TRY(check_vector(&request->alibi_slopes, "alibi_slopes", FLOATS, problem->q_heads, "query head",
                     error));
    problem->sinks = view_of(&request->sinks, ATTN_BHLD);
    problem->slopes = view_of(&request->alibi_slopes, ATTN_BHLD);
    return ATTN_OK;
}

static attn_status shape_outputs(const struct problem *problem, const struct request *request,
                                 attn_outputs *outputs, attn_error *error)
{
    const struct options *options = &request->options;
    *outputs = (attn_outputs){.output = request->q};
    outputs->output.data = NULL;
    outputs->output.shape[request->q.rank - 1] = problem->value_dim;
    if (options->out_dtype)
        outputs->output.dtype = options->out_dtype;
    if (options->return_lse)
        outputs->lse = (attn_tensor){.dtype = ATTN_F32,
                                     .rank = 3,
                                     .shape = {problem->batch, problem->q_heads, problem->q_rows}};
    if (options->return_block_mask)
        outputs->block_mask = problem_blocks(problem);
    /* Counts of pairs and blocks are kept in 64 bits. */
    double pairs = (double)problem->batch * (double)problem->q_heads * (double)problem->q_rows *
                   (double)problem->kv_rows;
    if (pairs > 0x1p52)
        return attn_fail(error, ATTN_TOO_LARGE, "q",
                         "the request has %.3g query-key pairs, but the most is %.3g", pairs,
                         0x1p52);
    return ATTN_OK;
}

attn_status problem_begin(struct problem *problem, const struct request *request,
                          const attn_cache_geometry *geometry, attn_error *error)
{
    *problem = (struct problem){0};
    TRY(options_check(&request->options, error));
    TRY(read_operands(problem, request, geometry, error));
    if (!request->cache && (request->seq_ids.dtype || request->positions.dtype))
        return attn_fail(error, ATTN_INVALID, "seq_ids", "seq_ids and positions need a cache");
    return read_lengths(problem, request, error);
}

attn_status problem_complete(struct problem *problem, const struct request *request,
                             attn_outputs *outputs, attn_error *error)
{
    const struct options *options = &request->options;
    read_options(problem, options);
    if (!request->q.dtype) {
        bool queried = request->mask.dtype || request->block_mask.dtype || request->q_lens.dtype ||
                       request->sinks.dtype || request->alibi_slopes.dtype;
        return queried ? attn_fail(error, ATTN_INVALID, "q",
                                   "masks, q_lens, sinks and alibi_slopes need q, which is missing")
                       : ATTN_OK;
    }
    TRY(read_modifiers(problem, request, error));
    TRY(align_queries(
        problem, !options->align && request->cache ? ATTN_BOTTOM_RIGHT : options->align, error));
    return shape_outputs(problem, request, outputs, error);
}

void problem_free(struct problem *problem)
{
    free(problem->sequences);
}

/* The sum of clamp(i + offset, 0, most) for i from 0 to count - 1. */
static double ramp_sum(int64_t count, int64_t offset, int64_t most)
{
    int64_t first = clamp64(-offset, 0, count), end = clamp64(most - offset, first, count);
    double rising =
        end > first ? (double)(end - first) * ((double)(first + end - 1) / 2 + (double)offset) : 0;
    return rising + (double)(count - end) * (double)most;
}

double problem_mean_keys(const struct problem *problem, int64_t batch)
{
    const struct sequence *s = &problem->sequences[batch];
    return (ramp_sum(s->q_len, s->shift + problem->reach_right + 1, s->kv_len) -
            ramp_sum(s->q_len, s->shift - problem->reach_left, s->kv_len)) /
           (double)max64(s->q_len, 1);
}
