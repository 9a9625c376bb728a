#include "sketch_encode.h"

#include "core/kernels/catalogue.h"
#include "formats/int8.h"

#include <math.h>
#include <string.h>

/* Every backend uses these, and so makes the same sketch. */
static const struct row_ops *const ops = &row_ops_portable;

/* Gives the mean as it is stored. False if it is not finite. */
static bool store_mean(char *to, const struct rows *rows, float *mean)
{
    _Alignas(CACHE_LINE) float row[ATTN_MAX_HEAD_DIM];
    int width = rows->width;
    memset(mean, 0, sizeof *mean * (size_t)padded(width));
    for (int j = 0; j < KEY_TILE; j++) {
        ops->decode(row, rows, j);
        for (int d = 0; d < width; d++)
            mean[d] += row[d] * (1.0f / KEY_TILE);
    }
    bool finite = ops->store(to, ATTN_BF16, mean, 1, padded(width));
    ops->to_f32(mean, to, ATTN_BF16, width);
    return finite;
}

/* Codes what the mean leaves of key `j`, and returns its scale.
 *
 * For normal numbers, four even levels do best one deviation apart. The scale then keeps the key's
 * length. Scores so keep their spread, on which the sum of their exponentials depends. */
static float code_key(uint8_t *codes, const struct rows *keys, const float *mean,
                      const float *inverse_gains, int j)
{
    float rest[ATTN_MAX_HEAD_DIM];
    uint8_t coded[ATTN_MAX_HEAD_DIM];
    int width = keys->width, outer = 0;
    memset(rest, 0, sizeof *rest * (size_t)padded(width));
    ops->decode(rest, keys, j);
    memset(coded, 0, (size_t)padded(width));
    for (int d = 0; d < width; d++)
        rest[d] -= mean[d];
    if (inverse_gains)
        gains_apply(rest, inverse_gains, keys->transforms.layout);
    rotate(rest, width);
    float squares = dot_product(rest, rest, width), deviation = sqrtf(squares / (float)width);
    for (int d = 0; d < width; d++) {
        int code = (rest[d] > -deviation) + (rest[d] > 0) + (rest[d] > deviation);
        coded[d] = (uint8_t)(code << j / SKETCH_LANES * 2);
        outer += code == 0 || code == 3;
    }
    for (ptrdiff_t d = 0; d < width; d += 4) {
        uint8_t *word = codes + d * SKETCH_LANES + (ptrdiff_t)(j % SKETCH_LANES) * 4;
        for (int i = 0; i < 4; i++)
            word[i] |= coded[d + i];
    }
    return sqrtf(squares / (0.25f * (float)width + 2 * (float)outer));
}

void page_summarise(const struct page_layout *layout, const struct page *page, int64_t head,
                    enum side side)
{
    if (!layout->sketch)
        return;
    struct sketch_layout parts = sketch_layout_of(layout->width[KEYS], layout->width[VALUES]);
    struct rows rows = page_rows(layout, page, head, side, KEY_TILE);
    char *sketch = page_sketch(layout, page, head);
    _Alignas(CACHE_LINE) float mean[ATTN_MAX_HEAD_DIM], scales[KEY_TILE];
    bool finite = store_mean(sketch + parts.means[side], &rows, mean);
    if (side == KEYS) {
        memset(sketch, 0, (size_t)parts.scales);
        const uint32_t *gains = sketch_gains(rows.transforms);
        float inverse[ATTN_MAX_HEAD_DIM];
        if (gains)
            gains_unpack(inverse, gains, rows.transforms.layout);
        for (int d = 0; gains && d < rows.width; d++)
            inverse[d] = 1 / inverse[d];
        for (int j = 0; j < KEY_TILE; j++)
            scales[j] = code_key((uint8_t *)sketch, &rows, mean, gains ? inverse : NULL, j);
        finite &= ops->store(sketch + parts.scales, ATTN_BF16, scales, 1, KEY_TILE);
    }
    if (!finite)
        attn_store(sketch + parts.means[side], ATTN_BF16, 0, NAN);
}
