#include "mask.h"

#include <stdlib.h>
#include <string.h>

/* Bit j is set if element j, less the bits of `ignore`, differs from `pattern`. With constant
 * `size` and `count` the first loop vectorises. */
static inline __attribute__((always_inline)) uint64_t
differing(const char *elements, size_t size, int count, uint64_t pattern, uint64_t ignore)
{
    uint8_t flags[KEY_TILE] = {0};
    for (int j = 0; j < count; j++) {
        const char *element = elements + (size_t)j * size;
        uint64_t u64;
        uint32_t u32;
        uint16_t u16;
        if (size == 8) {
            memcpy(&u64, element, 8);
            flags[j] = (u64 & ~ignore) != pattern;
        } else if (size == 4) {
            memcpy(&u32, element, 4);
            flags[j] = (u32 & (uint32_t)~ignore) != (uint32_t)pattern;
        } else if (size == 2) {
            memcpy(&u16, element, 2);
            flags[j] = (uint16_t)(u16 & ~ignore) != (uint16_t)pattern;
        } else {
            flags[j] = *element != 0;
        }
    }
    uint64_t bits = 0;
    for (int j = 0; j < KEY_TILE; j += 8) {
        uint64_t eight;
        memcpy(&eight, flags + j, 8);
        bits |= (eight * UINT64_C(0x0102040810204080)) >> 56 << j; /* gathers each byte's bit 0 */
    }
    return bits;
}

static uint64_t compare(const struct view *mask, const char *row, int64_t first, int count,
                        uint64_t pattern, uint64_t ignore)
{
    const char *elements = row + first * mask->stride[3];
    switch (count == KEY_TILE ? mask->stride[3] : 0) {
    case 1: return differing(elements, 1, KEY_TILE, pattern, ignore);
    case 2: return differing(elements, 2, KEY_TILE, pattern, ignore);
    case 4: return differing(elements, 4, KEY_TILE, pattern, ignore);
    case 8: return differing(elements, 8, KEY_TILE, pattern, ignore);
    default: break;
    }
    size_t size = attn_dtype_size(mask->dtype);
    if (mask->stride[3] == 0)
        return differing(elements, size, 1, pattern, ignore) ? low_bits(count) : 0;
    return differing(elements, size, count, pattern, ignore);
}

uint64_t mask_visible(const struct view *mask, const char *row, int64_t first, int count)
{
    /* The bits of the value that hides: minus infinity, or zero. */
    static const uint64_t hiding[ATTN_I8 + 1] = {[ATTN_F64] = UINT64_C(0xfff0000000000000),
                                                 [ATTN_F32] = 0xff800000,
                                                 [ATTN_F16] = 0xfc00,
                                                 [ATTN_BF16] = 0xff80};
    return compare(mask, row, first, count, hiding[mask->dtype], 0);
}

static uint64_t mask_nonzero(const struct view *mask, const char *row, int64_t first, int count)
{
    uint64_t sign = UINT64_C(1) << (8 * attn_dtype_size(mask->dtype) - 1);
    return compare(mask, row, first, count, 0, sign);
}

void mask_bias(const struct view *mask, const char *row, int64_t first, int count,
               const struct row_ops *ops, float *bias)
{
    int stored = mask->stride[3] ? count : 1;
    ops->to_f32(bias, row + first * mask->stride[3], mask->dtype, stored);
    for (int j = stored; j < count; j++)
        bias[j] = bias[0];
}

uint64_t blocks_visible(const struct problem *problem, const char *row, int64_t first, int count)
{
    int64_t size = problem->block_size;
    uint64_t bits = 0;
    for (int64_t block = first / size; block * size < first + count; block++)
        if (block_kept(&problem->block_mask, row, block))
            bits |= low_bits((block + 1) * size - first) & ~low_bits(block * size - first);
    return bits & low_bits(count);
}

struct survey {
    const struct view *mask;
    int64_t batch, heads, rows, keys; /* the mask's own, so 1 where it is broadcast */
    int64_t bands, columns;           /* of cells */
    uint8_t *cells;
};

/* One task: a band of CELL_ROWS rows. */
static void summarise_band(void *context, int64_t task, struct worker *worker)
{
    (void)worker;
    const struct survey *survey = context;
    const struct view *mask = survey->mask;
    int64_t band = task % survey->bands, plane = task / survey->bands;
    bool additive = attn_dtype_is_float(mask->dtype);
    uint8_t *cells = memset(survey->cells + task * survey->columns, 0, (size_t)survey->columns);
    for (int64_t i = band * CELL_ROWS; i < min64((band + 1) * CELL_ROWS, survey->rows); i++) {
        const char *row = view_row(mask, plane / survey->heads, plane % survey->heads, i);
        for (int64_t column = 0; column < survey->columns; column++) {
            int64_t first = column * KEY_TILE;
            int count = (int)min64(survey->keys - first, KEY_TILE);
            uint64_t visible = mask_visible(mask, row, first, count);
            cells[column] |=
                (visible ? SOME_VISIBLE : 0) | (visible != low_bits(count) ? SOME_HIDDEN : 0);
            if (additive && visible && !(cells[column] & SOME_BIASED) &&
                (visible & mask_nonzero(mask, row, first, count)))
                cells[column] |= SOME_BIASED;
        }
    }
}

static struct survey survey_of(const struct problem *problem)
{
    const struct view *mask = &problem->mask;
    struct survey survey = {.mask = mask,
                            .batch = mask->stride[0] ? problem->batch : 1,
                            .heads = mask->stride[1] ? problem->q_heads : 1,
                            .rows = mask->stride[2] ? problem->q_rows : 1,
                            .keys = mask->stride[3] ? problem->kv_rows : 1};
    survey.bands = ceil_div(survey.rows, CELL_ROWS);
    survey.columns = ceil_div(survey.keys, KEY_TILE);
    return survey;
}

size_t mask_summary_bytes(const struct problem *problem)
{
    struct survey survey = survey_of(problem);
    return (size_t)(survey.batch * survey.heads * survey.bands * survey.columns);
}

attn_status mask_summarise_into(const struct problem *problem, struct pool *pool,
                                struct control *control, uint8_t *cells, struct view *summary)
{
    struct survey survey = survey_of(problem);
    survey.cells = cells;
    *summary = view_of(
        &(attn_tensor){
            cells, ATTN_U8, 4, {survey.batch, survey.heads, survey.bands, survey.columns}},
        ATTN_BHLD);
    int64_t planes = survey.batch * survey.heads;
    double cost_ns = 8.0 * (double)(planes * survey.rows * survey.columns);
    return pool_run(pool, &(struct job){summarise_band, &survey, planes * survey.bands, cost_ns},
                    control);
}

attn_status mask_summarise(const struct problem *problem, struct pool *pool,
                           struct control *control, struct view *summary)
{
    *summary = (struct view){0};
    if (!problem->mask.data)
        return ATTN_OK;
    uint8_t *cells = malloc(mask_summary_bytes(problem));
    return cells ? mask_summarise_into(problem, pool, control, cells, summary) : ATTN_NO_MEMORY;
}
