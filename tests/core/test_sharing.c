/* Sequences that share pages attend to them together, and get what they would get alone. */
#include "caches.h"
#include "files.h"

enum { SEQUENCES = 7, KV_HEADS = 2, MOST_KEYS = 900, WIDTH = 24 };

static void copy_tokens(attn_tensor tensor, int64_t from, int64_t to, int64_t tokens)
{
    size_t row = WIDTH * attn_dtype_size(tensor.dtype), sequence = MOST_KEYS * KV_HEADS * row;
    memcpy((char *)tensor.data + (size_t)to * sequence,
           (char *)tensor.data + (size_t)from * sequence, (size_t)tokens * KV_HEADS * row);
}

static attn_tensor tokens_of(attn_tensor tensor, int64_t batch, int64_t first, int64_t end)
{
    char *data = (char *)tensor.data + tensor_index(tensor, ATTN_BLHD, batch, 0, first, 0) *
                                           attn_dtype_size(tensor.dtype);
    return (attn_tensor){data, tensor.dtype, 3, {end - first, KV_HEADS, WIDTH}};
}

/* Each sequence is a fork of an earlier one, at a random length, and then goes its own way. */
static void grow_tree(attn_engine *engine, attn_cache *cache, const struct request *request,
                      struct random *random)
{
    for (int64_t b = 0; b < SEQUENCES; b++) {
        attn_fork fork = {random_between(random, 0, max64(b - 1, 0)), b, 0, false};
        attn_error error;
        if (b > 0 && random_chance(random, 0.9)) {
            int64_t most = (int64_t)tensor_get(request->kv_lens, (size_t)fork.from);
            fork.length = min64(random_between(random, 200, MOST_KEYS), most);
            ck_assert_int_eq(attn_cache_fork(cache, &fork, &error), ATTN_OK);
            copy_tokens(request->k, fork.from, b, fork.length);
            copy_tokens(request->v, fork.from, b, fork.length);
        }
        int64_t end = b ? random_between(random, max64(fork.length, 1), MOST_KEYS) : MOST_KEYS;
        tensor_set(request->kv_lens, (size_t)b, (double)end);
        struct request write = write_of(cache, tokens_of(request->k, b, fork.length, end),
                                        tokens_of(request->v, b, fork.length, end), fork.length);
        write.options.layout = ATTN_BLHD;
        write.seq_ids = VECTOR(ATTN_I64, (double)b);
        if (end > fork.length)
            run_request(engine, &write);
    }
}

static struct request random_step(struct random *random)
{
    static const int64_t groups[] = {1, 4, 7}, tokens[] = {1, 1, 3, 9},
                         windows[] = {-1, -1, 100, 500};
    int64_t heads = KV_HEADS * RANDOM_PICK(random, groups), rows = RANDOM_PICK(random, tokens);
    struct request request =
        request_of(normal(TENSOR(ATTN_BF16, SEQUENCES, rows, heads, WIDTH), random),
                   normal(TENSOR(ATTN_BF16, SEQUENCES, MOST_KEYS, KV_HEADS, WIDTH), random),
                   normal(TENSOR(ATTN_BF16, SEQUENCES, MOST_KEYS, KV_HEADS, WIDTH), random));
    request.kv_lens = TENSOR(ATTN_I64, SEQUENCES);
    request.q_lens = TENSOR(ATTN_I64, SEQUENCES);
    for (size_t b = 0; b < SEQUENCES; b++)
        tensor_set(request.q_lens, b, (double)min64(random_between(random, 0, 4 * rows), rows));
    request.options.layout = ATTN_BLHD;
    request.options.align = ATTN_BOTTOM_RIGHT;
    request.options.scale = NAN;
    request.options.causal = random_chance(random, 0.5);
    request.options.window_left = RANDOM_PICK(random, windows);
    request.options.softmax = random_chance(random, 0.3) ? ATTN_FAST : ATTN_ACCURATE;
    request.options.precision = random_chance(random, 0.3) ? ATTN_F32 : ATTN_NO_DTYPE;
    if (random_chance(random, 0.3))
        request.sinks = normal(TENSOR(ATTN_F32, heads), random);
    if (random_chance(random, 0.3))
        request.alibi_slopes = filled(TENSOR(ATTN_F32, heads), 0.01);
    if (random_chance(random, 0.3))
        request.mask = normal(TENSOR(ATTN_F32, SEQUENCES, 1, 1, MOST_KEYS), random);
    return request;
}

static struct request over_cache(struct request request, attn_cache *cache)
{
    request.k = request.v = request.kv_lens = (attn_tensor){0};
    request.cache = cache;
    return request;
}

START_TEST(a_tree_of_forks_matches_naive_attention)
{
    attn_engine *engine = engine_new(_i, 3);
    for (long seed = 0; seed < seed_count() / 8; seed++, tensors_release()) {
        struct seeded_case each = seeded_case(_i, seed);
        struct request request = random_step(&each.random);
        attn_cache *cache = cache_new(
            engine, (attn_cache_geometry){1, KV_HEADS, WIDTH, WIDTH, cache_dtypes[seed % 4]});
        grow_tree(engine, cache, &request, &each.random);
        struct request step = over_cache(request, cache);
        struct result result = run_request(engine, &step);
        request = stateless_twin(request, cache);
        assert_matches_naive(&request, &result, each.label);
        attn_cache_destroy(cache);
    }
    attn_engine_destroy(engine);
}
END_TEST

START_TEST(forks_share_one_product_and_a_nan_stays_with_those_who_see_it)
{
    enum { FORKS = 24, KV_ROWS = 10 * KEY_TILE };
    attn_engine *engine = engine_new(_i, 2);
    struct random random = random_seeded(1);
    attn_cache *cache = cache_new(engine, (attn_cache_geometry){1, 1, 8, 8, ATTN_F32});
    struct request write = write_of(cache, normal(TENSOR(ATTN_F32, KV_ROWS, 8), &random),
                                    normal(TENSOR(ATTN_F32, KV_ROWS, 8), &random), 0);
    tensor_set(write.v, 0, NAN);
    run_request(engine, &write);
    for (int64_t to = 1; to < FORKS; to++)
        attn_cache_fork(cache, &(attn_fork){0, to, -1, false}, &(attn_error){0});
    struct request step = {.q = normal(TENSOR(ATTN_F32, FORKS, 1, 1, 8), &random),
                           .mask = filled(TENSOR(ATTN_BOOL, FORKS, 1, 1, KV_ROWS), 1),
                           .options = options_default(),
                           .cache = cache};
    for (size_t b = 1; b < FORKS; b++)
        tensor_set(step.mask, b * KV_ROWS, 0);
    step.options.verify = ATTN_FULL;
    struct result result = run_request(engine, &step);
    assert_contains(result.metrics.kernel, "wide");
    ck_assert_int_eq(result.metrics.accuracy.nonfinite, 1);
    ck_assert_double_le(result.metrics.accuracy.rel_l2, 2e-6);
    attn_cache_destroy(cache);
    attn_engine_destroy(engine);
}
END_TEST

void sharing_tests(TCase *tests)
{
    tcase_add_loop_test(tests, a_tree_of_forks_matches_naive_attention, 0, backend_count());
    tcase_add_loop_test(tests, forks_share_one_product_and_a_nan_stays_with_those_who_see_it, 0,
                        backend_count());
}
