/* The library leaves its host's environment and OpenBLAS alone. */
#include "files.h"

#include <cblas.h>
#include <dlfcn.h>
#include <unistd.h>

/* These stand in front of OpenBLAS's own, and note the largest m n k. */
static _Atomic int64_t largest_volume;

static void *note_volume(const char *name, int64_t m, int64_t n, int64_t k)
{
    for (int64_t seen = largest_volume; seen < m * n * k;)
        atomic_compare_exchange_weak(&largest_volume, &seen, m * n * k);
    return dlsym(RTLD_NEXT, name);
}

#define WATCHED_GEMM(name, real)                                                                   \
    void name(enum CBLAS_ORDER order, enum CBLAS_TRANSPOSE TransA, enum CBLAS_TRANSPOSE TransB,    \
              blasint m, blasint n, blasint k, real alpha, const real a[], blasint lda,            \
              const real b[], blasint ldb, real beta, real c[], blasint ldc)                       \
    {                                                                                              \
        __typeof__(name) *next;                                                                    \
        *(void **)&next = note_volume(#name, m, n, k);                                             \
        next(order, TransA, TransB, m, n, k, alpha, a, lda, b, ldb, beta, c, ldc);                 \
    }
WATCHED_GEMM(cblas_sgemm, float)
WATCHED_GEMM(cblas_dgemm, double)

static uint64_t environment_hash(void)
{
    uint64_t hash = 0;
    for (char **entry = environ; *entry; entry++)
        for (const char *c = *entry; *c; c++)
            hash = hash * 31 + (uint8_t)*c;
    return hash;
}

/* Wide heads, so that every axis of a product is in turn the one that must be cut. */
START_TEST(attention_is_right_on_the_hosts_openblas_and_leaves_it_as_it_was)
{
    openblas_set_num_threads(_i ? 3 : 1);
    int threads = openblas_get_num_threads();
    const char *kernel = openblas_get_corename();
    char **variables = environ;
    uint64_t hash = environment_hash();

    attn_engine *engine;
    attn_error error;
    assert_ok(attn_engine_open((const char *[]){"backend", "openblas", "threads", "2", NULL},
                               &engine, &error),
              error);
    struct random random = random_seeded(1);
    for (int i = 0; i < 4; i++) {
        struct request request = normal_request(&random, ATTN_F32, 1, i % 2 ? 70 : 9, 130, 1000);
        request.options.precision = i / 2 ? ATTN_F64 : ATTN_F32;
        struct result result = run_request(engine, &request);
        assert_matches_naive(&request, &result, "openblas");
    }
    attn_engine_destroy(engine);

    ck_assert_int_eq(openblas_get_num_threads(), threads);
    ck_assert_str_eq(openblas_get_corename(), kernel);
    ck_assert(environ == variables && environment_hash() == hash);
    ck_assert_int_gt(largest_volume, 0);
    if (threads > 1) /* OpenBLAS would have given a larger one to its threads */
        ck_assert_int_le(largest_volume, 64 * 64 * 64);
}
END_TEST

void host_tests(TCase *tests)
{
    tcase_add_loop_test(tests, attention_is_right_on_the_hosts_openblas_and_leaves_it_as_it_was, 0,
                        2);
}
