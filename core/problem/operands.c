#include "operands.h"

#include "checks.h"
#include "pages.h"

#include <inttypes.h>
#include <stdlib.h>

enum { MOST_HEADS = 1 << 20 };

/* The offsets of a packed batch. */
struct packing {
    const char *name;
    const attn_tensor *offsets; /* which may be absent */
    int64_t **starts;           /* the problem's copy */
};

struct operand {
    const char *name;
    const attn_tensor *tensor;
    const struct strides *strides;
    const struct packing *packing;
    int kinds;
    struct view *view;
    struct extent shape; /* as if it were padded */
};

static attn_status copy_offsets(const struct packing *packing, attn_error *error)
{
    const attn_tensor *offsets = packing->offsets;
    TRY(check_tensor(offsets, packing->name, INTEGERS, 0, error));
    if (offsets->rank != 1 || offsets->shape[0] < 2 || offsets->shape[0] > MOST_HEADS + 1)
        return attn_fail(error, ATTN_INVALID, packing->name,
                         "%s has shape %s, but must be [B + 1], for 1 to %d sequences",
                         packing->name, format_shape(offsets->shape, offsets->rank).text,
                         MOST_HEADS);
    int64_t *starts = *packing->starts = malloc((size_t)offsets->shape[0] * sizeof *starts);
    for (int64_t i = 0; starts && i < offsets->shape[0]; i++) {
        starts[i] = integer_at(offsets, i);
        if (i ? starts[i] < starts[i - 1] : starts[i] != 0)
            return attn_fail(error, ATTN_INVALID, packing->name,
                             "%s[%" PRId64 "] is %" PRId64
                             ", but the offsets must start at 0 and never fall",
                             packing->name, i, starts[i]);
    }
    return starts ? ATTN_OK : out_of_memory(error);
}

static attn_status unpack_shape(struct operand *operand, attn_error *error)
{
    const struct packing *packing = operand->packing;
    const attn_tensor *tensor = operand->tensor;
    if (!*packing->starts)
        TRY(copy_offsets(packing, error));
    if (tensor->rank != 3)
        return attn_fail(error, ATTN_INVALID, operand->name,
                         "%s has shape %s, but with %s must be [tokens, heads, head size]",
                         operand->name, format_shape(tensor->shape, tensor->rank).text,
                         packing->name);
    const int64_t *starts = *packing->starts;
    int64_t batch = packing->offsets->shape[0] - 1, longest = 0;
    if (starts[batch] != tensor->shape[0])
        return attn_fail(error, ATTN_INVALID, packing->name,
                         "%s ends at %" PRId64 ", but %s has %" PRId64 " tokens", packing->name,
                         starts[batch], operand->name, tensor->shape[0]);
    for (int64_t b = 0; b < batch; b++)
        longest = max64(longest, starts[b + 1] - starts[b]);
    operand->shape = (struct extent){{batch, tensor->shape[1], longest, tensor->shape[2]}};
    return ATTN_OK;
}

static attn_status read_operand(struct operand *operand, attn_layout layout, attn_error *error)
{
    const char *name = operand->name;
    if (!operand->tensor->dtype)
        return attn_fail(error, ATTN_INVALID, name, "tensor %s is missing", name);
    TRY(check_tensor(operand->tensor, name, operand->kinds, 2, error));
    TRY(check_strides(operand->tensor, operand->strides, name, error));
    operand->shape = extent_of(operand->tensor, layout);
    if (operand->packing->offsets->dtype)
        TRY(unpack_shape(operand, error));
    *operand->view =
        view_batch(operand->tensor, operand->strides, layout, *operand->packing->starts);
    if (operand->shape.size[COLUMN] > ATTN_MAX_HEAD_DIM)
        return attn_fail(error, ATTN_INVALID, name,
                         "%s has head size %" PRId64 ", but the most is %d", name,
                         operand->shape.size[COLUMN], ATTN_MAX_HEAD_DIM);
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
static attn_status read_cached_operands(struct operand *q, struct operand *k, struct operand *v,
                                        attn_layout layout, const attn_cache_geometry *geometry,
                                        attn_error *error)
{
    bool writes = k->tensor->dtype || v->tensor->dtype;
    if (q->tensor->dtype || !writes)
        TRY(read_operand(q, layout, error));
    k->shape = (struct extent){{q->shape.size[BATCH], geometry->kv_heads, 0, geometry->head_dim}};
    v->shape = (struct extent){{q->shape.size[BATCH], geometry->kv_heads, 0, geometry->value_dim}};
    if (writes) {
        TRY(read_operand(k, layout, error));
        TRY(read_operand(v, layout, error));
    }
    if (!q->tensor->dtype)
        q->shape =
            (struct extent){{k->shape.size[BATCH], geometry->kv_heads, 0, geometry->head_dim}};
    TRY(match_axis("q", &q->shape, COLUMN, "the cache", geometry->head_dim, error));
    TRY(match_axis("k", &k->shape, HEAD, "the cache", geometry->kv_heads, error));
    TRY(match_axis("k", &k->shape, COLUMN, "the cache", geometry->head_dim, error));
    return match_axis("v", &v->shape, COLUMN, "the cache", geometry->value_dim, error);
}

static void fetch_from_tensors(const void *context, int64_t batch, int64_t kv_head, int64_t first,
                               int count, char *room, struct rows rows[2])
{
    (void)room;
    const struct problem *problem = context;
    rows[KEYS] =
        view_rows(&problem->k, batch, (struct row_id){kv_head, first}, count, problem->head_dim);
    rows[VALUES] =
        view_rows(&problem->v, batch, (struct row_id){kv_head, first}, count, problem->value_dim);
}

static attn_status take_sizes(struct problem *problem, const struct request *request,
                              const struct extent *q, const struct extent *k,
                              const struct extent *v, attn_error *error)
{
    attn_layout layout = request->options.layout;
    if (!request->block_table.dtype)
        TRY(match_axis("k", k, BATCH, "q", q->size[BATCH], error));
    TRY(match_axis("k", k, COLUMN, "q", q->size[COLUMN], error));
    for (int axis = BATCH; axis <= ROW; axis++)
        TRY(match_axis("v", v, axis, "k", k->size[axis], error));
    problem->batch = q->size[BATCH];
    problem->q_heads = q->size[HEAD];
    problem->q_rows = q->size[ROW];
    problem->q_tokens = problem->q_starts ? request->q.shape[0] : problem->batch * problem->q_rows;
    problem->kv_heads = k->size[HEAD];
    problem->kv_rows = k->size[ROW];
    problem->head_dim = (int)k->size[COLUMN];
    problem->value_dim = (int)v->size[COLUMN];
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
                         problem->q_starts     ? "packed"
                         : layout == ATTN_BLHD ? "blhd"
                                               : "bhld");
    return ATTN_OK;
}

