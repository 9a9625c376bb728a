/* The kernels that read sketches. Include an instruction set's header first, and define:
 *
 *   add_dots(sum, codes, query)   adds the products of each lane's four bytes to `sum`, in any
 *                                 form that holds RUN_WORDS such steps
 *   total_dots(sum)               that form as one whole number in each lane */
#ifndef ATTN_SKETCH_KERNELS_H
#define ATTN_SKETCH_KERNELS_H

#include "core/kernels/sketch.h"
#include "rows.h"

enum {
    TILE_VECTORS = KEY_TILE / LANES,
    WORD_VECTORS = SKETCH_LANES / LANES,
    BLOCK_ROWS = 4,
    RUN_WORDS = 32,
    GUESS_SCALE = 1 << 15, /* moves weights of up to 1 to the top of f16's range */
};

typedef vec tile_scores[TILE_VECTORS];

INLINE vec load_bf16_vector(const void *from, ptrdiff_t index)
{
    return vec_load_bf16((const uint16_t *)from + index * LANES);
}

/* Of the four pairs of bits in a byte, how many a pass takes to fill half the registers. */
INLINE int pass_pairs(int count)
{
    return count * CODES_PER_BYTE <= REGISTERS / 2 ? CODES_PER_BYTE : CODES_PER_BYTE / 2;
}

/* Adds the products of one run of words, for one vector of the lanes and for the pairs from `low`
 * on. All passes together prefetch the codes at `next`, each as many bytes for each word. */
INLINE void multiply_codes(int count, const struct scan_row *rows, const uvec *codes, int first,
                           int end, int part, int low, tile_scores scores[], const char **next,
                           enum reach reach)
{
    int pairs = pass_pairs(count);
    uvec sums[BLOCK_ROWS][CODES_PER_BYTE] = {0};
    NO_UNROLL
    for (ptrdiff_t word = first; word < end; word++) {
        uvec packed = codes[word * WORD_VECTORS + part], unpacked[CODES_PER_BYTE];
        prefetch_line((uintptr_t)*next, reach);
        *next += sizeof(uvec) * (size_t)pairs / CODES_PER_BYTE;
        UNROLL
        for (int i = 0; i < pairs; i++)
            unpacked[i] = packed >> 2 * (low + i) & 0x03030303;
        UNROLL
        for (int r = 0; r < count; r++) {
            uint32_t query;
            memcpy(&query, rows[r].rotated + 4 * word, sizeof query);
            UNROLL
            for (int i = 0; i < pairs; i++)
                sums[r][i] = add_dots(sums[r][i], unpacked[i], (uvec){0} + query);
        }
    }
    UNROLL
    for (int r = 0; r < count; r++) {
        UNROLL
        for (int i = 0; i < pairs; i++) {
            vec *score = &scores[r][(low + i) * WORD_VECTORS + part];
            *score = __builtin_convertvector(total_dots(sums[r][i]), vec) +
                     (first ? *score : vec_splat(-rows[r].middle));
        }
    }
}

/* The products of up to four queries with one row, which is padded with zeros. */
INLINE quad multiply_row(attn_dtype dtype, int count, const struct scan_row *rows, bool gained,
                         const void *row, int width)
{
    vec sums[4] = {0};
    for (ptrdiff_t i = 0; i < width; i += LANES) {
        vec x = vec_load(dtype, (const char *)row + i * size_of(dtype));
        UNROLL
        for (int r = 0; r < count; r++)
            sums[r] = vec_fma(vec_load(ATTN_F32, (gained ? rows[r].gained : rows[r].query) + i), x,
                              sums[r]);
    }
    return vec_sum4(sums[0], sums[1], sums[2], sums[3]);
}

INLINE vec logits_of(const struct scan *scan, vec scores)
{
    scores *= scan->scale;
    if (scan->softcap != 0)
        scores = vec_tanh(scores / scan->softcap) * scan->softcap;
    return scores;
}

