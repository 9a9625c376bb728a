#include "pages.h"

#include "checks.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

attn_status pages_check(const struct request *request, attn_error *error)
{
    if (request->cache || request->cu_seqlens_k.dtype)
        return attn_fail(error, ATTN_INVALID, "block_table",
                         "block_table says where the keys lie, and so does %s: give only one",
                         request->cache ? "a cache" : "cu_seqlens_k");
    if (!request->kv_lens.dtype)
        return attn_fail(error, ATTN_INVALID, "kv_lens",
                         "block_table needs kv_lens, to say how many keys each sequence has");
    if ((request->k.dtype && request->k.rank != 4) || (request->v.dtype && request->v.rank != 4))
        return attn_fail(error, ATTN_INVALID, request->k.rank != 4 ? "k" : "v",
                         "with block_table, k and v must be [pages, %s, head size]",
                         request->options.layout == ATTN_BLHD ? "page, heads" : "heads, page");
    return check_tensor(&request->block_table, "block_table", INTEGERS, 0, error);
}

attn_status pages_size(struct problem *problem, const attn_tensor *table, attn_error *error)
{
    struct extent shape = extent_of(table, ATTN_BHLD);
    if (table->rank > 2 || shape.size[ROW] != problem->batch)
        return attn_fail(error, ATTN_INVALID, "block_table",
                         "block_table has shape %s, but must be [%" PRId64
                         ", n]: one row for each sequence",
                         format_shape(table->shape, table->rank).text, problem->batch);
    problem->pages.page_rows = problem->kv_rows;
    if (__builtin_mul_overflow(problem->kv_rows, shape.size[COLUMN], &problem->kv_rows))
        problem->kv_rows = UNLIMITED;
    return ATTN_OK;
}

/* As in latent attention, where a value is the first channels of its key. */
static bool values_lie_in_keys(const struct problem *problem)
{
    const struct view *k = &problem->k, *v = &problem->v;
    return k->data == v->data && k->dtype == v->dtype && problem->value_dim <= problem->head_dim &&
           memcmp(k->stride, v->stride, sizeof k->stride) == 0;
}

static void fetch_from_pages(const void *context, int64_t batch, int64_t kv_head, int64_t first,
                             int count, char *room, struct rows rows[2])
{
    const struct problem *problem = context;
    int64_t page_rows = problem->pages.page_rows;
    int together = (int)min64(count, page_rows - first % page_rows);
    for (enum side side = KEYS; side <= VALUES; side++) {
        const struct view *pool = side == KEYS ? &problem->k : &problem->v;
        int width = side == KEYS ? problem->head_dim : problem->value_dim;
        ptrdiff_t bytes = row_bytes(pool->dtype, width), stride = pool->stride[ROW];
        if (together == count || !room) {
            rows[side] = plain_rows(paged_row(problem, pool, batch, kv_head, first), stride,
                                    pool->dtype, together, width);
            continue;
        }
        if (side == VALUES && values_lie_in_keys(problem)) {
            rows[VALUES] =
                plain_rows(rows[KEYS].data, rows[KEYS].stride, pool->dtype, count, width);
            continue;
        }
        rows[side] = plain_rows(room, bytes, pool->dtype, count, width);
        for (int64_t done = 0, run = together; done < count;
             done += run, run = min64(count - done, page_rows)) {
            const char *from = paged_row(problem, pool, batch, kv_head, first + done);
            int64_t step = stride == bytes ? run : 1;
            for (int64_t j = 0; j < run; j += step, room += step * bytes)
                memcpy(room, from + j * stride, (size_t)(step * bytes));
        }
    }
}

static int compare_pages(const void *context, int64_t a, int64_t b, int64_t tile)
{
    const struct block_table *pages = &((const struct problem *)context)->pages;
    int64_t first = tile * KEY_TILE / pages->page_rows,
            end = ceil_div((tile + 1) * KEY_TILE, pages->page_rows);
    return memcmp(pages->entries + a * pages->width + first,
                  pages->entries + b * pages->width + first,
                  (size_t)(end - first) * sizeof *pages->entries);
}

attn_status pages_open(struct problem *problem, const attn_tensor *table, int64_t page_count,
                       attn_error *error)
{
    struct block_table *pages = &problem->pages;
    int64_t columns = extent_of(table, ATTN_BHLD).size[COLUMN];
    problem->kv_rows = 1;
    for (int64_t b = 0; b < problem->batch; b++)
        problem->kv_rows = max64(problem->kv_rows, problem->sequences[b].kv_len);
    pages->width = ceil_div(problem->kv_rows, pages->page_rows);
    pages->entries = malloc((size_t)(problem->batch * pages->width) * sizeof *pages->entries);
    if (!pages->entries)
        return out_of_memory(error);
    for (int64_t b = 0; b < problem->batch; b++)
        for (int64_t i = 0; i * pages->page_rows < problem->sequences[b].kv_len; i++) {
            int64_t page = pages->entries[b * pages->width + i] =
                integer_at(table, b * columns + i);
            if (page < 0 || page >= page_count)
                return attn_fail(error, ATTN_INVALID, "block_table",
                                 "block_table[%" PRId64 "][%" PRId64 "] is %" PRId64
                                 ", but k has pages 0 to %" PRId64,
                                 b, i, page, page_count - 1);
        }
    problem->source.fetch = fetch_from_pages;
    problem->source.compare = compare_pages;
    if (pages->page_rows % KEY_TILE)
        problem->source.room_bytes =
            KEY_TILE * (size_t)(row_bytes(problem->k.dtype, problem->head_dim) +
                                row_bytes(problem->v.dtype, problem->value_dim));
    return ATTN_OK;
}
