/* The plain-C build of the kernels and of their table is linked beside the real one, so its
 * symbols get other names. */
#ifndef TESTS_PLAIN_NAMES_H
#define TESTS_PLAIN_NAMES_H

#define backend_at             plain_backend_at
#define backend_choose         plain_backend_choose
#define backend_find           plain_backend_find
#define narrow_bf16_avx512     plain_narrow_bf16_avx512
#define narrow_blocks_avx512   plain_narrow_blocks_avx512
#define narrow_f32_avx512      plain_narrow_f32_avx512
#define narrow_int16_avx512    plain_narrow_int16_avx512
#define narrow_int4_avx512     plain_narrow_int4_avx512
#define narrow_sgemm_avx512    plain_narrow_sgemm_avx512
#define row_ops_avx512         plain_row_ops_avx512
#define sketch_ops_avx512      plain_sketch_ops_avx512
#define sketch_ops_avx512_vnni plain_sketch_ops_avx512_vnni
#define wide_bf16_amx          plain_wide_bf16_amx
#define wide_bf16_avx512       plain_wide_bf16_avx512
#define wide_f32_avx512        plain_wide_f32_avx512
#define wide_int16_avx2_vnni   plain_wide_int16_avx2_vnni
#define wide_int16_avx512      plain_wide_int16_avx512
#define wide_int8_amx          plain_wide_int8_amx
#define wide_int8_avx2_vnni    plain_wide_int8_avx2_vnni
#define wide_int8_avx512       plain_wide_int8_avx512
#define wide_sgemm_avx512      plain_wide_sgemm_avx512

#endif
