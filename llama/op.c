#include "op.h"

#include <math.h>
#include <string.h>

/* The node's op_params. */
struct parameters {
    float scale, max_bias, softcap;
    int32_t accumulator;
    int32_t most_visible_keys; /* a hint, which the mask's summary makes needless */
    int32_t unknown[GGML_MAX_OP_PARAMS / sizeof(int32_t) - 5];
};

static struct parameters parameters_of(const struct ggml_tensor *node)
{
    struct parameters parameters;
    _Static_assert(sizeof parameters == sizeof node->op_params, "they are all accounted for");
    memcpy(&parameters, node->op_params, sizeof parameters);
    return parameters;
}

static attn_dtype dtype_of(const struct ggml_tensor *tensor)
{
    switch (tensor->type) {
    case GGML_TYPE_F32: return ATTN_F32;
    case GGML_TYPE_F16: return ATTN_F16;
    case GGML_TYPE_BF16: return ATTN_BF16;
    case GGML_TYPE_Q8_0: return ATTN_Q8_0;
    case GGML_TYPE_Q4_0: return ATTN_Q4_0;
    default: return ATTN_NO_DTYPE;
    }
}

static bool is_known(const struct ggml_tensor *node)
{
    struct parameters parameters = parameters_of(node);
    bool known =
        isfinite(parameters.scale) && isfinite(parameters.max_bias) &&
        isfinite(parameters.softcap) &&
        (parameters.accumulator == GGML_PREC_UNDEFINED || parameters.accumulator == GGML_PREC_F32 ||
         parameters.accumulator == GGML_PREC_BF16);
    for (size_t i = 0; i < COUNT(parameters.unknown); i++)
        known &= parameters.unknown[i] == 0;
    for (int i = SOURCES; i < GGML_MAX_SRC; i++)
        known &= !node->src[i];
    return known;
}

static bool has_plain_shapes(const struct ggml_tensor *node)
{
    const struct ggml_tensor *q = node->src[SRC_Q], *k = node->src[SRC_K], *v = node->src[SRC_V],
                             *mask = node->src[SRC_MASK];
    for (int i = 0; i < SOURCES; i++)
        if (node->src[i] && (ggml_is_empty(node->src[i]) ||
                             node->src[i]->nb[0] != ggml_type_size(node->src[i]->type)))
            return false;
    bool listed = node->src[SRC_ROWS];
    return k->ne[1] == v->ne[1] && k->ne[2] == v->ne[2] &&
           (!mask || (mask->ne[1] >= q->ne[1] && (listed || mask->ne[0] >= k->ne[1])));
}

const char *op_refusal(const struct ggml_tensor *node)
{
    const struct ggml_tensor *q = node->src[SRC_Q], *k = node->src[SRC_K], *v = node->src[SRC_V],
                             *mask = node->src[SRC_MASK];
    if (!is_known(node))
        return "the op has an operand or a parameter that attnd does not know";
    if (!attn_dtype_is_float(dtype_of(q)) || !dtype_of(k) || !dtype_of(v))
        return "the cache has a type other than f32, f16, bf16, q8_0 and q4_0";
    if (k->ne[0] > ATTN_MAX_HEAD_DIM || v->ne[0] > ATTN_MAX_HEAD_DIM)
        return "the head size is above 1024";
    if (!has_plain_shapes(node))
        return "the operands are empty, transposed or of unlike shapes";
    for (int axis = 2; mask && axis < 4; axis++)
        if (mask->ne[axis] != 1 && mask->ne[axis] != q->ne[axis])
            return "the mask repeats over groups of heads or streams";
    return NULL;
}

/* ggml lists the axes from the innermost: [column, row, head, stream]. */
static struct view view_of_ggml(const struct ggml_tensor *tensor)
{
    if (!tensor)
        return (struct view){0};
    struct view view = {.data = tensor->data, .dtype = dtype_of(tensor)};
    for (int axis = 0; axis < 4; axis++)
        view.stride[3 - axis] = tensor->ne[axis] > 1 ? (int64_t)tensor->nb[axis] : 0;
    return view;
}

/* How many of the rows, from the first, follow each other in the cache. */
static int count_consecutive(const int32_t *rows, int count)
{
    uint32_t differences = 0; /* most tiles have none, and this loop vectorises */
    for (int j = 0; j < count; j++)
        differences |= ((uint32_t)rows[j] - (uint32_t)j) ^ (uint32_t)rows[0];
    int run = differences ? 1 : count;
    while (run < count && rows[run] - run == rows[0])
        run++;
    return rows[0] < 0 ? 0 : run;
}

