/* Which kernel runs, the check at start-up, the plain-C instructions, and int8 products. */
#include "core/api/engine.h"
#include "core/plan/engine.h"
#include "files.h"
#include "tests/plain/plain.h"

#ifdef __x86_64__

enum {
    HASWELL = CPU_AVX2,
    SKYLAKE = HASWELL | CPU_AVX512,
    ZEN_4 = SKYLAKE | CPU_AVX512_VNNI | CPU_AVX512_BF16,
    SAPPHIRE_RAPIDS = ZEN_4 | CPU_AVX2_VNNI | CPU_AMX,
};

static const struct dispatch {
    struct cpu cpu;
    int rows;
    attn_dtype stored, precision;
    const char *kernel;
} choices[] = {
    {{.features = 0}, 64, ATTN_BF16, ATTN_I8, "wide_sgemm_portable"},
    {{.features = HASWELL}, 64, ATTN_BF16, ATTN_BF16, "wide_int16_avx2"},
    {{.features = HASWELL}, 64, ATTN_F32, ATTN_F32, "wide_f32_avx2"},
    {{.features = HASWELL | CPU_AVX2_VNNI}, 64, ATTN_F16, ATTN_I16, "wide_int16_avx2_vnni"},
    {{.features = SKYLAKE}, 64, ATTN_F16, ATTN_I16, "wide_f32_avx512"},
    {{.features = ZEN_4}, 64, ATTN_F16, ATTN_I16, "wide_int16_avx512"},
    {{.features = ZEN_4}, 4, ATTN_F16, ATTN_I16, "narrow_f32_avx512"},
    {{.features = HASWELL}, 64, ATTN_BF16, ATTN_I8, "wide_int8_avx2"},
    {{.features = HASWELL | CPU_AVX2_VNNI}, 64, ATTN_F32, ATTN_I8, "wide_int8_avx2_vnni"},
    {{.features = HASWELL}, 4, ATTN_I8, ATTN_BF16, "narrow_int16_avx2"},
    {{.features = HASWELL}, 4, ATTN_I4, ATTN_BF16, "narrow_int16_avx2"},
    {{.features = HASWELL}, 4, ATTN_I4, ATTN_I8, "narrow_int8_avx2"},
    {{.features = ZEN_4}, 4, ATTN_I4, ATTN_BF16, "narrow_int4_avx512"},
    {{.features = HASWELL}, 4, ATTN_Q4_0, ATTN_BF16, "narrow_blocks_avx2"},
    {{.features = SKYLAKE}, 4, ATTN_Q8_0, ATTN_BF16, "narrow_blocks_avx2"},
    {{.features = ZEN_4}, 4, ATTN_Q8_0, ATTN_BF16, "narrow_blocks_avx512"},
    {{.features = ZEN_4}, 4, ATTN_Q8_0, ATTN_F32, "narrow_f32_avx512"},
    {{.features = SKYLAKE}, 64, ATTN_BF16, ATTN_BF16, "wide_f32_avx512"},
    {{.features = ZEN_4}, 64, ATTN_BF16, ATTN_BF16, "wide_bf16_avx512"},
    {{.features = ZEN_4}, 64, ATTN_BF16, ATTN_F32, "wide_f32_avx512"},
    {{.features = ZEN_4}, 64, ATTN_BF16, ATTN_I8, "wide_int8_avx512"},
    {{.features = ZEN_4}, 4, ATTN_BF16, ATTN_I8, "narrow_bf16_avx512"},
    {{.features = ZEN_4}, 4, ATTN_I8, ATTN_BF16, "narrow_int16_avx512"},
    {{SAPPHIRE_RAPIDS, .slow = CPU_AVX512_BF16}, 64, ATTN_BF16, ATTN_BF16, "wide_bf16_amx"},
    {{SAPPHIRE_RAPIDS, .slow = CPU_AVX512_BF16}, 64, ATTN_F16, ATTN_I8, "wide_int8_amx"},
    {{SAPPHIRE_RAPIDS, .slow = CPU_AVX512_BF16}, 4, ATTN_BF16, ATTN_BF16, "narrow_f32_avx512"},
    {{ZEN_4, CPU_AVX512_BF16, .refused = CPU_AMX}, 64, ATTN_BF16, ATTN_BF16, "wide_int16_avx512"},
};