/* A length comes from the offsets, from a tensor of lengths, or else is the most. */
static attn_status read_length(const int64_t *starts, const attn_tensor *lengths, const char *name,
                               int64_t batch, int64_t most, int64_t *length, attn_error *error)
{
    if (starts && lengths->dtype)
        return attn_fail(error, ATTN_INVALID, name,
                         "%s is for a padded batch; in a packed one the offsets give the lengths",
                         name);
    *length = starts           ? starts[batch + 1] - starts[batch]
              : lengths->dtype ? integer_at(lengths, batch)
                               : most;
    if (*length < 0 || *length > most)
        return attn_fail(error, ATTN_INVALID, name,
                         "%s[%" PRId64 "] is %" PRId64
                         ", but must be from 0 to the padded length, %" PRId64,
                         name, batch, *length, most);
    return ATTN_OK;
}

static attn_status read_lengths(struct problem *problem, const struct request *request,
                                attn_error *error)
{
    if ((request->kv_lens.dtype || request->cu_seqlens_k.dtype) && !request->k.dtype) {
        const char *name = request->kv_lens.dtype ? "kv_lens" : "cu_seqlens_k";
        return attn_fail(error, ATTN_INVALID, name,
                         "%s describes a write, but the request has no k and v", name);
    }
    TRY(check_integers(&request->q_lens, "q_lens", problem->batch, error));
    TRY(check_integers(&request->kv_lens, "kv_lens", problem->batch, error));
    problem->sequences = calloc((size_t)problem->batch, sizeof *problem->sequences);
    if (!problem->sequences)
        return out_of_memory(error);
    for (int64_t b = 0; b < problem->batch; b++) {
        struct sequence *sequence = &problem->sequences[b];
        TRY(read_length(problem->q_starts, &request->q_lens, "q_lens", b, problem->q_rows,
                        &sequence->q_len, error));
        TRY(read_length(problem->kv_starts, &request->kv_lens, "kv_lens", b, problem->kv_rows,
                        &sequence->kv_len, error));
    }
    return ATTN_OK;
}

attn_status operands_read(struct problem *problem, const struct request *request,
                          const attn_cache_geometry *geometry, attn_error *error)
{
    attn_layout layout = request->options.layout;
    bool paged = request->block_table.dtype;
    struct packing queries = {"cu_seqlens_q", &request->cu_seqlens_q, &problem->q_starts},
                   keys = {"cu_seqlens_k", &request->cu_seqlens_k, &problem->kv_starts};
    if (geometry && !keys.offsets->dtype) /* the new keys belong to the queries' tokens */
        keys = (struct packing){queries.name, queries.offsets, keys.starts};
    int stored = geometry ? FLOATS : FLOATS | FP8;
    struct operand q = {"q",      &request->q, &request->q_strides,
                        &queries, FLOATS,      .view = &problem->q},
                   k = {"k", &request->k, &request->k_strides, &keys, stored, .view = &problem->k},
                   v = {"v", &request->v, &request->v_strides, &keys, stored, .view = &problem->v};
    if (paged)
        TRY(pages_check(request, error));
    if (geometry) {
        TRY(read_cached_operands(&q, &k, &v, layout, geometry, error));
    } else {
        TRY(read_operand(&q, layout, error));
        TRY(read_operand(&k, layout, error));
        TRY(read_operand(&v, layout, error));
        problem->source = (struct key_source){fetch_from_tensors, NULL, problem,
                                              .dtypes = {request->k.dtype, request->v.dtype}};
    }
    TRY(take_sizes(problem, request, &q.shape, &k.shape, &v.shape, error));
    problem->source.token_major = !geometry && problem_is_token_major(problem);
    if (paged)
        TRY(pages_size(problem, &request->block_table, error));
    TRY(read_lengths(problem, request, error));
    return paged ? pages_open(problem, &request->block_table, k.shape.size[BATCH], error) : ATTN_OK;
}