/* Turns logits into weights, and adds them to the row's sums. */
INLINE void absorb(struct scan_row *row, tile_scores logits)
{
    vec max = vec_splat(row->max), peak = logits[0], sum = *(vec *)row->sums,
        squares = *(vec *)row->squares;
    UNROLL
    for (int v = 1; v < TILE_VECTORS; v++)
        peak = vec_max(logits[v], peak);
    if (vec_reaches(peak, max)) {
        vec raised = vec_largest(vec_max(peak, max)), decay = vec_decay(max, raised, 1);
        sum *= decay;
        squares *= decay * decay;
        max = raised;
        row->max = max[0];
    }
    UNROLL
    for (int v = 0; v < TILE_VECTORS; v += 4)
        vec_weights(logits + v, 4, max, 1, COARSE_DEGREE);
    UNROLL
    for (int v = 0; v < TILE_VECTORS; v++) {
        sum += logits[v];
        squares = vec_fma(logits[v], logits[v], squares);
    }
    *(vec *)row->sums = sum;
    *(vec *)row->squares = squares;
}

INLINE void store_weights(char *guess, ptrdiff_t row, const tile_scores weights)
{
    UNROLL
    for (ptrdiff_t v = 0; v < TILE_VECTORS; v++)
        vec_store_f16((uint16_t *)guess + row * KEY_TILE + v * LANES,
                      weights[v] * (float)GUESS_SCALE);
}

INLINE vec load_weights(const char *guess, ptrdiff_t row, ptrdiff_t v)
{
    return vec_load_f16((const uint16_t *)guess + row * KEY_TILE + v * LANES);
}

INLINE void guess_block(int count, const struct scan *scan, ptrdiff_t first_row, const char *sketch,
                        const char *next, char *guess)
{
    struct scan_row *rows = scan->rows + first_row;
    enum reach reach = scan->reach;
    const struct sketch_layout *layout = &scan->layout;
    tile_scores scores[BLOCK_ROWS];
    int first = 0;
    do {
        int end = (int)min64(first + RUN_WORDS, layout->words);
        NO_UNROLL
        for (int part = 0; part < WORD_VECTORS; part++) {
            const uvec *codes = (const uvec *)sketch;
            multiply_codes(count, rows, codes, first, end, part, 0, scores, &next, reach);
            if (pass_pairs(count) < CODES_PER_BYTE)
                multiply_codes(count, rows, codes, first, end, part, pass_pairs(count), scores,
                               &next, reach);
        }
        first = end;
    } while (first < layout->words);
    quad means =
        multiply_row(ATTN_BF16, count, rows, false, sketch + layout->means[0], layout->widths[0]);
    ptrdiff_t share = ceil_div(layout->bytes - layout->scales, count);
    for (int r = 0; r < count; r++) {
        for (ptrdiff_t at = 0; at < share; at += CACHE_LINE)
            prefetch_line((uintptr_t)(next + r * share + at), reach);
        UNROLL
        for (int v = 0; v < TILE_VECTORS; v++) {
            vec scales = load_bf16_vector(sketch + layout->scales, v) * rows[r].unit;
            scores[r][v] = logits_of(scan, vec_fma(scores[r][v], scales, vec_splat(means[r])));
        }
        absorb(&rows[r], scores[r]);
        ((float *)(guess + scan->guess_layout.maxes))[first_row + r] = rows[r].max;
        store_weights(guess, first_row + r, scores[r]);
    }
}

static void sketch_guess(const struct scan *scan, const char *sketch, const char *next, char *guess)
{
    for (int r = 0, left; (left = scan->count - r) > 0; r += BLOCK_ROWS)
        left >= BLOCK_ROWS ? guess_block(BLOCK_ROWS, scan, r, sketch, next, guess)
        : left == 1        ? guess_block(1, scan, r, sketch, next, guess)
        : left == 2        ? guess_block(2, scan, r, sketch, next, guess)
                           : guess_block(3, scan, r, sketch, next, guess);
    const struct guess_layout *layout = &scan->guess_layout;
    for (ptrdiff_t at = 0; at < layout->maxes - layout->mean; at += sizeof(vec))
        memcpy(guess + layout->mean + at, sketch + scan->layout.means[1] + at, sizeof(vec));
}

