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

/* The parts of each head that hold the slots' rows and scales. */
static struct span_list spans_of(const struct page_layout *layout, struct slots slots)
{
    struct span_list spans = {0};
    ptrdiff_t count = slots.end - slots.first, scale_bytes = sizeof(uint16_t);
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
    if (layout->transforms)
        add_span(&spans, layout->transforms,
                 (ptrdiff_t)transforms_bytes(&layout->transform_layout));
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

/* ---- The packed form ---- */

/* A head's transforms, in which the centres and the gains are numbered through. */
struct transform_list {
    const struct transform_layout *layout;
    uint64_t *keys;
    int count;
};

static struct transform_list list_of(const struct page_layout *layout, void *transforms)
{
    const struct transform_layout *of = &layout->transform_layout;
    return (struct transform_list){of, transforms, of->centres + of->gains};
}

static size_t size_of(struct transform_list list, int i)
{
    return i < list.layout->centres ? centre_bytes(list.layout) : gains_bytes(list.layout);
}

static char *start_of(struct transform_list list, int i)
{
    char *start = (char *)(list.keys + list.count);
    while (i--)
        start += size_of(list, i);
    return start;
}

static char *pack_transforms(const struct page_layout *layout, const char *head, struct slots slots,
                             char *packed)
{
    uint64_t copy[(MOST_CENTRES + MOST_GAINS) *
                  (1 + ATTN_MAX_HEAD_DIM * sizeof(uint16_t) / sizeof(uint64_t))];
    struct transform_list list = list_of(layout, copy);
    memcpy(copy, head + layout->transforms, transforms_bytes(list.layout));
    transforms_truncate(copy, list.layout, slots.end);
    char *follow = packed, *users = packed + 1;
    memset(packed, 0, 1 + (size_t)(slots.end - slots.first));
    packed += 1 + slots.end - slots.first;
    for (int i = 0; i < list.count; i++) {
        const char *transform = start_of(list, i);
        for (int slot = slots.first; slot < slots.end; slot++)
            users[slot - slots.first] |= (char)((list.keys[i] >> slot & 1) << i);
        bool is_zero = !*transform && memcmp(transform, transform + 1, size_of(list, i) - 1) == 0;
        if (is_zero || list.keys[i] & low_bits(slots.first))
            continue;
        *follow |= (char)(1 << i);
        packed = mempcpy(packed, transform, size_of(list, i));
    }
    return packed;
}

static const char *unpack_transforms(const struct page_layout *layout, char *head,
                                     struct slots slots, const char *packed)
{
    struct transform_list list = list_of(layout, head + layout->transforms);
    const char *follow = packed, *users = packed + 1;
    packed += 1 + slots.end - slots.first;
    if (slots.first == 0)
        memset(list.keys, 0, transforms_bytes(list.layout));
    for (int i = 0; i < list.count; i++) {
        for (int slot = slots.first; slot < slots.end; slot++)
            list.keys[i] |= (uint64_t)(users[slot - slots.first] >> i & 1) << slot;
        if (*follow >> i & 1) {
            memcpy(start_of(list, i), packed, size_of(list, i));
            packed += size_of(list, i);
        }
    }
    return packed;
}

size_t least_packed_bytes(const struct page_layout *layout, struct slots slots)
{
    struct span_list spans = spans_of(layout, slots);
    ptrdiff_t bytes = layout->transforms ? 1 + slots.end - slots.first : 0;
    for (int i = 0; i < spans.count; i++)
        bytes += spans.at[i].bytes;
    return (size_t)(layout->heads * bytes);
}

size_t most_packed_bytes(const struct page_layout *layout, struct slots slots)
{
    return least_packed_bytes(layout, slots) +
           (layout->transforms ? (size_t)layout->heads * transforms_bytes(&layout->transform_layout)
                               : 0);
}

size_t packed_bytes(const struct page_layout *layout, struct slots slots, const char *packed,
                    size_t size)
{
    struct transform_list list = list_of(layout, NULL);
    size_t bytes = 0, least = least_packed_bytes(layout, slots) / (size_t)layout->heads;
    for (int64_t head = 0; head < layout->heads; head++) {
        int follow = layout->transforms && bytes < size ? packed[bytes] : 0;
        bytes += least;
        for (int i = 0; i < list.count; i++)
            bytes += follow >> i & 1 ? size_of(list, i) : 0;
    }
    return bytes;
}

char *page_pack(const struct page_layout *layout, const struct page *page, struct slots slots,
                char *packed)
{
    struct span_list spans = spans_of(layout, slots);
    for (const char *head = page->data; head < page->data + page_bytes(layout);
         head += layout->head_bytes) {
        if (layout->transforms)
            packed = pack_transforms(layout, head, slots, packed);
        for (int i = 0; i < spans.count; i++)
            packed = mempcpy(packed, head + spans.at[i].offset, (size_t)spans.at[i].bytes);
    }
    return packed;
}

void page_unpack(const struct page_layout *layout, const struct page *page, struct slots slots,
                 const char *packed)
{
    struct span_list spans = spans_of(layout, slots);
    for (int64_t head = 0; head < layout->heads; head++) {
        char *data = page->data + head * layout->head_bytes;
        if (layout->transforms)
            packed = unpack_transforms(layout, data, slots, packed);
        for (int i = 0; i < spans.count; packed += spans.at[i++].bytes)
            memcpy(data + spans.at[i].offset, packed, (size_t)spans.at[i].bytes);
        for (enum side side = KEYS; slots.end == KEY_TILE && side <= VALUES; side++)
            page_summarise(layout, page, head, side);
    }
}
