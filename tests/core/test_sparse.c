/* XAttention and accuracy budgets. The selection itself is held against NumPy end to end. */
#include "files.h"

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

/* A random request that is large enough for the estimate to pay. */
static struct request sparse_request(struct random *random)
{
    static const int64_t blockings[][2] = {{8, 1},  {8, 8},  {12, 3}, {16, 4},
                                           {32, 8}, {48, 8}, {16, 16}};
    for (;; tensors_release()) {
        struct request request = random_long_request(random, 64, 127);
        const int64_t *blocking = RANDOM_PICK(random, blockings);
        if (request.q.shape[3] * blocking[1] > 8192)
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

/* Every query gives the keys of one block in four a logit that is larger by 6, so those blocks hold
 * over 99% of the weight. Whatever the seed, a selection must skip others, and lose a little. */
static struct request peaked_request(struct random *random)
{
    enum { ROWS = 256, WIDTH = 16, BLOCK = 16 };
    struct request request = normal_request(random, ATTN_F32, 2, ROWS, ROWS, WIDTH);
    for (size_t row = 0; row < 2 * (size_t)ROWS; row++) {
        tensor_set(request.q, row * WIDTH, 4);
        tensor_set(request.k, row * WIDTH, row / BLOCK % 4 == 1 ? 6 : 0);
    }
    request.options.block_size = BLOCK;
    request.options.sparse = ATTN_XATTENTION;
    request.options.sparse_stride = 1;
    request.options.return_block_mask = true;
    return request;
}

static struct metrics check_blocks(attn_engine *engine, struct request request, const char *label)
{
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
    if (first.metrics.sparse == ATTN_XATTENTION)
        ck_assert_msg(same_bits(run_request(engine, &request).outputs.output, first.outputs.output),
                      "%s: the returned blocks give other bits", label);
    return first.metrics;
}

START_TEST(the_output_is_attention_over_the_returned_blocks_whatever_scratch_holds)
{
    attn_engine *engine = engine_new(_i, 1);
    struct seeded_case each = seeded_case(_i, 0);
    struct metrics peaked = check_blocks(engine, peaked_request(&each.random), each.label);
    ck_assert_int_eq(peaked.sparse, ATTN_XATTENTION);
    ck_assert_int_le(peaked.blocks_computed, peaked.blocks_total / 2);
    for (long i = 1; i <= seed_count() / 5; i++, tensors_release()) {
        each = seeded_case(_i, i);
        check_blocks(engine, sparse_request(&each.random), each.label);
    }
    attn_engine_destroy(engine);
}
END_TEST

/* Returns the number of reruns. */
static int check_budget(attn_engine *engine, struct request request, double budget,
                        const char *label)
{
    request.options.out_dtype = ATTN_F64;
    request.options.verify = ATTN_FULL;
    request.options.max_rel_l2 = budget;
    struct result result = run_request(engine, &request);
    attn_accuracy claimed = result.metrics.accuracy;
    attn_tensor exact = naive_output(&request);
    double error = same_bits(result.outputs.output, exact)
                       ? 0 /* all may be hidden */
                       : measure(result.outputs.output, exact).rel_l2;
    ck_assert_msg(claimed.budget_met && error <= budget && fabs(error - claimed.rel_l2) <= 1e-13,
                  "%s: the error is %g, and is given as %g, for a budget of %g", label, error,
                  claimed.rel_l2, budget);
    return claimed.retries;
}

START_TEST(with_a_full_check_a_budget_is_a_guarantee)
{
    static const double budgets[] = {1e-12, 1e-2, 1e-7, 0.1, 1e-5, 1e-3};
    attn_engine *engine = engine_new(_i, 3);
    struct seeded_case each = seeded_case(_i, 0);
    struct request peaked = peaked_request(&each.random);
    ck_assert_int_eq(check_budget(engine, peaked, 1, each.label), 0);
    ck_assert_int_eq(check_budget(engine, peaked, 1e-5, each.label), 1);  /* dense */
    ck_assert_int_eq(check_budget(engine, peaked, 1e-12, each.label), 2); /* and then f64 */
    for (long i = 1; i <= seed_count() / 8; i++, tensors_release()) {
        each = seeded_case(_i, i);
        check_budget(engine, sparse_request(&each.random), budgets[i % COUNT(budgets)], each.label);
    }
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