START_TEST(each_cpu_gets_its_fastest_kernel)
{
    for (const struct dispatch *c = choices; c < choices + COUNT(choices); c++) {
        struct backend backend;
        ck_assert(backend_find(&c->cpu, "auto", &backend));
        struct work work = {c->rows, 64, 64, c->stored, c->stored, .precision = c->precision};
        ck_assert_str_eq(backend_choose(&backend, &work)->name, c->kernel);
    }
}
END_TEST

#endif

static struct request prefill(attn_dtype precision, int64_t queries, int64_t keys, int64_t width)
{
    struct random random = random_seeded((uint64_t)(queries + keys + width));
    struct request request = normal_request(&random, ATTN_F32, 1, queries, keys, width);
    request.options.precision = precision;
    request.options.verify = ATTN_FULL;
    return request;
}

static const struct kernel *sound_kernel;

static void step_without_last_key(struct tile *tile, struct step *step)
{
    step->count -= step->count > 1;
    sound_kernel->step(tile, step);
}

START_TEST(a_kernel_that_fails_at_start_up_is_left_out)
{
    struct backend backend = backend_of(_i);
    sound_kernel = backend_choose(
        &backend, &(struct work){64, 64, 64, ATTN_F32, ATTN_F32, .precision = ATTN_F32});
    struct kernel broken = *sound_kernel;
    broken.name = "wide_broken";
    broken.step = step_without_last_key;
    backend.kernels[0] = &broken;
    attn_engine *engine = engine_with(backend, 1);
    assert_contains(attn_engine_notice(engine, 0), "wide_broken is left out");
    struct request request = prefill(ATTN_F32, 40, 100, 16);
    ck_assert_str_eq(run_request(engine, &request).metrics.kernel, sound_kernel->name);
    attn_engine_destroy(engine);

    attn_error error;
    backend =
        (struct backend){backend.name, backend.simd, backend.ops, backend.sketching, {&broken}};
    ck_assert_int_eq(engine_create(&(struct engine_config){0}, &backend, &engine, &error),
                     ATTN_INVALID);
    assert_contains(error.message, "wide_broken");
}
END_TEST

/* The most that two ways of adding the same products may differ by. Intel's manual does not promise
 * the order in which AMX adds, so there the bits may differ. */
static double allowed_difference(const struct backend *plain)
{
    return strcmp(plain->name, "amx") == 0 ? 0x1p-8 : 0;
}

/* Added only for the backends whose instructions this CPU has. The others' plain versions are among
 * the backends under test, so they are held against naive attention. */
START_TEST(plain_instructions_give_what_the_hardware_gives)
{
    struct backend plain, twin;
    ck_assert(plain_backend(_i, &plain) && hardware_twin(&plain, &twin));
    attn_engine *engines[] = {engine_with(plain, 2), engine_with(twin, 2)};
    for (long seed = 0; seed < seed_count(); seed++, tensors_release()) {
        struct random random = random_seeded((uint64_t)seed);
        struct request request = random_request(&random);
        request.options.out_dtype = ATTN_F32;
        request.options.verify = ATTN_UNVERIFIED;
        attn_tensor a = run_request(engines[0], &request).outputs.output,
                    b = run_request(engines[1], &request).outputs.output;
        ck_assert_msg(same_bits(a, b) || measure(a, b).rel_l2 < allowed_difference(&plain),
                      "%s, seed %ld: they differ by %g", plain.simd, seed, measure(a, b).rel_l2);
    }
    attn_engine_destroy(engines[0]);
    attn_engine_destroy(engines[1]);
}
END_TEST

static bool has_int8(int index)
{
    struct backend backend = backend_of(index);
    struct work work = {64, 64, 64, ATTN_F32, ATTN_F32, .precision = ATTN_I8};
    return backend_choose(&backend, &work)->precision == ATTN_I8;
}

