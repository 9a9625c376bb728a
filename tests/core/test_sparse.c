/* XAttention and accuracy budgets. The selection itself is held against NumPy end to end. */
#include "core/plan/engine.h"
#include "files.h"

#include <stdio.h>

static void poison(void *context, int64_t task, struct worker *worker)
{
    (void)context, (void)task;
    memset(worker_scratch(worker, TASK_SCRATCH_BYTES), 0xff, TASK_SCRATCH_BYTES);
}

/* For an engine of one thread. All ones is NaN in every float dtype. */
static void poison_scratch(attn_engine *engine)
{
    pool_run(engine->pool, &(struct job){poison, NULL, 1, 1}, &(struct control){0});
}

/* A random request on which the estimate pays, with logits that make some blocks stand out. */
static struct request sparse_request(struct random *random)
{
    static const int64_t blockings[][2] = {{8, 1},  {8, 8},  {12, 3}, {16, 4},
                                           {32, 8}, {48, 8}, {16, 16}};
    for (;; tensors_release()) {
        struct request request = random_request(random);
        int rows = request.options.layout == ATTN_BLHD ? 1 : 2;
        const int64_t *blocking = RANDOM_PICK(random, blockings);
        if (request.q.shape[rows] < 64 || request.k.shape[rows] < 127 ||
            request.q.shape[3] * blocking[1] > 8192)
            continue;
        if (request.block_mask.dtype) {
            request.options.sparse_stride = request.options.block_size % 4 ? 1 : 4;
        } else {
            request.options.block_size = blocking[0];
            request.options.sparse_stride = blocking[1];
        }
        request.options.sparse = ATTN_XATTENTION;
        request.options.sparse_threshold = 0.3 + 0.6 * random_unit(random);
        request.options.return_block_mask = true;
        return request;
    }
}

enum { MOST_TRIES = 100 }; /* for one seed that takes the path under test */

START_TEST(the_output_is_attention_over_the_returned_blocks_whatever_scratch_holds)
{
    attn_engine *engine = engine_new(_i, 1);
    int sparse_runs = 0;
    for (long i = 0; i < (sparse_runs ? seed_count() / 5 : MOST_TRIES); i++) {
        char label[96];
        snprintf(label, sizeof label, "%s, seed %ld", backend_label(_i), _i * 1000L + i);
        struct random random = random_seeded((uint64_t)(_i * 1000L + i));
        struct request request = sparse_request(&random);
        struct result first = run_request(engine, &request);
        poison_scratch(engine);
        struct result second = run_request(engine, &request);
        ck_assert_msg(same_bits(first.outputs.output, second.outputs.output) &&
                          same_bits(first.outputs.block_mask, second.outputs.block_mask) &&
                          second.metrics.rows_redone == 0,
                      "%s: scratch memory got through", label);
        request.options.sparse = ATTN_DENSE;
        request.block_mask = first.outputs.block_mask;
        assert_matches_naive(&request, &first, label);
        if (first.metrics.sparse == ATTN_XATTENTION) {
            ck_assert_msg(
                same_bits(run_request(engine, &request).outputs.output, first.outputs.output), "%s",
                label);
            sparse_runs += first.metrics.blocks_computed < first.metrics.blocks_total;
        }
        tensors_release();
    }
    ck_assert_int_gt(sparse_runs, 0);
    attn_engine_destroy(engine);
}
END_TEST

START_TEST(with_a_full_check_a_budget_is_a_guarantee)
{
    static const double budgets[] = {1e-12, 1e-2, 1e-7, 0.1, 1e-5, 1e-3};
    attn_engine *engine = engine_new(_i, 3);
    int retries = 0;
    for (long i = 0; i < (retries ? seed_count() / 8 : MOST_TRIES); i++) {
        struct random random = random_seeded((uint64_t)(_i * 1000L + i));
        struct request request = sparse_request(&random), plain = request;
        plain.options.sparse = ATTN_DENSE;
        plain.options.precision = plain.options.out_dtype = request.options.out_dtype = ATTN_F64;
        request.options.verify = ATTN_FULL;
        request.options.max_rel_l2 = budgets[i % COUNT(budgets)];
        struct result result = run_request(engine, &request);
        double error =
            measure(result.outputs.output, run_request(engine, &plain).outputs.output).rel_l2;
        ck_assert(result.metrics.accuracy.budget_met && !(error > request.options.max_rel_l2));
        ck_assert(
            !(fabs(error - result.metrics.accuracy.rel_l2) > 1e-13)); /* NaN if all is hidden */
        retries += result.metrics.accuracy.retries;
        tensors_release();
    }
    ck_assert_int_gt(retries, 0);
    attn_engine_destroy(engine);
}
END_TEST

void sparse_tests(TCase *tests)
{
    tcase_add_loop_test(tests,
                        the_output_is_attention_over_the_returned_blocks_whatever_scratch_holds, 0,
                        backend_count());
    tcase_add_loop_test(tests, with_a_full_check_a_budget_is_a_guarantee, 0, backend_count());
}
