/* The layout of a page: KEY_TILE tokens of one layer, so that a key tile never spans two.
 *
 * For each head it holds the keys' rows, then the values', in the order that a kernel reads them.
 * A quantised format follows these with a bf16 scale for each key row, and one for each value row.
 * Then come the keys' centre and the sketch, if the cache keeps them. With value_from_key, the
 * values' rows and scales are the keys'. Data folders hold whole pages, so this must never change.
 */
#ifndef ATTN_PAGING_H
#define ATTN_PAGING_H

#include "core/kernels/sketch.h"
#include "design.h"
#include "store.h"

struct paging {
    const struct kv_format *format;
    int sides;    /* that are stored: 1 with value_from_key */
    bool rotated; /* keys, and so queries too */
    int width[2]; /* by side */
    ptrdiff_t row_bytes[2];
    ptrdiff_t rows[2], scales[2], centre,
        sketch; /* offsets within a head; the last three may be 0 for none */
    ptrdiff_t head_bytes;
    int64_t heads;
};

static inline size_t centre_bytes(const struct paging *paging)
{
    return sizeof(struct centre) + sizeof(uint16_t) * (size_t)padded(paging->width[KEYS]);
}

/* Wide pages go by the centre and the sketch of the pages that they double. */
static inline struct paging paging_of(const struct cache_design *design, int64_t layer, bool wide)
{
    const int64_t *sizes = design->sizes[layer];
    struct paging paging = {wide ? design->format->wide : design->format,
                            design->value_from_key ? 1 : 2,
                            design->format->quantised && !design->value_from_key,
                            {(int)sizes[SIZE_HEAD_DIM], (int)sizes[SIZE_VALUE_DIM]},
                            .heads = sizes[SIZE_KV_HEADS]};
    ptrdiff_t bytes = 0;
    for (int side = KEYS; side < paging.sides; side++) {
        paging.row_bytes[VALUES] = paging.row_bytes[side] =
            row_bytes(paging.format->dtype, paging.width[side]);
        paging.rows[side] = bytes;
        bytes += KEY_TILE * paging.row_bytes[side];
    }
    for (int side = KEYS; side < paging.sides && paging.format->quantised; side++) {
        paging.scales[VALUES] = paging.scales[side] = bytes;
        bytes += KEY_TILE * sizeof(uint16_t);
    }
    if (design->center_keys && !wide) {
        paging.centre = bytes;
        bytes += round_up((int64_t)centre_bytes(&paging), CACHE_LINE);
    }
    if (design->sketch && !wide) {
        paging.sketch = bytes;
        bytes += sketch_layout_of(paging.width[KEYS], paging.width[VALUES]).bytes;
    }
    paging.head_bytes = bytes;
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

/* NULL unless the format is quantised. */
static inline uint16_t *page_scales(const struct paging *paging, const struct page *page,
                                    int64_t head, enum side side)
{
    return paging->format->quantised
               ? (uint16_t *)(page->data + head * paging->head_bytes + paging->scales[side])
               : NULL;
}

/* NULL unless keys are centred. */
static inline struct centre *page_centre(const struct paging *paging, const struct page *page,
                                         int64_t head)
{
    return paging->centre ? (void *)(page->data + head * paging->head_bytes + paging->centre)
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
                         page_scales(paging, page, head, side),
                         side == KEYS ? page_centre(paging, page, head) : NULL};
}

/* The pages of one layer of a sequence as a request sees them: those that it keeps from the stored
 * history, then those that it has written and not yet committed. Any may be NULL. */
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
