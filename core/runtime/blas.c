#include "blas.h"

#include <cblas.h>
#include <pthread.h>
#include <semaphore.h>

/* OpenBLAS 0.3.21 has a fixed table of buffers, sized for 128 threads in Debian's build. */
enum { MOST_CALLERS = 64 };

static sem_t callers;

static void init_once(void)
{
    openblas_set_num_threads(1);
    sem_init(&callers, 0, MOST_CALLERS);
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

static void enter(void)
{
    while (sem_wait(&callers) != 0) /* a signal interrupted it */
        continue;
}

static enum CBLAS_TRANSPOSE side(enum transpose asked, enum transpose this)
{
    return asked == this ? CblasTrans : CblasNoTrans;
}

void blas_sgemm(enum transpose transpose, int m, int n, int k, const float *a, int lda,
                const float *b, int ldb, float beta, float *c, int ldc)
{
    enter();
    cblas_sgemm(CblasRowMajor, side(transpose, TRANSPOSE_A), side(transpose, TRANSPOSE_B), m, n, k,
                1, a, lda, b, ldb, beta, c, ldc);
    sem_post(&callers);
}

void blas_dgemm(enum transpose transpose, int m, int n, int k, const double *a, int lda,
                const double *b, int ldb, double beta, double *c, int ldc)
{
    enter();
    cblas_dgemm(CblasRowMajor, side(transpose, TRANSPOSE_A), side(transpose, TRANSPOSE_B), m, n, k,
                1, a, lda, b, ldb, beta, c, ldc);
    sem_post(&callers);
}
