#include "cpu.h"

#include <pthread.h>
#include <unistd.h>

#if defined(__x86_64__)

#include <cpuid.h>
#include <sys/syscall.h>

/* Linux keeps 8 KiB more state for each thread of a process that has asked for tiles. It refuses
 * before version 5.16, and where a signal stack is too small for that. */
static bool may_use_tiles(void)
{
    enum { ARCH_REQ_XCOMP_PERM = 0x1023, XFEATURE_XTILEDATA = 18 };
    return syscall(SYS_arch_prctl, ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA) == 0;
}

/* The builtins also ask whether the system saves the registers. clang 14 knows no names for the
 * newest features, so those are read from cpuid. */
static void read_features(struct cpu *cpu)
{
    enum { AVX_VNNI_BIT = 1 << 4, AMX_BITS = 1 << 22 | 1 << 24 | 1 << 25 };
    unsigned version = 0, vnni = 0, amx = 0, unused;
    __get_cpuid(1, &version, &unused, &unused, &unused);
    __get_cpuid_count(7, 0, &unused, &unused, &unused, &amx);
    __get_cpuid_count(7, 1, &vnni, &unused, &unused, &unused);
    if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma"))
        return;
    cpu->features = CPU_AVX2 | (vnni & AVX_VNNI_BIT ? CPU_AVX2_VNNI : 0);
    if (!__builtin_cpu_supports("avx512f") || !__builtin_cpu_supports("avx512bw") ||
        !__builtin_cpu_supports("avx512dq") || !__builtin_cpu_supports("avx512vl"))
        return;
    cpu->features |= CPU_AVX512 | (__builtin_cpu_supports("avx512vnni") ? CPU_AVX512_VNNI : 0) |
                     (__builtin_cpu_supports("avx512bf16") ? CPU_AVX512_BF16 : 0);
    if ((amx & AMX_BITS) == AMX_BITS)
        *(may_use_tiles() ? &cpu->features : &cpu->refused) |= CPU_AMX;
    /* vdpbf16ps runs at twice the rate of f32 on Zen 5, and at 0.6 of it on Emerald Rapids. */
    cpu->slow = __builtin_cpu_is("intel") ? CPU_AVX512_BF16 : 0;
    /* Zen 5, which is family 26, can wait for five times as many lines of L1 as Zen 4. */
    cpu->prefetch_to_l1 = __builtin_cpu_is("amd") && 15 + (version >> 20 & 0xff) >= 26;
}

#elif defined(__aarch64__)

#include <sys/auxv.h>

static void read_features(struct cpu *cpu)
{
    cpu->features = CPU_NEON | (getauxval(AT_HWCAP) & HWCAP_ASIMDDP ? CPU_NEON_DOT : 0);
}

#else

static void read_features(struct cpu *cpu)
{
    cpu->features = 0;
}

#endif

static struct cpu this_cpu;

static void probe_once(void)
{
    read_features(&this_cpu);
    long l2_bytes = sysconf(_SC_LEVEL2_CACHE_SIZE);
    this_cpu.l2_bytes = l2_bytes > 0 ? l2_bytes : 1 << 20;
}

const struct cpu *cpu_probe(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, probe_once);
    return &this_cpu;
}
