/* What the files of each instruction set define. backend.c ranks them. */
#ifndef ATTN_CATALOGUE_H
#define ATTN_CATALOGUE_H

#include "sketch.h"

extern const struct row_ops row_ops_avx512, row_ops_avx2, row_ops_neon, row_ops_portable;

extern const struct sketch_ops sketch_ops_avx512_vnni, sketch_ops_avx512, sketch_ops_avx2,
    sketch_ops_neon_dot, sketch_ops_portable;

extern const struct kernel wide_bf16_amx, wide_int8_amx;

extern const struct kernel wide_f32_avx512, wide_bf16_avx512, wide_int16_avx512, wide_int8_avx512,
    narrow_f32_avx512, narrow_bf16_avx512, narrow_int16_avx512, narrow_int4_avx512,
    narrow_blocks_avx512;

extern const struct kernel wide_f32_avx2, wide_int16_avx2, wide_int16_avx2_vnni, wide_int8_avx2,
    wide_int8_avx2_vnni, narrow_f32_avx2, narrow_int16_avx2, narrow_int8_avx2, narrow_blocks_avx2;

extern const struct kernel wide_f32_neon, wide_int8_neon_dot, narrow_f32_neon;

extern const struct kernel wide_sgemm_avx512, narrow_sgemm_avx512, wide_sgemm_avx2,
    narrow_sgemm_avx2, wide_sgemm_portable, narrow_sgemm_portable;

#endif
