#include "write.h"

#include "quantise.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

struct writing {
    const struct transaction *transaction;
    const struct problem *problem;
    const struct row_ops *ops;
    _Atomic(const char *) overflowed; /* the tensor, if one held a number past the cache's range */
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

/* False if the stored row may not be finite. */
static bool write_row(const struct writing *writing, const struct rows *row,
                      const struct page *page, int64_t head, enum side side, int64_t slot)
{
    const struct paging *paging = &writing->transaction->cache->paging;
    char *to = page_row(paging, page, head, side, slot);
    if (row->dtype == paging->dtype) {
        memcpy(to, row->data, (size_t)paging->row_bytes[side]);
        return true;
    }
    _Alignas(CACHE_LINE) float floats[ATTN_MAX_HEAD_DIM];
    writing->ops->to_f32(floats, row->data, row->dtype, row->width);
    if (paging->dtype != ATTN_I8)
        return writing->ops->store(to, paging->dtype, floats, 1, row->width);
    if (side == KEYS)
        rotate(floats, row->width);
    uint16_t scale = page_scales(paging, page, head, side)[slot] =
        quantise((int8_t *)to, floats, row->width);
    return scale < 0x7c00; /* 127 times it is finite */
}

static bool is_finite(const struct rows *row)
{
    for (size_t i = 0; i < (size_t)row->width; i++)
        if (!isfinite(attn_load(row->data, row->dtype, i)))
            return false;
    return true;
}

/* One task: the keys or the values of one head of one sequence. */
static void write_head(void *context, int64_t task, struct worker *worker)
{
    struct writing *writing = context;
    const struct transaction *transaction = writing->transaction;
    const struct paging *paging = &transaction->cache->paging;
    enum side side = task % 2;
    int64_t head = task / 2 % paging->heads, batch = task / 2 / paging->heads;
    const struct draft *draft = &transaction->drafts[batch];
    copy_prefix(paging, draft, head, side);
    for (int64_t i = 0; i < draft->rows && (i % 256 != 255 || worker_proceed(worker)); i++) {
        int64_t token = draft->position + i;
        struct rows row = view_one_row(&transaction->incoming[side], batch,
                                       (struct row_id){head, i}, paging->width[side]);
        if (!write_row(writing, &row, page_at(&draft->pages, token), head, side,
                       token % KEY_TILE) &&
            is_finite(&row))
            writing->overflowed = side == KEYS ? "k" : "v";
    }
}

/* One task: one query head of one sequence. */
static void rotate_head(void *context, int64_t task, struct worker *worker)
{
    (void)worker;
    const struct writing *writing = context;
    const struct problem *problem = writing->problem;
    int64_t batch = task / problem->q_heads, head = task % problem->q_heads;
    _Alignas(CACHE_LINE) float floats[ATTN_MAX_HEAD_DIM];
    for (int64_t i = 0; i < problem->sequences[batch].q_len; i++) {
        writing->ops->to_f32(floats, view_row(&problem->q, batch, head, i), problem->q.dtype,
                             problem->head_dim);
        rotate(floats, problem->head_dim);
        memcpy(writing->transaction->rotated_queries +
                   (task * problem->q_rows + i) * problem->head_dim,
               floats, (size_t)problem->head_dim * sizeof *floats);
    }
}

static attn_status rotate_queries(struct transaction *transaction, struct problem *problem,
                                  const struct run *run, struct writing *writing)
{
    attn_tensor rotated = {
        NULL, ATTN_F32, 4, {problem->batch, problem->q_heads, problem->q_rows, problem->head_dim}};
    rotated.data = transaction->rotated_queries = malloc(attn_tensor_bytes(&rotated));
    if (!rotated.data)
        return ATTN_NO_MEMORY;
    struct job job = {rotate_head, writing, problem->batch * problem->q_heads,
                      0.4 * (double)attn_tensor_bytes(&rotated)};
    TRY(pool_run(run->pool, &job, run->control));
    problem->q = view_of(&rotated, ATTN_BHLD);
    return ATTN_OK;
}

attn_status transaction_write(struct transaction *transaction, struct problem *problem,
                              const struct run *run, attn_error *error)
{
    if (!transaction->cache)
        return ATTN_OK;
    const struct paging *paging = &transaction->cache->paging;
    struct writing writing = {transaction, problem, run->backend->ops, NULL};
    struct job job = {write_head, &writing,
                      transaction->writes ? 2 * paging->heads * transaction->batch : 0, 0};
    for (int64_t b = 0; b < transaction->batch; b++)
        job.cost_ns += 0.5 * (double)(transaction->drafts[b].rows * paging->heads *
                                      (problem->head_dim + problem->value_dim));
    TRY(pool_run(run->pool, &job, run->control));
    const char *overflowed = writing.overflowed;
    if (overflowed)
        return attn_fail(error, ATTN_INVALID, overflowed,
                         "%s holds a number that is too large for a cache of dtype %s", overflowed,
                         attn_dtype_name(paging->dtype));
    if (paging->dtype == ATTN_I8 && problem->q.data && !transaction->rotated_queries)
        return rotate_queries(transaction, problem, run, &writing);
    return ATTN_OK;
}
