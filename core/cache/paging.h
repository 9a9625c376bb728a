/* The layout of a page: KEY_TILE tokens of one layer, so that a key tile never spans two.
 *
 * For each head it holds the keys' rows, then the values', in the order that a kernel reads them.
 * A scaled format follows these with a bf16 scale for each key row, and one for each value row.
 * The head's sketch comes last, if the cache keeps them. */
#ifndef ATTN_PAGING_H
#define ATTN_PAGING_H

#include "core/kernels/sketch.h"
#include "design.h"
#include "formats/format.h"
#include "store.h"

struct paging {
    const struct kv_format *format;
    int width[2];                               /* by side */
    ptrdiff_t row_bytes[2], rows[2], scales[2]; /* the last two are offsets within a head */
    ptrdiff_t sketch; /* likewise; 0 if there is none */
    ptrdiff_t head_bytes;
    int64_t heads;
};

static inline struct paging paging_of(const struct cache_design *design, const struct kv_format *format)
{
    const attn_cache_geometry *geometry = &design->geometry;
    struct paging paging = {
        format, {(int)geometry->head_dim, (int)geometry->value_dim}, .heads = geometry->kv_heads};
    for (enum side side = KEYS; side <= VALUES; side++) {
        paging.row_bytes[side] = paging.width[side] * (ptrdiff_t)attn_dtype_size(format->dtype);
        paging.rows[side] = paging.head_bytes;
        paging.head_bytes += KEY_TILE * paging.row_bytes[side];
    }
    for (enum side side = KEYS; side <= VALUES && format->scaled; side++) {
        paging.scales[side] = paging.head_bytes;
        paging.head_bytes += KEY_TILE * sizeof(uint16_t);
    }
    if (design->sketch) {
        paging.sketch = paging.head_bytes;
        paging.head_bytes += sketch_layout_of(paging.width[KEYS], paging.width[VALUES]).bytes;
    }
    return paging;
}

static inline size_t page_bytes(const struct paging *paging)
{
    return (size_t)(paging->heads * paging->head_bytes);
}

static inline char *page_row(const struct paging *paging, const struct page *page, int64_t head,
                             enum side side, int64_t slot)
{
    return page->data + head * paging->head_bytes + paging->rows[side] +
           slot * paging->row_bytes[side];
}

/* NULL unless the format is scaled. */
static inline uint16_t *page_scales(const struct paging *paging, const struct page *page,
                                    int64_t head, enum side side)
{
    return paging->format->scaled
               ? (uint16_t *)(page->data + head * paging->head_bytes + paging->scales[side])
               : NULL;
}

static inline char *page_sketch(const struct paging *paging, const struct page *page, int64_t head)
{
    return page->data + head * paging->head_bytes + paging->sketch;
}

static inline struct rows page_rows(const struct paging *paging, const struct page *page,
                                    int64_t head, enum side side, int count)
{
    return (struct rows){page_row(paging, page, head, side, 0),
                         paging->row_bytes[side],
                         paging->format->dtype,
                         count,
                         paging->width[side],
                         page_scales(paging, page, head, side)};
}

/* The pages of one layer of a sequence as a request sees them: those that it keeps from the stored
 * history, then those that it has written and not yet committed. */
struct page_list {
    struct page *const *kept;
    struct page **fresh;
    int64_t kept_count, fresh_count;
};

static inline struct page *page_at(const struct page_list *list, int64_t token)
{
    int64_t index = token / KEY_TILE;
    return index < list->kept_count ? list->kept[index] : list->fresh[index - list->kept_count];
}

#endif
