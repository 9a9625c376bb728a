/* The tables of backends and kernels. Ranks are fixed here and never timed, so that a CPU gets the
 * same kernels, and so the same bits, at every start. */
#include "backend.h"

#include "catalogue.h"

#include <string.h>

enum {
    AVX2_VNNI = CPU_AVX2 | CPU_AVX2_VNNI,
    AVX512_VNNI = CPU_AVX512 | CPU_AVX512_VNNI,
    AVX512_BF16 = AVX512_VNNI | CPU_AVX512_BF16,
    AMX = AVX512_BF16 | CPU_AMX,
};

/* Kernels of one family share their layouts, and so can take turns on a tile. */
enum family { FUSED_512, FUSED_256, FUSED_128, BLAS_512, BLAS_256, BLAS_128 };

/* Both tables list the fastest first. */
static const struct level {
    const char *name, *simd;
    enum family family;
    unsigned features;
    const struct row_ops *ops;
    const struct sketch_ops *sketching;
} levels[] = {
#if defined(__x86_64__)
    {"amx", "amx", FUSED_512, AMX, &row_ops_avx512, &sketch_ops_avx512_vnni},
    {"avx512", "avx512_bf16", FUSED_512, AVX512_BF16, &row_ops_avx512, &sketch_ops_avx512_vnni},
    {"avx512", "avx512_vnni", FUSED_512, AVX512_VNNI, &row_ops_avx512, &sketch_ops_avx512_vnni},
    {"avx512", "avx512", FUSED_512, CPU_AVX512, &row_ops_avx512, &sketch_ops_avx512},
    {"avx2", "avx2_vnni", FUSED_256, AVX2_VNNI, &row_ops_avx2, &sketch_ops_avx2},
    {"avx2", "avx2", FUSED_256, CPU_AVX2, &row_ops_avx2, &sketch_ops_avx2},
    {"openblas", "avx512", BLAS_512, CPU_AVX512, &row_ops_avx512, &sketch_ops_avx512},
    {"openblas", "avx2", BLAS_256, CPU_AVX2, &row_ops_avx2, &sketch_ops_avx2},
#elif defined(__aarch64__)
    {"neon", "neon_dot", FUSED_128, CPU_NEON | CPU_NEON_DOT, &row_ops_neon, &sketch_ops_neon_dot},
    {"neon", "neon", FUSED_128, CPU_NEON, &row_ops_neon, &sketch_ops_portable},
#endif
    {"openblas", "portable", BLAS_128, 0, &row_ops_portable, &sketch_ops_portable},
};

static const struct entry {
    const struct kernel *kernel;
    enum family family;
    unsigned multiplies_with; /* the feature that its products rest on */
} entries[] = {
#if defined(__x86_64__)
    {&narrow_bf16_avx512, FUSED_512, CPU_AVX512_BF16},
    {&narrow_int16_avx512, FUSED_512, CPU_AVX512_VNNI},
    {&narrow_int4_avx512, FUSED_512, CPU_AVX512_VNNI},
    {&narrow_blocks_avx512, FUSED_512, CPU_AVX512_VNNI},
    {&narrow_blocks_avx2, FUSED_512, CPU_AVX512},
    {&narrow_int8_avx2, FUSED_512, CPU_AVX512},
    {&narrow_int16_avx2, FUSED_512, CPU_AVX512},
    {&narrow_f32_avx512, FUSED_512, CPU_AVX512},
    {&wide_int8_amx, FUSED_512, CPU_AMX},
    {&wide_bf16_amx, FUSED_512, CPU_AMX},
    {&wide_int8_avx512, FUSED_512, CPU_AVX512_VNNI},
    {&wide_bf16_avx512, FUSED_512, CPU_AVX512_BF16},
    {&wide_int16_avx512, FUSED_512, CPU_AVX512_VNNI},
    {&wide_f32_avx512, FUSED_512, CPU_AVX512},
    {&narrow_blocks_avx2, FUSED_256, CPU_AVX2},
    {&narrow_int8_avx2, FUSED_256, CPU_AVX2},
    {&narrow_int16_avx2, FUSED_256, CPU_AVX2},
    {&narrow_f32_avx2, FUSED_256, CPU_AVX2},
    {&wide_int8_avx2_vnni, FUSED_256, CPU_AVX2_VNNI},
    {&wide_int8_avx2, FUSED_256, CPU_AVX2},
    {&wide_int16_avx2_vnni, FUSED_256, CPU_AVX2_VNNI},
    {&wide_int16_avx2, FUSED_256, CPU_AVX2},
    {&wide_f32_avx2, FUSED_256, CPU_AVX2},
    {&narrow_sgemm_avx512, BLAS_512, CPU_AVX512},
    {&wide_sgemm_avx512, BLAS_512, CPU_AVX512},
    {&narrow_sgemm_avx2, BLAS_256, CPU_AVX2},
    {&wide_sgemm_avx2, BLAS_256, CPU_AVX2},
#elif defined(__aarch64__)
    {&narrow_f32_neon, FUSED_128, CPU_NEON}, {&wide_int8_neon_dot, FUSED_128, CPU_NEON_DOT},
    {&wide_f32_neon, FUSED_128, CPU_NEON},
#endif
    {&narrow_sgemm_portable, BLAS_128, 0},
    {&wide_sgemm_portable, BLAS_128, 0},
};

static void assemble(const struct level *level, unsigned slow, struct backend *backend)
{
    *backend = (struct backend){level->name, level->simd, level->ops, level->sketching, {NULL}};
    const struct kernel **next = backend->kernels;
    for (const struct entry *entry = entries; entry < entries + COUNT(entries); entry++)
        if (entry->family == level->family && !(entry->multiplies_with & (~level->features | slow)))
            *next++ = entry->kernel;
}

bool backend_at(const struct cpu *cpu, int index, struct backend *backend)
{
    for (const struct level *level = levels; level < levels + COUNT(levels); level++)
        if (!(level->features & ~cpu->features) && index-- == 0) {
            assemble(level, cpu->slow, backend);
            return true;
        }
    return false;
}

static bool is_called(const struct backend *backend, const char *name)
{
    size_t length = strlen(backend->name);
    return strncmp(name, backend->name, length) == 0 &&
           (!name[length] ||
            (name[length] == ':' && strcmp(name + length + 1, backend->simd) == 0));
}

bool backend_find(const struct cpu *cpu, const char *name, struct backend *backend)
{
    for (int i = 0; backend_at(cpu, i, backend); i++)
        if (strcmp(name, "auto") == 0 || is_called(backend, name))
            return true;
    return false;
}

const struct kernel *backend_choose(const struct backend *backend, const struct work *work)
{
    const struct kernel *const *kernel = backend->kernels;
    while (*kernel &&
           (precision_rank((*kernel)->precision) < precision_rank(work->precision) ||
            ((*kernel)->needs_whole_tiles && work->hides_keys) || !(*kernel)->accepts(work)))
        kernel++;
    return *kernel;
}
