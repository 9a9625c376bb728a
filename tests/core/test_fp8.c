/* Keys and values in fp8, which are read as they lie. */
#include "files.h"

START_TEST(fp8_matches_naive_attention)
{
    static const attn_dtype dtypes[] = {ATTN_F8_E4M3, ATTN_F8_E5M2},
                            queries[] = {ATTN_F32, ATTN_BF16, ATTN_F16};
    attn_engine *engine = engine_new(_i, 2);
    for (long seed = 0; seed < seed_count() / 2; seed++, tensors_release()) {
        struct seeded_case each = seeded_case(_i, seed);
        struct random *random = &each.random;
        int64_t keys = random_between(random, 1, 150), rows = seed % 4 ? 1 + seed % 5 : 40,
                width =
                    seed % 5 ? 16 * random_between(random, 1, 8) : random_between(random, 1, 80);
        struct request request = {
            options_default(), normal(TENSOR(queries[seed % 3], 2, rows, width), random),
            normal(TENSOR(dtypes[seed % 2], 1, keys, width), random),
            .v = normal(TENSOR(dtypes[random_chance(random, 0.5)], 1, keys, width), random)};
        request.options.causal = random_chance(random, 0.5);
        request.options.align = ATTN_BOTTOM_RIGHT;
        request.options.precision = seed % 7 == 6 ? ATTN_F64 : ATTN_NO_DTYPE;
        struct result result = run_request(engine, &request);
        assert_matches_naive(&request, &result, each.label);
        ck_assert_int_eq(result.metrics.rows_redone, 0);
    }
    attn_engine_destroy(engine);
}
END_TEST

/* The first query sees only zeros, and the second only the codes. */
START_TEST(every_code_is_read_exactly_and_a_hidden_nan_does_no_harm)
{
    enum { CODES = 256 };
    attn_engine *engine = engine_new(_i, 1);
    for (attn_dtype dtype = ATTN_F8_E4M3; dtype <= ATTN_F8_E5M2; dtype++)
        for (int first = 0; first < CODES; first += 8, tensors_release()) {
            attn_tensor v = filled(TENSOR(dtype, 2, 16), 0);
            for (int d = 0; d < 16; d++)
                ((uint8_t *)v.data)[16 + d] = (uint8_t)(first + d % 8);
            struct request request =
                request_of(filled(TENSOR(ATTN_F32, 2, 2), 0), filled(TENSOR(dtype, 2, 2), 0), v);
            request.options.causal = true;
            attn_tensor output = run_request(engine, &request).outputs.output;
            for (size_t i = 0; i < tensor_count(v); i++) {
                double found = 2 * tensor_get(output, i), wanted = tensor_get(v, i);
                ck_assert_msg(found == wanted || (isnan(found) && isnan(wanted)), "%s: %g, not %g",
                              backend_label(_i), found, wanted);
            }
        }
    attn_engine_destroy(engine);
}
END_TEST

START_TEST(every_backend_stores_the_nearest_code)
{
    const struct row_ops *ops = backend_of(_i).ops;
    for (attn_dtype dtype = ATTN_F8_E4M3; dtype <= ATTN_F8_E5M2; dtype++)
        for (int bits = 0; bits < 1 << 16; bits += 2) {
            double most = dtype == ATTN_F8_E4M3 ? 448 : 57344;
            float row[2];
            char codes[2];
            for (int i = 0; i < 2; i++)
                row[i] = (float)attn_load(&(uint16_t){(uint16_t)(bits + i)}, ATTN_BF16, 0);
            ops->store(codes, dtype, row, 1, 2);
            for (size_t i = 0; i < 2; i++) {
                double found = attn_load(codes, dtype, i);
                if (isnan(row[i]) ? !isnan(found)
                                  : found != round_to(dtype, fmax(-most, fmin(row[i], most))))
                    ck_abort_msg("%s stores %g as %g", backend_label(_i), row[i], found);
            }
        }
}
END_TEST

void fp8_tests(TCase *tests)
{
    tcase_add_loop_test(tests, fp8_matches_naive_attention, 0, backend_count());
    tcase_add_loop_test(tests, every_code_is_read_exactly_and_a_hidden_nan_does_no_harm, 0,
                        backend_count());
    tcase_add_loop_test(tests, every_backend_stores_the_nearest_code, 0, backend_count());
}
