#include "sight.h"

void sight_init(struct sight *sight, const struct problem *problem, const struct view *summary,
                int64_t batch, const struct row_id *ids, int rows)
{
    sight->problem = problem;
    sight->summary_stride = summary->stride[3];
    sight->rows = rows;
    sight->bands = 0;
    struct band *band = NULL;
    for (int r = 0; r < rows; r++) {
        int64_t head = ids[r].head, index = ids[r].index;
        const char *cells = NULL, *blocks = NULL;
        sight->span[r] = problem_span(problem, batch, index);
        if (problem->mask.data) {
            sight->mask[r] = view_row(&problem->mask, batch, head, index);
            cells = view_row(summary, batch, head, index / CELL_ROWS);
        }
        if (problem->block_mask.data)
            blocks = view_row(&problem->block_mask, batch, head, index / problem->block_size);
        if (!band || band->summary != cells || band->blocks != blocks)
            band = &sight->band[sight->bands++];
        *band = (struct band){r + 1, cells, blocks};
    }
    /* Rows come in order of position. */
    sight->any = (struct span){sight->span[0].first, sight->span[rows - 1].end};
    sight->all = (struct span){sight->span[rows - 1].first, sight->span[0].end};
}

static unsigned cell_content(const struct sight *sight, const struct band *band, int64_t first)
{
    return band->summary ? (uint8_t)band->summary[first / KEY_TILE * sight->summary_stride]
                         : SOME_VISIBLE;
}

static uint64_t band_blocks(const struct sight *sight, const struct band *band, int64_t first,
                            int count)
{
    return band->blocks ? blocks_visible(sight->problem, band->blocks, first, count)
                        : low_bits(count);
}

unsigned sight_survey(const struct sight *sight, int64_t first)
{
    int count = sight_keys(sight, first);
    if (count <= 0 || first + count <= sight->any.first)
        return SOME_HIDDEN;
    unsigned content = first < sight->all.first || first + count > sight->all.end ? SOME_HIDDEN : 0;
    for (const struct band *band = sight->band; band < sight->band + sight->bands; band++) {
        uint64_t kept = band_blocks(sight, band, first, count);
        if (kept)
            content |= cell_content(sight, band, first);
        if (kept != low_bits(count))
            content |= SOME_HIDDEN;
    }
    return content;
}

void sight_visible(const struct sight *sight, int64_t first, uint64_t visible[])
{
    int count = sight_keys(sight, first), r = 0;
    const char *last_row = NULL; /* heads and queries often share a row of the mask */
    uint64_t last_bits = 0;
    for (const struct band *band = sight->band; band < sight->band + sight->bands; band++) {
        unsigned cell = cell_content(sight, band, first);
        uint64_t kept = cell & SOME_VISIBLE ? band_blocks(sight, band, first, count) : 0;
        for (; r < band->end; r++) {
            struct span span = sight->span[r];
            visible[r] = kept & low_bits(span.end - first) & ~low_bits(span.first - first);
            if (!visible[r] || !(cell & SOME_HIDDEN))
                continue;
            if (sight->mask[r] != last_row) {
                last_row = sight->mask[r];
                last_bits = mask_visible(&sight->problem->mask, last_row, first, count);
            }
            visible[r] &= last_bits;
        }
    }
}
