/* The engine's threads each need a product on one core. OpenBLAS has only one setting of threads,
 * for the whole process, and that belongs to the host program. But it never gives a small product
 * to its threads. So unless it has just one, larger products are cut into small ones. */
#include "blas.h"

#include "core/base/base.h"

#include <cblas.h>
#include <pthread.h>
#include <semaphore.h>
#include <string.h>

enum {
    /* The largest m n k that stays on the calling thread: 65536 GEMM_MULTITHREAD_THRESHOLD, which
     * is 4 unless a build changes it. */
    MOST_SERIAL_VOLUME = 65536 * 4,
    /* OpenBLAS 0.3.21 has a fixed table of buffers, sized for 128 threads in Debian's build. */
    MOST_CALLERS = 64,
};

static sem_t callers;

static void init_once(void)
{
    /* A serial build has no locks unless it was made with USE_LOCKING, and then it says so. */
    bool shareable = openblas_get_parallel() != OPENBLAS_SEQUENTIAL ||
                     strstr(openblas_get_config(), "USE_LOCKING");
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

/* An OpenMP build takes its count from each calling thread, whatever it reports. */
static bool may_use_threads(void)
{
    return openblas_get_num_threads() > 1 || openblas_get_parallel() == OPENBLAS_OPENMP;
}

enum axis { M, N, K };

/* Cuts the longest axis, and gives the most that a piece may have of it. The other two are a
 * tile's rows and keys, so a piece has at least 64. */
static int piece_length(const int size[3], enum axis *axis)
{
    *axis = size[K] >= size[M] && size[K] >= size[N] ? K : size[N] >= size[M] ? N : M;
    int64_t volume = (int64_t)size[M] * size[N] * size[K];
    if (volume <= MOST_SERIAL_VOLUME || !may_use_threads())
        return size[*axis];
    return (int)max64(MOST_SERIAL_VOLUME / (volume / size[*axis]) / 16 * 16, 16);
}

static void gemm(attn_dtype dtype, enum transpose transpose, int m, int n, int k, const char *a,
                 int lda, const char *b, int ldb, double beta, char *c, int ldc)
{
    bool a_transposed = transpose == TRANSPOSE_A, b_transposed = transpose == TRANSPOSE_B;
    enum CBLAS_TRANSPOSE op_a = a_transposed ? CblasTrans : CblasNoTrans,
                         op_b = b_transposed ? CblasTrans : CblasNoTrans;
    /* In elements, along each axis. */
    const ptrdiff_t a_stride[] = {[M] = a_transposed ? 1 : lda, [K] = a_transposed ? lda : 1},
                    b_stride[] = {[N] = b_transposed ? ldb : 1, [K] = b_transposed ? 1 : ldb},
                    c_stride[] = {[M] = ldc, [N] = 1, [K] = 0};
    int size[] = {m, n, k};
    enum axis axis;
    int piece = piece_length(size, &axis), length = size[axis];

    while (sem_wait(&callers) != 0) /* a signal interrupted it */
        continue;
    for (int first = 0; first < length; first += piece) {
        size[axis] = (int)min64(piece, length - first);
        ptrdiff_t bytes = first * (ptrdiff_t)(dtype == ATTN_F32 ? sizeof(float) : sizeof(double));
        const void *a_piece = a + bytes * a_stride[axis], *b_piece = b + bytes * b_stride[axis];
        void *c_piece = c + bytes * c_stride[axis];
        double kept = axis == K && first ? 1 : beta;
        if (dtype == ATTN_F32)
            cblas_sgemm(CblasRowMajor, op_a, op_b, size[M], size[N], size[K], 1, a_piece, lda,
                        b_piece, ldb, (float)kept, c_piece, ldc);
        else
            cblas_dgemm(CblasRowMajor, op_a, op_b, size[M], size[N], size[K], 1, a_piece, lda,
                        b_piece, ldb, kept, c_piece, ldc);
    }
    sem_post(&callers);
}

void blas_sgemm(enum transpose transpose, int m, int n, int k, const float *a, int lda,
                const float *b, int ldb, float beta, float *c, int ldc)
{
    gemm(ATTN_F32, transpose, m, n, k, (const char *)a, lda, (const char *)b, ldb, beta, (char *)c,
         ldc);
}

void blas_dgemm(enum transpose transpose, int m, int n, int k, const double *a, int lda,
                const double *b, int ldb, double beta, double *c, int ldc)
{
    gemm(ATTN_F64, transpose, m, n, k, (const char *)a, lda, (const char *)b, ldb, beta, (char *)c,
         ldc);
}
