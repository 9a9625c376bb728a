#include "page_image.h"

#include "key_encoder.h"
#include "sketch_encode.h"

#include <string.h>

enum { MOST_SPANS = 6 };

struct span_list {
    int count;
    struct {
        ptrdiff_t offset, bytes;
    } at[MOST_SPANS];
};

static void add_span(struct span_list *spans, ptrdiff_t offset, ptrdiff_t bytes)
{
    spans->at[spans->count].offset = offset;
    spans->at[spans->count++].bytes = bytes;
}

/* The parts of each head that hold the slots. The transforms come first, and whole, since any slot
 * may add one. But a single centre is chosen with the first slot, and others only add a bit. */
static struct span_list spans_of(const struct page_layout *layout, struct slots slots)
{
    struct span_list spans = {0};
    ptrdiff_t count = slots.end - slots.first, scale_bytes = sizeof(uint16_t);
    if (layout->transforms)
        add_span(&spans, layout->transforms,
                 (ptrdiff_t)(slots.first && !layout->transform_layout.gains
                                 ? sizeof(uint64_t)
                                 : transforms_bytes(&layout->transform_layout)));
    for (int side = KEYS; side < layout->sides; side++) {
        add_span(&spans, layout->rows[side] + slots.first * layout->row_bytes[side],
                 count * layout->row_bytes[side]);
        if (layout->scales[side])
            add_span(&spans, layout->scales[side] + slots.first * scale_bytes, count * scale_bytes);
    }
    return spans;
}

void page_image(const struct page_layout *layout, const struct page *page, int tokens, char *image)
{
    struct span_list spans = spans_of(layout, (struct slots){0, tokens});
    if (layout->sketch && tokens == KEY_TILE)
        add_span(&spans, layout->sketch, layout->head_bytes - layout->sketch);
    memset(image, 0, page_bytes(layout));
    for (ptrdiff_t head = 0; head < (ptrdiff_t)page_bytes(layout); head += layout->head_bytes) {
        for (int i = 0; i < spans.count; i++)
            memcpy(image + head + spans.at[i].offset, page->data + head + spans.at[i].offset,
                   (size_t)spans.at[i].bytes);
        if (layout->transforms)
            transforms_truncate(image + head + layout->transforms, &layout->transform_layout,
                                tokens);
    }
}

size_t packed_bytes(const struct page_layout *layout, struct slots slots)
{
    struct span_list spans = spans_of(layout, slots);
    ptrdiff_t bytes = 0;
    for (int i = 0; i < spans.count; i++)
        bytes += spans.at[i].bytes;
    return (size_t)(layout->heads * bytes);
}

void page_pack(const struct page_layout *layout, const struct page *page, struct slots slots,
               char *packed)
{
    struct span_list spans = spans_of(layout, slots);
    for (int64_t head = 0; head < layout->heads; head++) {
        char *transforms = packed;
        for (int i = 0; i < spans.count; i++)
            packed = mempcpy(packed, page->data + head * layout->head_bytes + spans.at[i].offset,
                             (size_t)spans.at[i].bytes);
        if (layout->transforms)
            transforms_truncate(transforms, &layout->transform_layout, slots.end);
    }
}

void page_unpack(const struct page_layout *layout, const struct page *page, struct slots slots,
                 const char *packed)
{
    struct span_list spans = spans_of(layout, slots);
    for (int64_t head = 0; head < layout->heads; head++) {
        for (int i = 0; i < spans.count; packed += spans.at[i++].bytes)
            memcpy(page->data + head * layout->head_bytes + spans.at[i].offset, packed,
                   (size_t)spans.at[i].bytes);
        for (enum side side = KEYS; slots.end == KEY_TILE && side <= VALUES; side++)
            page_summarise(layout, page, head, side);
    }
}
