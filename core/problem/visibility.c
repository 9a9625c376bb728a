#include "visibility.h"

void visibility_init(struct visibility *visibility, const struct problem *problem,
                     const struct view *summary, const int64_t *batches, const struct row_id *ids,
                     int rows)
{
    visibility->problem = problem;
    visibility->summary_stride = summary->stride[3];
    visibility->rows = rows;
    visibility->bands = 0;
    struct band *band = NULL;
    for (int r = 0; r < rows; r++) {
        int64_t batch = batches[r], head = ids[r].head, index = ids[r].index;
        const char *cells = NULL, *blocks = NULL;
        visibility->span[r] = problem_span(problem, batch, index);
        if (problem->mask.data) {
            visibility->mask[r] = view_row(&problem->mask, batch, head, index);
            cells = view_row(summary, batch, head, index / CELL_ROWS);
        }
        if (problem->block_mask.data)
            blocks = view_row(&problem->block_mask, batch, head, index / problem->block_size);
        if (!band || band->summary != cells || band->blocks != blocks)
            band = &visibility->band[visibility->bands++];
        *band = (struct band){r + 1, cells, blocks};
    }
    struct span any = visibility->span[0], all = any;
    for (const struct span *span = visibility->span; span < visibility->span + rows; span++) {
        any = (struct span){min64(any.first, span->first), max64(any.end, span->end)};
        all = (struct span){max64(all.first, span->first), min64(all.end, span->end)};
    }
    visibility->any = any;
    visibility->all = all;
}

static unsigned cell_content(const struct visibility *visibility, const struct band *band,
                             int64_t first)
{
    return band->summary ? (uint8_t)band->summary[first / KEY_TILE * visibility->summary_stride]
                         : SOME_VISIBLE;
}

static uint64_t band_blocks(const struct visibility *visibility, const struct band *band,
                            int64_t first, int count)
{
    return band->blocks ? blocks_visible(visibility->problem, band->blocks, first, count)
                        : low_bits(count);
}

unsigned visibility_survey(const struct visibility *visibility, int64_t first)
{
    int count = visibility_keys(visibility, first);
    if (count <= 0 || first + count <= visibility->any.first)
        return SOME_HIDDEN;
    unsigned content =
        first < visibility->all.first || first + count > visibility->all.end ? SOME_HIDDEN : 0;
    for (const struct band *band = visibility->band; band < visibility->band + visibility->bands;
         band++) {
        uint64_t kept = band_blocks(visibility, band, first, count);
        if (kept)
            content |= cell_content(visibility, band, first);
        if (kept != low_bits(count))
            content |= SOME_HIDDEN;
    }
    return content;
}

void visibility_bits(const struct visibility *visibility, int64_t first, uint64_t visible[])
{
    int count = visibility_keys(visibility, first), r = 0;
    const char *last_row = NULL; /* heads and queries often share a row of the mask */
    uint64_t last_bits = 0;
    for (const struct band *band = visibility->band; band < visibility->band + visibility->bands;
         band++) {
        unsigned cell = cell_content(visibility, band, first);
        uint64_t kept = cell & SOME_VISIBLE ? band_blocks(visibility, band, first, count) : 0;
        for (; r < band->end; r++) {
            struct span span = visibility->span[r];
            visible[r] = kept & low_bits(span.end - first) & ~low_bits(span.first - first);
            if (!visible[r] || !(cell & SOME_HIDDEN))
                continue;
            if (visibility->mask[r] != last_row) {
                last_row = visibility->mask[r];
                last_bits = mask_visible(&visibility->problem->mask, last_row, first, count);
            }
            visible[r] &= last_bits;
        }
    }
}