START_TEST(a_plain_backend_stands_in_for_missing_hardware)
{
    struct backend plain;
    ck_assert(plain_backend(_i, &plain));
    int found = 0;
    for (int i = 0; i < backend_count(); i++)
        found += strcmp(backend_of(i).name, plain.name) == 0 &&
                 strcmp(backend_of(i).simd, plain.simd) == 0;
    ck_assert_int_eq(found, 1);
}
END_TEST

START_TEST(int8_error_on_normal_data_is_within_3_percent_whatever_the_keys_share)
{
    static const int64_t shapes[][3] = {
        {17, 200, 16}, {33, 129, 17}, {70, 321, 80}, {20, 192, 200}};
    for (size_t i = 0; i < COUNT(shapes); i++) {
        struct request request = prefill(ATTN_I8, shapes[i][0], shapes[i][1], shapes[i][2]);
        struct result result = run_in_mode(_i, request);
        ck_assert(has_int8(_i / 2) == (result.metrics.precision == ATTN_I8));
        attn_tensor exact = naive_output(&request); /* an offset of all keys does not change it */
        ck_assert_double_le(measure(result.outputs.output, exact).rel_l2, 0.03);
        for (size_t at = 0; at < tensor_count(request.k); at += (size_t)shapes[i][2])
            tensor_set(request.k, at, tensor_get(request.k, at) + 20);
        ck_assert_double_le(measure(run_in_mode(_i, request).outputs.output, exact).rel_l2, 0.03);
    }
}
END_TEST

START_TEST(int8_keeps_the_guarantees)
{
    enum { QUERIES = 40, KV_ROWS = 200, WIDTH = 32, VICTIM = 100 * WIDTH + 3 };
    static const double extremes[] = {1e30, 1e-30, 0};
    for (size_t i = 0; i < 3 * COUNT(extremes); i++) {
        struct request request = prefill(ATTN_I8, QUERIES, KV_ROWS, WIDTH);
        attn_tensor operand = (attn_tensor[]){request.q, request.k, request.v}[i % 3];
        for (size_t at = 0; at < tensor_count(operand); at++)
            tensor_set(operand, at, tensor_get(operand, at) * extremes[i / 3]);
        ck_assert_int_eq(run_in_mode(_i, request).metrics.accuracy.nonfinite, 0);
        tensor_set(operand, i % 3 ? VICTIM : 3, NAN);
        ck_assert_int_eq(run_in_mode(_i, request).metrics.accuracy.nonfinite,
                         ((int64_t[]){WIDTH, QUERIES * WIDTH, QUERIES})[i % 3]);
    }
}
END_TEST

START_TEST(a_missed_budget_climbs_from_int8_and_auto_never_chooses_it)
{
    struct request request = prefill(ATTN_NO_DTYPE, 40, 300, 32);
    ck_assert_int_eq(run_in_mode(2 * _i, request).metrics.precision, ATTN_F32);
    request.options.precision = ATTN_I8;
    request.options.max_rel_l2 = 1e-5;
    struct metrics metrics = run_in_mode(2 * _i, request).metrics;
    ck_assert(metrics.accuracy.budget_met && metrics.precision == ATTN_F32);
    ck_assert_int_eq(metrics.accuracy.retries > 0, has_int8(_i));
}
END_TEST

void kernel_tests(TCase *tests)
{
#ifdef __x86_64__
    tcase_add_test(tests, each_cpu_gets_its_fastest_kernel);
#endif
    tcase_add_loop_test(tests, a_kernel_that_fails_at_start_up_is_left_out, 0, backend_count());
    struct backend plain;
    for (int i = 0; plain_backend(i, &plain); i++)
        if (hardware_twin(&plain, &(struct backend){0}))
            tcase_add_loop_test(tests, plain_instructions_give_what_the_hardware_gives, i, i + 1);
        else if (!getenv("ATTN_TEST_NO_PLAIN"))
            tcase_add_loop_test(tests, a_plain_backend_stands_in_for_missing_hardware, i, i + 1);
    add_mode_test(tests, int8_error_on_normal_data_is_within_3_percent_whatever_the_keys_share);
    add_mode_test(tests, int8_keeps_the_guarantees);
    tcase_add_loop_test(tests, a_missed_budget_climbs_from_int8_and_auto_never_chooses_it, 0,
                        backend_count());
}
