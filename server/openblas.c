/* Sets OpenBLAS up, before main, for a program whose only user of it is libattn. Linking this file
 * is enough. The library and the Python module must not: their processes are not theirs. */
#include "core/runtime/cpu.h"

#include <cblas.h>
#include <stdlib.h>
#include <strings.h>
#include <sys/auxv.h>
#include <unistd.h>

/* OpenBLAS 0.3.21 goes by model number, and gives a CPU that is newer than itself the SSE3 kernels
 * of the Prescott, which run at an eighth of the speed. It reads the variable only as it loads, so
 * the program starts again. A user's own choice stands. */
static void replace_prescott(char **argv)
{
    static const char variable[] = "OPENBLAS_CORETYPE";
    if (getenv(variable) || strcasecmp(openblas_get_corename(), "Prescott") != 0 ||
        !(cpu_probe()->features & CPU_AVX2))
        return;
    if (setenv(variable, cpu_probe()->features & CPU_AVX512 ? "SkylakeX" : "Haswell", 1) == 0)
        execv((const char *)getauxval(AT_EXECFN), argv); // NOLINT(performance-no-int-to-ptr)
}

/* glibc gives a constructor the arguments of main. */
__attribute__((constructor)) static void set_up_openblas(int argc, char **argv)
{
    (void)argc;
    replace_prescott(argv);
    openblas_set_num_threads(1); /* so that core/runtime/blas.c need not cut products up */
}