static void sketch_weigh(const struct scan *scan, const struct rows *keys,
                         const struct key_group *group, const uint64_t visible[])
{
    _Alignas(CACHE_LINE) float key[ATTN_MAX_HEAD_DIM];
    for (int first = 0; first < scan->count; first += 4) {
        struct scan_row *rows = scan->rows + first;
        tile_scores scores[4] = {0};
        for (const struct centre *centre = group->centres;
             centre < group->centres + group->centre_count; centre++) {
            quad products = multiply_row(ATTN_BF16, 4, rows, false, centre->elements, keys->width);
            for (uint64_t left = centre->keys; left; left &= left - 1)
                for (int r = 0; r < 4; r++)
                    ((float *)scores[r])[__builtin_ctzll(left)] = products[r];
        }
        for (uint64_t left = group->keys; left; left &= left - 1) {
            int j = __builtin_ctzll(left);
            BY_STORED_DTYPE(keys->dtype, dequantise_as, key, keys, j);
            quad products = multiply_row(ATTN_F32, 4, rows, true, key, keys->width);
            UNROLL
            for (int r = 0; r < 4; r++)
                ((float *)scores[r])[j] += products[r];
        }
        for (int r = 0; r < 4 && first + r < scan->count; r++) {
            for (int v = 0; v < TILE_VECTORS; v++)
                scores[r][v] = vec_keep(
                    logits_of(scan, scores[r][v]),
                    (uvec){0} + (uint32_t)((visible[first + r] & group->keys) >> v * LANES),
                    ((uvec){0} + 1) << lane_numbers());
            absorb(&rows[r], scores[r]);
        }
    }
}

INLINE uint64_t choose_for_row(struct scanner_row *row, const char *guess, ptrdiff_t r, float max)
{
    if (row->known_max != max) {
        row->known_max = max;
        row->factor = expf(max - row->max) / GUESS_SCALE;
    }
    uint64_t chosen = 0;
    UNROLL
    for (int v = 0; v < TILE_VECTORS; v++)
        chosen |=
            (uint64_t)vec_reaches(load_weights(guess, r, v) * row->factor, vec_splat(row->floor))
            << v * LANES;
    return chosen;
}

/* Adds the keys that `others` has set to the tails of `count` rows from `first` on. */
INLINE void add_to_tails(int count, const struct guess_layout *layout, const char *guess,
                         const ivec others[], const struct scanner_row rows[], ptrdiff_t first)
{
    vec sums[BLOCK_ROWS] = {0}, *tails[BLOCK_ROWS];
    UNROLL
    for (int r = 0; r < count; r++) {
        UNROLL
        for (int v = 0; v < TILE_VECTORS; v++)
            sums[r] += (vec)((ivec)load_weights(guess, first + r, v) & others[v]);
        sums[r] *= rows[first + r].factor;
        tails[r] = (vec *)rows[first + r].tail;
    }
    quad totals = vec_sum4(sums[0], sums[1], sums[2], sums[3]);
    ptrdiff_t vectors = (layout->maxes - layout->mean) / (ptrdiff_t)sizeof(half_vec);
    const char *means = guess + layout->mean;
    for (ptrdiff_t v = 0; v < vectors; v++) {
        vec mean = load_bf16_vector(means, v);
        UNROLL
        for (int r = 0; r < count; r++)
            tails[r][v] = vec_fma(mean, vec_splat(totals[r]), tails[r][v]);
    }
    UNROLL
    for (int r = 0; r < count; r++)
        *(float *)(tails[r] + vectors) += totals[r];
}

static uint64_t sketch_select(const struct guess_layout *layout, const char *guess,
                              struct scanner_row rows[], int count, int most)
{
    uint64_t chosen = 0;
    for (int r = 0; r < count; r++)
        chosen |= choose_for_row(&rows[r], guess, r, ((const float *)(guess + layout->maxes))[r]);
    if (__builtin_popcountll(chosen) > most)
        return UINT64_MAX;
    ivec others[TILE_VECTORS];
    UNROLL
    for (int v = 0; v < TILE_VECTORS; v++)
        others[v] = (((uvec){0} + (uint32_t)(chosen >> v * LANES)) >> lane_numbers() & 1) == 0;
    int r = 0;
    for (; r + BLOCK_ROWS <= count; r += BLOCK_ROWS)
        add_to_tails(BLOCK_ROWS, layout, guess, others, rows, r);
    for (; r < count; r++)
        add_to_tails(1, layout, guess, others, rows, r);
    return chosen;
}

#define SKETCH_OPS                                                                                 \
    {                                                                                              \
        sketch_guess, sketch_weigh, sketch_select                                                  \
    }

#endif
