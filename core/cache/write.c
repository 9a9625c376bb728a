#include "write.h"

#include "summary.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

struct writing {
    const struct cached_call *call;
    const struct kv_format *format;
    const struct problem *problem;
    const struct row_ops *ops;
    _Atomic(const char *) overflowed; /* the tensor, if one held a number past the cache's range */
    struct view rotated;
    atomic_bool queries_overflowed;
};

/* Copies the tokens that come before the draft's position in its first fresh page. */
static void copy_prefix(const struct paging *paging, const struct draft *draft, int64_t head,
                        enum side side)
{
    const struct page_list *pages = &draft->pages;
    int64_t tokens = draft->position - pages->kept_count * KEY_TILE;
    if (tokens <= 0)
        return;
    struct rows old = page_rows(paging, pages->kept[pages->kept_count], head, side, (int)tokens);
    memcpy(page_row(paging, pages->fresh[0], head, side, 0), old.data,
           (size_t)(tokens * old.stride));
    if (old.scales)
        memcpy(page_scales(paging, pages->fresh[0], head, side), old.scales,
               (size_t)tokens * sizeof *old.scales);
}

/* Whether the row's finite numbers fit the format. Those that are not finite are stored as such. */
static bool fits(const struct writing *writing, struct rows row, enum side side)
{
    double finite[ATTN_MAX_HEAD_DIM];
    float stored[ATTN_MAX_HEAD_DIM];
    for (size_t i = 0; i < (size_t)row.width; i++) {
        double value = attn_load(row.data, row.dtype, i);
        finite[i] = isfinite(value) ? value : 0;
    }
    row.data = (const char *)finite;
    row.dtype = ATTN_F64;
    return writing->format->encode(writing->format, writing->ops, &row, side, (char *)stored,
                                   &(uint16_t){0});
}

/* One task: the keys or the values of one head of one sequence. */
static void write_head(void *context, int64_t task, struct worker *worker)
{
    struct writing *writing = context;
    const struct transaction *transaction = &writing->call->transaction;
    const struct paging *paging = &transaction->cache->paging;
    enum side side = task % 2;
    int64_t head = task / 2 % paging->heads, batch = task / 2 / paging->heads;
    const struct draft *draft = &transaction->drafts[batch];
    const struct view *incoming = side == KEYS ? &writing->problem->k : &writing->problem->v;
    copy_prefix(paging, draft, head, side);
    for (int64_t i = 0; i < draft->rows && (i % 256 != 255 || worker_proceed(worker)); i++) {
        int64_t slot = (draft->position + i) % KEY_TILE;
        const struct page *page = page_at(&draft->pages, draft->position + i);
        struct rows row =
            view_one_row(incoming, batch, (struct row_id){head, i}, paging->width[side]);
        uint16_t *scales = page_scales(paging, page, head, side);
        if (!writing->format->encode(writing->format, writing->ops, &row, side,
                                     page_row(paging, page, head, side, slot),
                                     scales ? scales + slot : NULL) &&
            !fits(writing, row, side))
            writing->overflowed = side == KEYS ? "k" : "v";
        if (slot == KEY_TILE - 1)
            page_summarise(paging, page, head, side);
    }
}

/* Rotates a query that is too large for f32's sums. The map is linear, so a power of two can be
 * taken out first. */
static void rotate_large(const struct writing *writing, const struct rows *query, double *to)
{
    float floats[ATTN_MAX_HEAD_DIM];
    double largest = 0;
    int power = 0;
    for (size_t d = 0; d < (size_t)query->width; d++)
        largest = fmax(largest, fabs(attn_load(query->data, query->dtype, d)));
    if (isfinite(largest))
        frexp(largest, &power);
    for (size_t d = 0; d < (size_t)query->width; d++)
        floats[d] = (float)ldexp(attn_load(query->data, query->dtype, d), -power);
    writing->format->rotate(floats, query->width);
    for (int d = 0; d < query->width; d++)
        to[d] = ldexp(floats[d], power);
}

/* One task: one query head of one sequence. */
static void rotate_head(void *context, int64_t task, struct worker *worker)
{
    struct writing *writing = context;
    const struct problem *problem = writing->problem;
    int64_t batch = task / problem->q_heads, head = task % problem->q_heads;
    _Alignas(CACHE_LINE) float floats[ATTN_MAX_HEAD_DIM];
    for (int64_t i = 0;
         i < problem->sequences[batch].q_len && (i % 256 != 255 || worker_proceed(worker)); i++) {
        struct rows query = view_one_row(&writing->call->queries, batch, (struct row_id){head, i},
                                         problem->head_dim);
        char *to = view_row(&writing->rotated, batch, head, i);
        if (writing->rotated.dtype == ATTN_F64) {
            rotate_large(writing, &query, (double *)to);
            continue;
        }
        writing->ops->to_f32(floats, query.data, query.dtype, query.width);
        writing->format->rotate(floats, query.width);
        if (!writing->ops->store(to, ATTN_F32, floats, 1, query.width))
            writing->queries_overflowed = true;
    }
}

static attn_status rotate_queries(struct cached_call *call, const struct run *run,
                                  struct writing *writing, attn_dtype dtype)
{
    const struct problem *problem = writing->problem;
    attn_tensor rotated = {
        NULL, dtype, 4, {problem->batch, problem->q_heads, problem->q_rows, problem->head_dim}};
    free(call->rotated_queries);
    rotated.data = call->rotated_queries = malloc(attn_tensor_bytes(&rotated));
    if (!rotated.data)
        return ATTN_NO_MEMORY;
    writing->rotated = view_of(&rotated, ATTN_BHLD);
    struct job job = {rotate_head, writing, problem->batch * problem->q_heads,
                      0.4 * (double)attn_tensor_bytes(&rotated)};
    return pool_run(run->pool, &job, run->control);
}

attn_status cached_call_write(struct cached_call *call, struct problem *problem,
                              const struct run *run, attn_error *error)
{
    const struct transaction *transaction = &call->transaction;
    const struct paging *paging = &transaction->cache->paging;
    struct writing writing = {call, paging->format, problem, .ops = run->backend->ops};
    struct job job = {write_head, &writing, 2 * paging->heads * transaction->claim.writes.count, 0};
    for (int64_t b = 0; b < transaction->count; b++) {
        const struct draft *draft = &transaction->drafts[b];
        int64_t filled = paging->sketch ? (draft->position % KEY_TILE + draft->rows) / KEY_TILE : 0;
        job.cost_ns += (0.5 * (double)draft->rows + 2.0 * KEY_TILE * (double)filled) *
                       (double)(paging->heads * (problem->head_dim + problem->value_dim));
    }
    TRY(pool_run(run->pool, &job, run->control));
    const char *overflowed = writing.overflowed;
    if (overflowed)
        return attn_fail(error, ATTN_INVALID, overflowed,
                         "%s holds a number that is too large for a cache of dtype %s", overflowed,
                         arithmetic_name(paging->format->dtype));
    if (!paging->format->rotate || !call->queries.data)
        return ATTN_OK;
    TRY(rotate_queries(call, run, &writing, ATTN_F32));
    if (writing.queries_overflowed)
        TRY(rotate_queries(call, run, &writing, ATTN_F64));
    problem->q = writing.rotated;
    return ATTN_OK;
}
