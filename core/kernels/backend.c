/* The table of backends, and the one place that asks the CPU what it can do. */
#include "kernel.h"

#include <string.h>

extern const struct backend openblas_portable_backend;

static bool always(void)
{
    return true;
}

#if defined(__x86_64__)

extern const struct backend avx512_bf16_backend, avx512_backend, avx2_backend,
    openblas_avx512_backend, openblas_avx2_backend;

static bool has_avx2(void)
{
    /* Every CPU with AVX2 also has F16C, for which clang 14 knows no name here. */
    return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
}

static bool has_avx512(void)
{
    return __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
           __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
}

static bool has_avx512_bf16(void)
{
    return has_avx512() && __builtin_cpu_supports("avx512bf16") &&
           __builtin_cpu_supports("avx512vnni");
}

#elif defined(__aarch64__)

extern const struct backend neon_backend;

#endif

/* Fastest first, by `make bench`. */
static const struct {
    const struct backend *backend;
    bool (*runs)(void);
} table[] = {
#if defined(__x86_64__)
    {&avx512_bf16_backend, has_avx512_bf16},
    {&avx512_backend, has_avx512},
    {&avx2_backend, has_avx2},
    {&openblas_avx512_backend, has_avx512},
    {&openblas_avx2_backend, has_avx2},
#elif defined(__aarch64__)
    {&neon_backend, always},
#endif
    {&openblas_portable_backend, always},
};

const struct backend *backend_at(int index)
{
    for (size_t i = 0; i < COUNT(table); i++)
        if (table[i].runs() && index-- == 0)
            return table[i].backend;
    return NULL;
}

const struct backend *backend_find(const char *name)
{
    if (strcmp(name, "auto") == 0)
        return backend_at(0);
    const struct backend *backend;
    for (int i = 0; (backend = backend_at(i)); i++) {
        size_t length = strlen(backend->name);
        if (strncmp(name, backend->name, length) == 0 &&
            (!name[length] ||
             (name[length] == ':' && strcmp(name + length + 1, backend->simd) == 0)))
            return backend;
    }
    return NULL;
}
