/* Properties that hold for any request, on seeded random ones. */
#include "files.h"
#include "naive.h"

typedef void property(attn_engine *engine, struct request *request, struct random *random,
                      const char *label);

static void for_random_requests(int backend, property *holds)
{
    attn_engine *engines[] = {engine_new(backend, 1), engine_new(backend, 5)};
    for (long i = 0; i < seed_count() + seed_count() / 8; i++) {
        struct seeded_case each = seeded_case(backend, i);
        struct request request =
            (i < seed_count() ? random_request : random_token_major_step)(&each.random);
        holds(engines[i % 3 != 0], &request, &each.random, each.label);
        tensors_release();
    }
    attn_engine_destroy(engines[0]);
    attn_engine_destroy(engines[1]);
}

static void matches_naive(attn_engine *engine, struct request *request, struct random *random,
                          const char *label)
{
    (void)random;
    struct result result = run_request(engine, request);
    assert_matches_naive(request, &result, label);
    ck_assert_msg(result.metrics.rows_redone == 0, "%s left the fast path", label);
}

static void fill_row(attn_tensor tensor, attn_layout layout, int64_t batch, int64_t head,
                     int64_t row, double value)
{
    for (int64_t d = 0; d < tensor.shape[3]; d++)
        tensor_set(tensor, tensor_index(tensor, layout, batch, head, row, d), value);
}

static bool anyone_sees(const struct naive *naive, int64_t batch, int64_t kv_head, int64_t key)
{
    int64_t group = naive->q_heads / naive->kv_heads;
    for (int64_t row = 0; row < group * naive->q_rows; row++)
        if (naive_sees(naive, batch, kv_head * group + row % group, row / group, key))
            return true;
    return false;
}

static void hidden_has_no_effect(attn_engine *engine, struct request *request,
                                 struct random *random, const char *label)
{
    static const double garbage[] = {NAN, INFINITY, -INFINITY, 1e4};
    struct result clean = run_request(engine, request);
    struct naive naive = naive_of(request);
    for (int64_t plane = 0; plane < naive.batch * naive.kv_heads; plane++)
        for (int64_t key = 0, b = plane / naive.kv_heads, h = plane % naive.kv_heads;
             key < naive.kv_rows; key++)
            if (!anyone_sees(&naive, b, h, key)) {
                fill_row(request->k, request->options.layout, b, h, key,
                         RANDOM_PICK(random, garbage));
                fill_row(request->v, request->options.layout, b, h, key,
                         RANDOM_PICK(random, garbage));
            }
    for (int64_t plane = 0; request->q_lens.dtype && plane < naive.batch * naive.q_heads; plane++)
        for (int64_t b = plane / naive.q_heads, i = (int64_t)tensor_get(request->q_lens, (size_t)b);
             i < naive.q_rows; i++)
            fill_row(request->q, request->options.layout, b, plane % naive.q_heads, i, NAN);
    naive_free(&naive);
    struct result dirty = run_request(engine, request);
    ck_assert_msg(same_bits(clean.outputs.output, dirty.outputs.output) &&
                      same_bits(clean.outputs.lse, dirty.outputs.lse) &&
                      clean.metrics.accuracy.rel_l2 == dirty.metrics.accuracy.rel_l2,
                  "%s: hidden garbage changed the result", label);
}

static void nan_reaches_who_sees_it(attn_engine *engine, struct request *request,
                                    struct random *random, const char *label)
{
    attn_tensor operands[] = {request->q, request->k, request->v, request->v};
    for (int i = 0; i < 2; i++) {
        attn_tensor victim = RANDOM_PICK(random, operands);
        tensor_set(victim, (size_t)random_between(random, 0, (int64_t)tensor_count(victim) - 1),
                   NAN);
    }
    struct result result = run_request(engine, request);
    assert_matches_naive(request, &result, label);
    int64_t nans = 0;
    for (size_t i = 0, count = tensor_count(result.outputs.output); i < count; i++)
        nans += isnan(tensor_get(result.outputs.output, i)) != 0;
    ck_assert_msg(result.metrics.accuracy.nonfinite == nans, "%s: miscounted NaN", label);
}

static void block_mask_round_trips(attn_engine *engine, struct request *request,
                                   struct random *random, const char *label)
{
    (void)random;
    request->options.return_block_mask = true;
    struct result first = run_request(engine, request);
    int64_t kept = 0;
    for (size_t i = 0, count = tensor_count(first.outputs.block_mask); i < count; i++)
        kept += (int64_t)tensor_get(first.outputs.block_mask, i);
    request->block_mask = first.outputs.block_mask;
    request->options.return_block_mask = false;
    struct result second = run_request(engine, request);
    ck_assert_msg(kept == first.metrics.blocks_computed && kept == second.metrics.blocks_computed &&
                      first.metrics.flops == second.metrics.flops,
                  "%s: the returned block mask is not the one that was used", label);
}

START_TEST(every_row_matches_naive_attention)
{
    for_random_requests(_i, matches_naive);
}
END_TEST

START_TEST(hidden_garbage_changes_no_bit)
{
    for_random_requests(_i, hidden_has_no_effect);
}
END_TEST

/* Garbage makes the loop read a dense copy of values whose own rows lie far apart. */
START_TEST(hidden_garbage_changes_no_bit_among_many_heads)
{
    enum { TOKENS = 100, KV_HEADS = 4, WIDTH = 64 };
    attn_engine *engine = engine_new(_i, 1);
    for (int64_t group = 1; group <= 4; group++) {
        struct seeded_case each = seeded_case(_i, group);
        struct request request = {
            options_default(),
            normal(TENSOR(ATTN_F32, 1, 1, KV_HEADS * group, WIDTH), &each.random),
            normal(TENSOR(ATTN_F16, 1, TOKENS, KV_HEADS, WIDTH), &each.random),
            normal(TENSOR(ATTN_F16, 1, TOKENS, KV_HEADS, WIDTH), &each.random),
            .mask = TENSOR(ATTN_BOOL, TOKENS)};
        request.options.layout = ATTN_BLHD;
        for (size_t key = 0; key < TOKENS; key++)
            tensor_set(request.mask, key, key % 5 != 0);
        hidden_has_no_effect(engine, &request, &each.random, each.label);
        tensors_release();
    }
    attn_engine_destroy(engine);
}
END_TEST

START_TEST(visible_nan_reaches_just_the_rows_that_see_it)
{
    for_random_requests(_i, nan_reaches_who_sees_it);
}
END_TEST

START_TEST(the_returned_block_mask_hides_nothing_more)
{
    for_random_requests(0, block_mask_round_trips);
}
END_TEST

void random_tests(TCase *tests)
{
    tcase_add_loop_test(tests, every_row_matches_naive_attention, 0, backend_count());
    tcase_add_loop_test(tests, hidden_garbage_changes_no_bit, 0, backend_count());
    tcase_add_loop_test(tests, hidden_garbage_changes_no_bit_among_many_heads, 0, backend_count());
    tcase_add_loop_test(tests, visible_nan_reaches_just_the_rows_that_see_it, 0, backend_count());
    tcase_add_test(tests, the_returned_block_mask_hides_nothing_more);
}
