/* One tester for every backend: runs a request, and holds it against naive attention. */
#ifndef TESTS_TESTER_H
#define TESTS_TESTER_H

#include "core/plan/plan.h"
#include "tests/suite.h"
#include "tests/tensors.h"

/* The backends under test are those that the CPU runs, and then, unless ATTN_TEST_NO_PLAIN is set,
 * those that it runs only in plain C. */
int backend_count(void);
struct backend backend_of(int index);
const char *backend_label(int index); /* "name:simd" */

/* A loop test over modes covers each backend with both softmaxes. */
#define add_mode_test(tests, test) tcase_add_loop_test(tests, test, 0, 2 * backend_count())

/* False if the CPU lacks the instructions of a plain-C backend. */
bool hardware_twin(const struct backend *plain, struct backend *twin);

attn_engine *engine_new(int backend, int threads);
attn_engine *engine_with(struct backend backend, int threads);

struct result {
    attn_outputs outputs;
    struct metrics metrics;
    attn_error error;
};

/* A plan whose outputs have memory until tensors_release, or NULL. */
attn_plan *plan_of(attn_engine *engine, const struct request *request, attn_error *error);

/* These plan, execute and commit. */
struct result try_request(attn_engine *engine, const struct request *request);
struct result run_request(attn_engine *engine, const struct request *request); /* must succeed */
struct result run_in_mode(int mode, struct request request);

/* With scale 1 and lse. */
struct request request_of(attn_tensor q, attn_tensor k, attn_tensor v);

/* Standard normal tensors of [heads, rows, width], with the default options. */
struct request normal_request(struct random *random, attn_dtype dtype, int64_t heads,
                              int64_t queries, int64_t keys, int64_t width);

/* PCC and errors straight from the textbook, to hold the library's against. */
attn_accuracy measure(attn_tensor candidate, attn_tensor exact);

/* The largest relative L2 error of any row; NaN if either tensor has one. */
double worst_row(attn_tensor got, attn_tensor expected);

/* How many random requests a property gets on each backend. ATTN_TEST_SEEDS=n changes it. */
long seed_count(void);

/* One of a property's random cases. Each backend gets seeds of its own. */
struct seeded_case {
    struct random random;
    char label[96]; /* the backend and the seed, for messages */
};

struct seeded_case seeded_case(int backend, long index);

/* A seeded mix of shapes, dtypes and options. */
struct request random_request(struct random *random);
struct request random_token_major_step(struct random *random); /* whose heads are interleaved */
struct request random_long_request(struct random *random, int64_t least_q_rows,
                                   int64_t least_kv_rows);

/* The output of naive attention, in f64. */
attn_tensor naive_output(const struct request *request);

/* Fails on the first element that is further from naive attention than rounding explains. */
void assert_matches_naive(const struct request *request, const struct result *result,
                          const char *label);

#endif
