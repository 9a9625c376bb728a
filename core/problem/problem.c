/* Validation: turns a request into a problem, or names the rule that it breaks. */
#include "problem.h"

#include "core/cache/cache.h"
#include "core/sparse/estimate.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { BATCH, HEAD, ROW, COLUMN };
enum { MOST_HEADS = 1 << 20 };
enum kind { FLOATS = 1, INTEGERS = 2, BOOLS = 4 };

struct shape {
    int64_t size[4];
};

struct shape_text format_shape(const int64_t *sizes, int rank)
{
    struct shape_text out = {"["};
    int at = 1;
    for (int axis = 0; axis < rank; axis++)
        at += sprintf(out.text + at, "%s%" PRId64, axis ? ", " : "", sizes[axis]);
    out.text[at] = ']';
    return out;
}

/* Swaps between the order in memory and [batch, head, row, column]. */
static void apply_layout(int64_t axes[4], attn_layout layout)
{
    if (layout == ATTN_BLHD) {
        int64_t head = axes[HEAD];
        axes[HEAD] = axes[ROW];
        axes[ROW] = head;
    }
}

static struct shape shape_of(const attn_tensor *tensor, attn_layout layout)
{
    struct shape shape = {{1, 1, 1, 1}};
    for (int axis = 0; axis < tensor->rank; axis++)
        shape.size[4 - tensor->rank + axis] = tensor->shape[axis];
    apply_layout(shape.size, layout);
    return shape;
}

struct view view_of(const attn_tensor *tensor, attn_layout layout)
{
    if (!tensor->dtype)
        return (struct view){0};
    struct view view = {.data = tensor->data, .dtype = tensor->dtype};
    struct shape shape = shape_of(tensor, ATTN_BHLD);
    int64_t stride = (int64_t)attn_dtype_size(tensor->dtype);
    for (int axis = 3; axis >= 0; axis--) {
        view.stride[axis] = shape.size[axis] == 1 ? 0 : stride;
        stride *= shape.size[axis];
    }
    apply_layout(view.stride, layout);
    return view;
}

static attn_status check_tensor(const attn_tensor *tensor, const char *name, int kinds,
                                int least_rank, attn_error *error)
{
    int kind = attn_dtype_is_float(tensor->dtype) ? FLOATS
               : tensor->dtype == ATTN_BOOL       ? BOOLS
                                                  : INTEGERS;
    if (!attn_dtype_size(tensor->dtype) || !(kind & kinds))
        return attn_fail(error, ATTN_INVALID, name, "%s has dtype %s, but must be %s", name,
                         attn_dtype_name(tensor->dtype),
                         kinds & FLOATS  ? "f64, f32, f16 or bf16"
                         : kinds & BOOLS ? "bool or an integer"
                                         : "an integer");
    if (tensor->rank < least_rank || tensor->rank > ATTN_MAX_RANK)
        return attn_fail(error, ATTN_INVALID, name, "%s has rank %d, but must have rank %d to %d",
                         name, tensor->rank, least_rank, ATTN_MAX_RANK);
    size_t bytes = attn_tensor_bytes(tensor);
    if (bytes == 0 || bytes == SIZE_MAX)
        return attn_fail(error, ATTN_INVALID, name,
                         "%s has shape %s, but every size must be at least 1%s", name,
                         format_shape(tensor->shape, tensor->rank).text,
                         bytes ? ", and their product must fit 63 bits" : "");
    if (!tensor->data)
        return attn_fail(error, ATTN_INVALID, name, "%s has no data", name);
    return ATTN_OK;
}

static attn_status read_operand(const attn_tensor *tensor, const char *name, attn_layout layout,
                                struct view *view, struct shape *shape, attn_error *error)
{
    if (!tensor->dtype)
        return attn_fail(error, ATTN_INVALID, name, "tensor %s is missing", name);
    TRY(check_tensor(tensor, name, FLOATS, 2, error));
    *shape = shape_of(tensor, layout);
    *view = view_of(tensor, layout);
    if (shape->size[COLUMN] > ATTN_MAX_HEAD_DIM)
        return attn_fail(error, ATTN_INVALID, name,
                         "%s has head size %" PRId64 ", but the most is %d", name,
                         shape->size[COLUMN], ATTN_MAX_HEAD_DIM);
    return ATTN_OK;
}

