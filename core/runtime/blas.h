/* Every call of OpenBLAS goes through here. It is used as the host program has set it up. */
#ifndef ATTN_BLAS_H
#define ATTN_BLAS_H

enum transpose { TRANSPOSE_NONE, TRANSPOSE_A, TRANSPOSE_B };

void blas_init(void);
const char *blas_kernel_name(void);

/* C[m][n] = A[m][k] B[k][n] + beta C, row-major, on the calling thread. */
void blas_sgemm(enum transpose transpose, int m, int n, int k, const float *a, int lda,
                const float *b, int ldb, float beta, float *c, int ldc);
void blas_dgemm(enum transpose transpose, int m, int n, int k, const double *a, int lda,
                const double *b, int ldb, double beta, double *c, int ldc);

#endif