/* A negative row is padding, which the mask hides. */
static void fetch(const void *context, int64_t batch, int64_t kv_head, int64_t first, int count,
                  char *room, struct rows rows[2])
{
    const struct op *op = context;
    const int32_t *listed =
        op->rows ? (const int32_t *)op->rows->data + batch * op->rows->ne[0] + first : NULL;
    int together = listed ? count_consecutive(listed, count) : count;
    for (enum side side = KEYS; side <= VALUES; side++) {
        const struct view *cache = side == KEYS ? &op->problem.k : &op->problem.v;
        int width = side == KEYS ? op->problem.head_dim : op->problem.value_dim;
        if (together == count || !room) {
            struct row_id start = {kv_head, listed ? max64(listed[0], 0) : first};
            rows[side] = view_rows(cache, batch, start, together, width);
            continue;
        }
        ptrdiff_t bytes = row_bytes(cache->dtype, width);
        rows[side] = plain_rows(room, bytes, cache->dtype, count, width);
        for (int j = 0; j < count; j++, room += bytes)
            if (listed[j] < 0)
                memset(room, 0, (size_t)bytes);
            else
                memcpy(room, view_row(cache, batch, kv_head, listed[j]), (size_t)bytes);
    }
}

static struct key_source source_of(const struct op *op)
{
    const struct problem *problem = &op->problem;
    const struct view *k = &problem->k, *v = &problem->v;
    ptrdiff_t key_bytes = row_bytes(k->dtype, problem->head_dim),
              value_bytes = row_bytes(v->dtype, problem->value_dim);
    return (struct key_source){.fetch = fetch,
                               .context = op,
                               .dtypes = {k->dtype, v->dtype},
                               .token_major = problem_is_token_major(problem),
                               .room_bytes =
                                   op->rows ? KEY_TILE * (size_t)(key_bytes + value_bytes) : 0};
}

/* ALiBi's slopes fall geometrically. Where the heads are no power of two, those past the largest
 * one take every other slope of twice as many heads. */
static attn_status read_slopes(struct op *op, double max_bias)
{
    int64_t heads = op->problem.q_heads, power = INT64_C(1) << ilogb((double)heads);
    float *slopes = buffer_reserve(&op->slopes, (size_t)heads * sizeof *slopes);
    if (!slopes)
        return ATTN_NO_MEMORY;
    for (int64_t h = 0; h < heads; h++) {
        double steps = h < power ? (double)h + 1 : (double)(h - power) + 0.5;
        slopes[h] = (float)exp2(-max_bias * steps / (double)power);
    }
    op->problem.mask_factors = view_of(&(attn_tensor){slopes, ATTN_F32, 1, {heads}}, ATTN_BHLD);
    return ATTN_OK;
}

/* ggml itself rounds q to the type of 16-bit keys, and to 8 bits for quantised ones. */
static attn_dtype default_precision(attn_dtype keys)
{
    return keys == ATTN_F32 ? ATTN_F32 : keys == ATTN_F16 ? ATTN_I16 : ATTN_BF16;
}

attn_status op_read(struct op *op, const struct ggml_tensor *node, const struct options *options)
{
    const struct ggml_tensor *q = node->src[SRC_Q], *k = node->src[SRC_K], *v = node->src[SRC_V];
    struct parameters parameters = parameters_of(node);
    struct problem *problem = &op->problem;
    op->rows = node->src[SRC_ROWS];
    *problem = (struct problem){
        .batch = q->ne[3],
        .q_heads = q->ne[2],
        .kv_heads = k->ne[2],
        .group = q->ne[2] / k->ne[2],
        .q_rows = q->ne[1],
        .kv_rows = op->rows ? op->rows->ne[0] : k->ne[1],
        .q_tokens = q->ne[3] * q->ne[1],
        .head_dim = (int)k->ne[0],
        .value_dim = (int)v->ne[0],
        .q = view_of_ggml(q),
        .k = view_of_ggml(k),
        .v = view_of_ggml(v),
        .mask = view_of_ggml(node->src[SRC_MASK]),
        .sinks = view_of_ggml(node->src[SRC_SINKS]),
        .output = {node->data,
                   ATTN_F32,
                   {(int64_t)node->nb[3], (int64_t)node->nb[1], (int64_t)node->nb[2],
                    sizeof(float)},
                   NULL},
        .sequences = buffer_reserve(&op->sequences, (size_t)q->ne[3] * sizeof(struct sequence)),
        .reach_left = UNLIMITED,
        .reach_right = UNLIMITED,
        .block_size = min64(options->block_size, UNLIMITED),
        .scale = parameters.scale,
        .softcap = fabsf(parameters.softcap),
        .precision = options->precision ? options->precision : default_precision(dtype_of(k)),
        .fast = options->softmax == ATTN_FAST,
        .sparse_stride = (int)options->sparse_stride,
        .sparse_threshold = options->sparse_threshold};
    if (!problem->sequences)
        return ATTN_NO_MEMORY;
    problem->source = source_of(op);
    for (int64_t b = 0; b < problem->batch; b++)
        problem->sequences[b] = (struct sequence){problem->q_rows, problem->kv_rows, 0};
    return parameters.max_bias > 0 ? read_slopes(op, parameters.max_bias) : ATTN_OK;
}

void op_free(struct op *op)
{
    buffer_free(&op->sequences);
    buffer_free(&op->slopes);
}
