/* The openblas backend: sgemm for both products, and our softmax between them.
 * Include an instruction set's header first. */
#ifndef ATTN_OPENBLAS_H
#define ATTN_OPENBLAS_H

#define TILE_VECTORS (MAX_TILE_ROWS / LANES)

#include "core/runtime/blas.h"
#include "narrow.h"
#include "wide.h"

/* Up to m n k = 1e6, OpenBLAS 0.3.21 uses small-matrix kernels, which neither pack nor lock.
 * Wide heads are multiplied this many channels at a time to stay below that. */
enum { SGEMM_CHANNELS = 192 };

static void pack_unless_f32(struct rows *rows, void *buffer)
{
    bool leads = rows->count == 1 ||
                 (rows->stride >= row_bytes(ATTN_F32, rows->width) && rows->stride < 1 << 24);
    if (rows->dtype != ATTN_F32 || (uintptr_t)rows->data % sizeof(float) || !leads)
        pack_f32(rows, buffer);
}

INLINE const float *floats(const struct rows *rows)
{
    return (const float *)rows->data;
}

INLINE int leading(const struct rows *rows)
{
    return rows->count > 1 ? (int)(rows->stride / size_of(ATTN_F32)) : rows->width;
}

static void sgemm_wide_score(const struct tile *tile, struct step *step)
{
    for (ptrdiff_t d = 0; d < tile->head_dim; d += SGEMM_CHANNELS)
        blas_sgemm(TRANSPOSE_NONE, step->count, tile_vectors(tile) * LANES,
                   (int)min64(tile->head_dim - d, SGEMM_CHANNELS), floats(&step->keys) + d,
                   leading(&step->keys), (float *)tile->queries + d * TILE_ROWS, TILE_ROWS,
                   d ? 1 : 0, step->scores, TILE_ROWS);
}

static void sgemm_wide_accumulate(struct tile *tile, struct step *step)
{
    tile_line *output = (tile_line *)tile->output;
    for (int v = 0; v < tile_vectors(tile); v++) {
        vec decay = ((vec *)step->decay)[v];
        if (any_sign((uvec)(decay != 1)))
            for (int d = 0, width = tile->value_dim; d < width; d++)
                output[d][v] *= decay;
    }
    for (ptrdiff_t d = 0; d < tile->value_dim; d += SGEMM_CHANNELS)
        blas_sgemm(TRANSPOSE_A, (int)min64(tile->value_dim - d, SGEMM_CHANNELS),
                   tile_vectors(tile) * LANES, step->count, floats(&step->values) + d,
                   leading(&step->values), step->scores, TILE_ROWS, 1, tile->output + d * TILE_ROWS,
                   TILE_ROWS);
}

static void sgemm_narrow_score(const struct tile *tile, struct step *step)
{
    blas_sgemm(TRANSPOSE_B, tile->rows, step->count, tile->head_dim, tile->queries,
               padded(tile->head_dim), floats(&step->keys), leading(&step->keys), 0, step->scores,
               KEY_TILE);
}

static void sgemm_narrow_accumulate(struct tile *tile, struct step *step)
{
    ptrdiff_t stride = padded(tile->value_dim);
    for (int r = 0; r < tile->rows; r++)
        for (int d = 0; step->decay[r] != 1 && d < tile->value_dim; d += LANES)
            *(vec *)(tile->output + r * stride + d) *= step->decay[r];
    blas_sgemm(TRANSPOSE_NONE, tile->rows, tile->value_dim, step->count, step->scores, KEY_TILE,
               floats(&step->values), leading(&step->values), 1, tile->output, (int)stride);
}

static void sgemm_wide_step(struct tile *tile, struct step *step)
{
    sgemm_wide_score(tile, step);
    wide_adjust_and_weigh(tile, step);
    sgemm_wide_accumulate(tile, step);
}

static void sgemm_narrow_step(struct tile *tile, struct step *step)
{
    struct prefetcher prefetcher = narrow_pacer(tile, step);
    sgemm_narrow_score(tile, step);
    narrow_softmax(tile, step, &prefetcher);
    sgemm_narrow_accumulate(tile, step);
}

#define WIDE_SGEMM_KERNEL(kernel_name)                                                             \
    {                                                                                              \
        .name = (kernel_name), .precision = ATTN_F32, .tile_rows = TILE_ROWS,                      \
        .accepts = wide_accepts, .begin = wide_begin, .pack_keys = pack_f32,                       \
        .pack_values = pack_f32, .step = sgemm_wide_step, .end = wide_end,                         \
        .score = sgemm_wide_score, .weigh = wide_adjust_and_weigh                                  \
    }

#define NARROW_SGEMM_KERNEL(kernel_name)                                                           \
    {                                                                                              \
        .name = (kernel_name), .precision = ATTN_F32, .tile_rows = NARROW_ROWS,                    \
        .accepts = narrow_accepts, .begin = narrow_begin, .pack_keys = pack_unless_f32,            \
        .pack_values = pack_unless_f32, .step = sgemm_narrow_step, .end = narrow_end               \
    }

#endif
