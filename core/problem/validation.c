#include "validation.h"

#include "checks.h"
#include "operands.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>

static int64_t reach(int64_t window)
{
    return window < 0 ? UNLIMITED : min64(window, UNLIMITED);
}

/* Products may round about as much as the inputs have been rounded already. */
static attn_dtype default_precision(const struct problem *problem)
{
    attn_dtype q = problem->q.dtype, keys = problem->source.dtypes[KEYS],
               values = problem->source.dtypes[VALUES];
    if (row_format_of(keys).coarse ||
        (q == ATTN_BF16 && keys == values && (keys == ATTN_BF16 || !attn_dtype_is_float(keys))))
        return ATTN_BF16;
    bool all_narrow =
        attn_dtype_size(q) <= 2 && attn_dtype_size(keys) <= 2 && attn_dtype_size(values) <= 2;
    return all_narrow ? ATTN_I16 : ATTN_F32;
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
    problem->precision = options->precision ? options->precision : default_precision(problem);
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

static attn_status read_mask(const attn_tensor *mask, const struct strides *strides,
                             const char *name, int kinds, const struct extent *full,
                             struct view *view, attn_error *error)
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
    TRY(check_strides(mask, strides, name, error));
    *view = view_strided(mask, strides, ATTN_BHLD);
    bool integers = !attn_dtype_is_float(mask->dtype) && mask->dtype != ATTN_BOOL;
    return integers ? check_zeros_and_ones(view, shape, name, error) : ATTN_OK;
}

static attn_status read_modifiers(struct problem *problem, const struct request *request,
                                  attn_error *error)
{
    struct extent scores = {{problem->batch, problem->q_heads, problem->q_rows, problem->kv_rows}};
    attn_tensor all_blocks = problem_blocks(problem);
    struct extent blocks = extent_of(&all_blocks, ATTN_BHLD);
    TRY(read_mask(&request->mask, &request->mask_strides, "mask", FLOATS | INTEGERS | BOOLS,
                  &scores, &problem->mask, error));
    TRY(read_mask(&request->block_mask, &(struct strides){0}, "block_mask", INTEGERS | BOOLS,
                  &blocks, &problem->block_mask, error));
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
        outputs->lse = problem_lse(problem);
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
    if (!request->cache && (request->seq_ids.dtype || request->positions.dtype))
        return attn_fail(error, ATTN_INVALID, "seq_ids", "seq_ids and positions need a cache");
    return operands_read(problem, request, geometry, error);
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