static attn_status match_axis(const char *name, const struct shape *shape, int axis,
                              const char *other, int64_t expected, attn_error *error)
{
    static const char *const axes[] = {"batch size", "head count", "length", "head size"};
    if (shape->size[axis] == expected)
        return ATTN_OK;
    return attn_fail(error, ATTN_INVALID, name, "%s has %s %" PRId64 ", but %s has %" PRId64, name,
                     axes[axis], shape->size[axis], other, expected);
}

/* With a cache, q may be absent, or k and v together. They then have no rows. */
static attn_status read_cached_operands(struct problem *problem, const attn_request *request,
                                        struct shape *q, struct shape *k, struct shape *v,
                                        attn_error *error)
{
    const attn_cache_geometry *geometry = &request->cache->geometry;
    attn_layout layout = request->options.layout;
    bool writes = request->k.dtype || request->v.dtype;
    if (request->q.dtype || !writes)
        TRY(read_operand(&request->q, "q", layout, &problem->q, q, error));
    *k = (struct shape){{q->size[BATCH], geometry->kv_heads, 0, geometry->head_dim}};
    *v = (struct shape){{q->size[BATCH], geometry->kv_heads, 0, geometry->value_dim}};
    if (writes) {
        TRY(read_operand(&request->k, "k", layout, &problem->k, k, error));
        TRY(read_operand(&request->v, "v", layout, &problem->v, v, error));
    }
    if (!request->q.dtype)
        *q = (struct shape){{k->size[BATCH], geometry->kv_heads, 0, geometry->head_dim}};
    TRY(match_axis("q", q, COLUMN, "the cache", geometry->head_dim, error));
    TRY(match_axis("k", k, HEAD, "the cache", geometry->kv_heads, error));
    TRY(match_axis("k", k, COLUMN, "the cache", geometry->head_dim, error));
    return match_axis("v", v, COLUMN, "the cache", geometry->value_dim, error);
}

