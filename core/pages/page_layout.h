/* The layout of a page: KEY_TILE tokens of one layer, so that a key tile never spans two.
 *
 * For each head it holds the keys' rows, then the values', in the order that a kernel reads them.
 * A scaled format follows these with a bf16 scale for each key row, and one for each value row.
 * Then come the keys' transforms and the sketch, if the cache keeps them. With value_from_key, the
 * values' rows and scales are the keys'. Data directories hold whole pages, so this must never
 * change.
 */
#ifndef ATTN_PAGE_LAYOUT_H
#define ATTN_PAGE_LAYOUT_H

#include "cache_config.h"
#include "core/kernels/sketch.h"
#include "page_pool.h"

struct page_layout {
    const struct kv_format *format;
    int sides;    /* that are stored: 1 with value_from_key */
    bool rotated; /* keys, and so queries too */
    int width[2]; /* by side */
    ptrdiff_t row_bytes[2];
    /* Offsets within a head. The last three are 0 for none. */
    ptrdiff_t rows[2], scales[2], transforms, sketch;
    struct transform_layout transform_layout;
    ptrdiff_t head_bytes;
    int64_t heads;
};

/* A latent's gains must span its channels' sizes, and a rotated key's only their square roots. */
static inline struct transform_layout transform_layout_of(const struct cache_config *config,
                                                          int64_t layer)
{
    return (struct transform_layout){.centres =
                                         config->adaptive ? MOST_CENTRES : config->center_keys,
                                     .gains = config->adaptive ? MOST_GAINS : 0,
                                     .gain_bits = config->value_from_key ? 4 : 3,
                                     .width = (int)config->sizes[layer][SIZE_HEAD_DIM],
                                     .rotated = !config->value_from_key,
                                     .of_values = config->value_from_key};
}

/* Residual pages go by the transforms and the sketch of the pages that they copy. */
static inline struct page_layout page_layout_of(const struct cache_config *config, int64_t layer,
                                                bool residual)
{
    const int64_t *sizes = config->sizes[layer];
    struct page_layout layout = {residual ? config->format->residual : config->format,
                                 config->value_from_key ? 1 : 2,
                                 config->format->quantised && !config->value_from_key,
                                 {(int)sizes[SIZE_HEAD_DIM], (int)sizes[SIZE_VALUE_DIM]},
                                 .transform_layout = transform_layout_of(config, layer),
                                 .heads = sizes[SIZE_KV_HEADS]};
    ptrdiff_t bytes = 0;
    for (int side = KEYS; side < layout.sides; side++) {
        layout.row_bytes[VALUES] = layout.row_bytes[side] =
            row_bytes(layout.format->dtype, layout.width[side]);
        layout.rows[side] = bytes;
        bytes += KEY_TILE * layout.row_bytes[side];
    }
    for (int side = KEYS; side < layout.sides && row_format_of(layout.format->dtype).scaled;
         side++) {
        layout.scales[VALUES] = layout.scales[side] = bytes;
        bytes += KEY_TILE * sizeof(uint16_t);
    }
    if (layout.transform_layout.centres && !residual) {
        layout.transforms = bytes;
        bytes += round_up((int64_t)transforms_bytes(&layout.transform_layout), CACHE_LINE);
    }
    if (config->sketch && !residual) {
        layout.sketch = bytes;
        bytes += sketch_layout_of(layout.width[KEYS], layout.width[VALUES]).bytes;
    }
    layout.head_bytes = bytes;
    return layout;
}

static inline size_t page_bytes(const struct page_layout *layout)
{
    return (size_t)(layout->heads * layout->head_bytes);
}

static inline char *page_row(const struct page_layout *layout, const struct page *page,
                             int64_t head, enum side side, int64_t slot)
{
    return page->data + head * layout->head_bytes + layout->rows[side] +
           slot * layout->row_bytes[side];
}

/* NULL unless the format is scaled. */
static inline uint16_t *page_scales(const struct page_layout *layout, const struct page *page,
                                    int64_t head, enum side side)
{
    return layout->scales[side]
               ? (uint16_t *)(page->data + head * layout->head_bytes + layout->scales[side])
               : NULL;
}

static inline struct key_transforms page_transforms(const struct page_layout *layout,
                                                    const struct page *page, int64_t head,
                                                    enum side side)
{
    if (!layout->transforms || (side == VALUES && layout->sides > 1))
        return (struct key_transforms){0};
    return (struct key_transforms){
        &layout->transform_layout,
        (uint64_t *)(page->data + head * layout->head_bytes + layout->transforms)};
}

static inline char *page_sketch(const struct page_layout *layout, const struct page *page,
                                int64_t head)
{
    return page->data + head * layout->head_bytes + layout->sketch;
}

static inline struct rows page_rows(const struct page_layout *layout, const struct page *page,
                                    int64_t head, enum side side, int count)
{
    return (struct rows){page_row(layout, page, head, side, 0),
                         layout->row_bytes[side],
                         layout->format->dtype,
                         count,
                         layout->width[side],
                         page_scales(layout, page, head, side),
                         page_transforms(layout, page, head, side)};
}

/* The pages of one layer of a sequence as a request sees them: those that it keeps from the stored
 * page table, then those that it has written and not yet committed. Any may be NULL. */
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

/* A page's header is a cache miss, and its rows cannot be prefetched until that has come. */
static inline void prefetch_page_header(const struct page_list *list, int64_t token)
{
    enum { PAGES_AHEAD = 4 };
    int64_t index = token / KEY_TILE + PAGES_AHEAD;
    if (index < list->kept_count && list->kept[index])
        __builtin_prefetch(&list->kept[index]->data);
}

#endif
