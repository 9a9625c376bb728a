#include "names.h"

#include "intrinsics.h"
#include "plain.h"

_Thread_local struct plain_tiles plain_tiles;

bool plain_backend(int index, struct backend *backend)
{
    static const char *const names[] = {"amx:amx", "avx512:avx512_bf16", "avx2:avx2_vnni"};
    static const struct cpu any_x86 = {.features = 2 * CPU_AMX - 1};
    return (cpu_probe()->features & CPU_AVX2) && index < (int)COUNT(names) &&
           backend_find(&any_x86, names[index], backend);
}