static attn_status read_operands(struct problem *problem, const attn_request *request,
                                 attn_error *error)
{
    attn_layout layout = request->options.layout;
    struct shape q = {0}, k = {0}, v = {0};
    if (request->cache) {
        TRY(read_cached_operands(problem, request, &q, &k, &v, error));
    } else {
        TRY(read_operand(&request->q, "q", layout, &problem->q, &q, error));
        TRY(read_operand(&request->k, "k", layout, &problem->k, &k, error));
        TRY(read_operand(&request->v, "v", layout, &problem->v, &v, error));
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

attn_status attn_options_check(const attn_options *options, attn_error *error)
{
    const struct {
        bool holds;
        const char *name;
        double value;
        const char *rule;
    } rules[] = {
        {!isinf(options->scale), "scale", options->scale, "finite"},
        {options->window_left >= -1, "window_left", (double)options->window_left,
         "0 or more, or -1 for unlimited"},
        {options->window_right >= -1, "window_right", (double)options->window_right,
         "0 or more, or -1 for unlimited"},
        {isfinite(options->softcap) && options->softcap >= 0, "softcap", options->softcap,
         "positive and finite, or 0 for off"},
        {options->block_size > 0, "block_size", (double)options->block_size, "positive"},
        {options->sparse_threshold > 0 && options->sparse_threshold <= 1, "sparse_threshold",
         options->sparse_threshold, "above 0 and at most 1"},
        {options->sparse_stride >= 1 && options->sparse_stride <= ATTN_MAX_STRIDE, "sparse_stride",
         (double)options->sparse_stride, "from 1 to 128"},
        {!(fabs(options->min_pcc) > 1), "min_pcc", options->min_pcc, "from -1 to 1"},
        {!(options->max_rel_l2 < 0), "max_rel_l2", options->max_rel_l2, "0 or more"},
        {options->timeout_ms >= 0, "timeout_ms", options->timeout_ms, "0 or more"},
        {!options->precision || options->precision == ATTN_I8 ||
             (attn_dtype_is_float(options->precision) && options->precision != ATTN_F16),
         "precision", options->precision, "auto, f64, f32, bf16 or int8"},
        {!options->out_dtype || attn_dtype_is_float(options->out_dtype), "out_dtype",
         options->out_dtype, "f64, f32, f16 or bf16"},
    };
    for (size_t i = 0; i < COUNT(rules); i++)
        if (!rules[i].holds)
            return attn_fail(error, ATTN_INVALID, rules[i].name, "%s is %.15g, but must be %s",
                             rules[i].name, rules[i].value, rules[i].rule);
    return ATTN_OK;
}

static int64_t reach(int64_t window)
{
    return window < 0 ? UNLIMITED : min64(window, UNLIMITED);
}

static void read_options(struct problem *problem, const attn_options *options)
{
    problem->scale = isnan(options->scale) ? 1 / sqrt(problem->head_dim) : options->scale;
    problem->softcap = options->softcap;
    problem->reach_left = reach(options->window_left);
    problem->reach_right = options->causal ? 0 : reach(options->window_right);
    problem->block_size = min64(options->block_size, UNLIMITED);
    problem->sparse_stride = (int)options->sparse_stride;
    problem->sparse_threshold = options->sparse_threshold;
    problem->fast = options->softmax == ATTN_FAST;
    bool all_bf16 = problem->q.dtype == ATTN_BF16 && problem->k.dtype == problem->v.dtype &&
                    (problem->k.dtype == ATTN_BF16 || problem->k.dtype == ATTN_I8);
    problem->precision = options->precision ? options->precision : all_bf16 ? ATTN_BF16 : ATTN_F32;
}

/* Checks a tensor that holds one value for each sequence or head. */
static attn_status check_vector(const attn_tensor *tensor, const char *name, enum kind kind,
                                int64_t size, const char *each, attn_error *error)
{
    if (!tensor->dtype)
        return ATTN_OK;
    TRY(check_tensor(tensor, name, kind, 0, error));
    if (tensor->rank <= 1 && shape_of(tensor, ATTN_BHLD).size[COLUMN] == size)
        return ATTN_OK;
    return attn_fail(error, ATTN_INVALID, name,
                     "%s has shape %s, but must be [%" PRId64 "]: one value for each %s", name,
                     format_shape(tensor->shape, tensor->rank).text, size, each);
}

attn_status check_integers(const attn_tensor *tensor, const char *name, int64_t batch,
                           attn_error *error)
{
    return check_vector(tensor, name, INTEGERS, batch, "sequence", error);
}

attn_status check_floats_like(const attn_tensor *tensor, const char *name, const attn_tensor *model,
                              attn_error *error)
{
    if (!tensor->dtype)
        return ATTN_OK;
    TRY(check_tensor(tensor, name, FLOATS, 2, error));
    if (memcmp(shape_of(tensor, ATTN_BHLD).size, shape_of(model, ATTN_BHLD).size,
               sizeof(struct shape)) == 0)
        return ATTN_OK;
    return attn_fail(error, ATTN_INVALID, name, "%s has shape %s, but must be %s", name,
                     format_shape(tensor->shape, tensor->rank).text,
                     format_shape(model->shape, model->rank).text);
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

static attn_status read_lengths(struct problem *problem, const attn_request *request,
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

/* An integer mask with other values than 0 and 1 was probably meant to be added. */
static attn_status check_zeros_and_ones(const attn_tensor *mask, const char *name,
                                        attn_error *error)
{
    size_t size = attn_dtype_size(mask->dtype), bytes = attn_tensor_bytes(mask);
    uint64_t word = 0, ones = size == 1   ? UINT64_C(0x0101010101010101)
                              : size == 4 ? UINT64_C(0x100000001)
                                          : 1;
    const char *data = mask->data;
    size_t at = 0;
    for (; at + sizeof word <= bytes; at += sizeof word) {
        memcpy(&word, data + at, sizeof word);
        if (word & ~ones)
            break;
    }
    for (; at < bytes; at += size) {
        double value = attn_load(data + at, mask->dtype, 0);
        if (value != 0 && value != 1)
            return attn_fail(error, ATTN_INVALID, name,
                             "%s holds %.0f, but an integer mask holds 1 to attend and 0 to hide",
                             name, value);
    }
    return ATTN_OK;
}

static attn_status read_mask(const attn_tensor *mask, const char *name, int kinds,
                             const struct shape *full, struct view *view, attn_error *error)
{
    if (!mask->dtype)
        return ATTN_OK;
    TRY(check_tensor(mask, name, kinds, 0, error));
    struct shape shape = shape_of(mask, ATTN_BHLD);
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

static attn_status check_sparse(const struct problem *problem, attn_error *error)
{
    enum { MOST_BLOCKS = 1 << 30 };
    attn_tensor blocks = problem_blocks(problem);
    int stride = problem->sparse_stride;
    if (problem->block_size % stride)
        return attn_fail(error, ATTN_INVALID, "sparse_stride",
                         "sparse_stride is %d, but must divide block_size, %" PRId64, stride,
                         problem->block_size);
    if (stride * problem->head_dim > MOST_CELL_WIDTH)
        return attn_fail(error, ATTN_INVALID, "sparse_stride",
                         "sparse_stride is %d, but with head size %d the most is %d", stride,
                         problem->head_dim, MOST_CELL_WIDTH / problem->head_dim);
    if (attn_tensor_bytes(&blocks) > MOST_BLOCKS || problem->block_size > MOST_BLOCKS)
        return attn_fail(error, ATTN_TOO_LARGE, "block_size",
                         "block_size is %" PRId64
                         ", which gives %zu blocks to choose from, but the most for each is %d",
                         problem->block_size, attn_tensor_bytes(&blocks), MOST_BLOCKS);
    return ATTN_OK;
}

static attn_status read_modifiers(struct problem *problem, const attn_request *request,
                                  attn_error *error)
{
    struct shape scores = {{problem->batch, problem->q_heads, problem->q_rows, problem->kv_rows}};
    attn_tensor all_blocks = problem_blocks(problem);
    struct shape blocks = shape_of(&all_blocks, ATTN_BHLD);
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

static attn_status shape_outputs(const struct problem *problem, const attn_request *request,
                                 attn_outputs *outputs, attn_error *error)
{
    const attn_options *options = &request->options;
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

attn_status problem_begin(struct problem *problem, const attn_request *request, attn_error *error)
{
    *problem = (struct problem){0};
    TRY(attn_options_check(&request->options, error));
    TRY(read_operands(problem, request, error));
    if (!request->cache && (request->seq_ids.dtype || request->positions.dtype))
        return attn_fail(error, ATTN_INVALID, "seq_ids", "seq_ids and positions need a cache");
    return read_lengths(problem, request, error);
}

attn_status problem_complete(struct problem *problem, const attn_request *request,
                             attn_outputs *outputs, attn_error *error)
{
    const attn_options *options = &request->options;
    read_options(problem, options);
    if (!request->q.dtype) {
        bool queried = request->mask.dtype || request->block_mask.dtype || request->q_lens.dtype ||
                       request->sinks.dtype || request->alibi_slopes.dtype;
        return queried ? attn_fail(error, ATTN_INVALID, "q",
                                   "masks, q_lens, sinks and alibi_slopes need q, which is missing")
                       : ATTN_OK;
    }
    TRY(read_modifiers(problem, request, error));
    if (options->sparse == ATTN_XATTENTION)
        TRY(check_sparse(problem, error));
    TRY(align_queries(
        problem, !options->align && request->cache ? ATTN_BOTTOM_RIGHT : options->align, error));
    return shape_outputs(problem, request, outputs, error);
}

void problem_free(struct problem *problem)
{
    free(problem->sequences);
}

void problem_fetch(const struct problem *problem, int64_t batch, int64_t kv_head, struct span keys,
                   struct rows *key_rows, struct rows *value_rows)
{
    const struct view *k = &problem->k, *v = &problem->v;
    int count = (int)min64(keys.end - keys.first, KEY_TILE);
    if (problem->paging) {
        const struct page *page = page_at(problem->sequences[batch].pages, keys.first);
        *key_rows = page_rows(problem->paging, page, kv_head, KEYS, count);
        *value_rows = page_rows(problem->paging, page, kv_head, VALUES, count);
    } else {
        *key_rows = (struct rows){view_row(k, batch, kv_head, keys.first),
                                  k->stride[ROW],
                                  k->dtype,
                                  count,
                                  problem->head_dim,
                                  NULL};
        *value_rows = (struct rows){view_row(v, batch, kv_head, keys.first),
                                    v->stride[ROW],
                                    v->dtype,
                                    count,
                                    problem->value_dim,
                                    NULL};
    }
}

attn_options attn_default_options(void)
{
    return (attn_options){.scale = NAN,
                          .window_left = -1,
                          .window_right = -1,
                          .block_size = 64,
                          .position = ATTN_NO_POSITION,
                          .sparse_threshold = 0.9,
                          .sparse_stride = 8,
                          .min_pcc = NAN,
                          .max_rel_l2 = NAN};
}
