#include "blas.h"

#include "cpu.h"

#include <cblas.h>
#include <pthread.h>
#include <semaphore.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

/* OpenBLAS 0.3.21 has a fixed table of buffers, sized for 128 threads in Debian's build. */
enum { MOST_CALLERS = 64 };

static sem_t callers;
static bool uses_openmp;

/* An OpenMP build of OpenBLAS brings these with it. */
extern int omp_get_max_threads(void) __attribute__((weak));
extern void omp_set_num_threads(int threads) __attribute__((weak));

/* A build of OpenBLAS for many CPUs has these, to choose its kernels again. */
extern void gotoblas_dynamic_quit(void) __attribute__((weak));
extern void gotoblas_dynamic_init(void) __attribute__((weak));

/* OpenBLAS 0.3.21 goes by model number, and gives a CPU that is newer than itself the SSE3 kernels
 * of the Prescott, which run at an eighth of the speed. A user's own choice stands. */
static void replace_prescott(void)
{
    static const char variable[] = "OPENBLAS_CORETYPE";
    unsigned features = cpu_probe()->features;
    if (!gotoblas_dynamic_quit || !gotoblas_dynamic_init || getenv(variable) ||
        !(features & CPU_AVX2) || strcasecmp(openblas_get_corename(), "Prescott") != 0)
        return;
    setenv(variable, features & CPU_AVX512 ? "SkylakeX" : "Haswell", 1);
    gotoblas_dynamic_quit();
    gotoblas_dynamic_init();
    unsetenv(variable);
}

static void init_once(void)
{
    replace_prescott();
    int build = openblas_get_parallel();
    uses_openmp = build == OPENBLAS_OPENMP && omp_set_num_threads;
    if (!uses_openmp)
        openblas_set_num_threads(1);
    /* A serial build has no locks unless it was made with USE_LOCKING, and then it says so. */
    bool shareable = build != OPENBLAS_SEQUENTIAL || strstr(openblas_get_config(), "USE_LOCKING");
    sem_init(&callers, 0, shareable ? MOST_CALLERS : 1);
}

void blas_init(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, init_once);
}

const char *blas_kernel_name(void)
{
    return openblas_get_corename();
}

/* With OpenMP the count of threads belongs to each calling thread, which may be the host program's.
 * Returns that count, for leave. */
static int enter(void)
{
    while (sem_wait(&callers) != 0) /* a signal interrupted it */
        continue;
    int threads = uses_openmp ? omp_get_max_threads() : 1;
    if (threads > 1)
        omp_set_num_threads(1);
    return threads;
}

static void leave(int threads)
{
    if (threads > 1)
        omp_set_num_threads(threads);
    sem_post(&callers);
}

static enum CBLAS_TRANSPOSE side(enum transpose asked, enum transpose this)
{
    return asked == this ? CblasTrans : CblasNoTrans;
}

void blas_sgemm(enum transpose transpose, int m, int n, int k, const float *a, int lda,
                const float *b, int ldb, float beta, float *c, int ldc)
{
    int threads = enter();
    cblas_sgemm(CblasRowMajor, side(transpose, TRANSPOSE_A), side(transpose, TRANSPOSE_B), m, n, k,
                1, a, lda, b, ldb, beta, c, ldc);
    leave(threads);
}

void blas_dgemm(enum transpose transpose, int m, int n, int k, const double *a, int lda,
                const double *b, int ldb, double beta, double *c, int ldc)
{
    int threads = enter();
    cblas_dgemm(CblasRowMajor, side(transpose, TRANSPOSE_A), side(transpose, TRANSPOSE_B), m, n, k,
                1, a, lda, b, ldb, beta, c, ldc);
    leave(threads);
}
