/* Keys that get centres and gains, on every backend. tests/e2e/test_real_keys.py has their
 * accuracy.
 */
#include "caches.h"
#include "core/cache/cache.h"
#include "core/cache/export.h"
#include "core/pages/page_image.h"
#include "files.h"

#include <stdio.h>
#include <stdlib.h>

enum { HEADS = 2, PADDING = 70 };

struct shape {
    const char *dtype;
    int width, value_width;
    bool latent;
};

static struct shape random_shape(struct random *random)
{
    static const int widths[] = {37, 64, 80, 128};
    int width = RANDOM_PICK(random, widths);
    return (struct shape){random_chance(random, 0.5) ? "int8" : "int4", width,
                          random_chance(random, 0.5) ? width : width - 16,
                          random_chance(random, 0.4)};
}

static attn_cache *open_cache(attn_engine *engine, struct shape shape)
{
    char sizes[2][16];
    snprintf(sizes[0], sizeof sizes[0], "%d", shape.width);
    snprintf(sizes[1], sizeof sizes[1], "%d", shape.value_width);
    const char *const fields[] = {"layers",
                                  "1",
                                  "kv_heads",
                                  "2",
                                  "head_dim",
                                  sizes[0],
                                  "value_dim",
                                  sizes[1],
                                  "dtype",
                                  shape.dtype,
                                  "sketch",
                                  "true",
                                  "value_from_key",
                                  shape.latent ? "true" : "false",
                                  NULL};
    attn_cache *cache;
    attn_error error;
    ck_assert_msg(attn_cache_open(engine, fields, &cache, &error) == ATTN_OK, "%s", error.message);
    return cache;
}

enum { LARGE = 60 };

static bool is_large(size_t channel)
{
    return channel % 31 == 2;
}

/* Padding with an offset of its own, a sink, and then keys with another offset and large channels.
 */
static struct request write_for(attn_cache *cache, struct shape shape, int64_t keys,
                                struct random *random)
{
    attn_tensor k = normal(TENSOR(ATTN_F32, HEADS, keys, shape.width), random),
                v = normal(TENSOR(ATTN_F32, HEADS, keys, shape.value_width), random);
    for (size_t i = 0; i < tensor_count(k); i++) {
        size_t channel = i % (size_t)shape.width, token = i / (size_t)shape.width % (size_t)keys;
        if (token < PADDING)
            tensor_set(k, i, tensor_get(k, i) + 9);
        else if (token > PADDING && is_large(channel))
            tensor_set(k, i, (tensor_get(k, i) + 4) * LARGE);
    }
    return write_of(cache, k, shape.latent ? (attn_tensor){0} : v, 0);
}

/* Each format's rounding of the products, as docs/accuracy.md has it, on logits of up to 10. */
static double allowed_error(attn_dtype precision, int64_t rows)
{
    return precision == ATTN_F32 ? 2e-5 : precision == ATTN_I8 ? 6e-2 : rows > 16 ? 1e-2 : 1e-3;
}

START_TEST(every_kernel_makes_up_for_centres_and_gains)
{
    static const attn_dtype precisions[] = {ATTN_F32, ATTN_BF16, ATTN_I8};
    static const int64_t queries[] = {1, 2, 5, 40};
    attn_engine *engine = engine_new(_i, 2);
    for (long seed = 0; seed < 8; seed++, tensors_release()) {
        struct random random = random_seeded((uint64_t)(_i * 1000L + seed));
        struct shape shape = random_shape(&random);
        attn_cache *cache = open_cache(engine, shape);
        int64_t keys = random_between(&random, 200, 330), rows = 3 * queries[seed % 4];
        struct request write = write_for(cache, shape, keys, &random);
        tensor_set(write.k, 30 * (size_t)shape.width, NAN);
        run_request(engine, &write);
        attn_sequence_data data = exported(cache, 0);
        ck_assert_int_eq(sequence_data_version(&data), 3);

        struct request step = {
            .q = normal(TENSOR(ATTN_F32, 3L * HEADS, rows / 3, shape.width), &random),
            .mask = filled(TENSOR(ATTN_BOOL, keys), 1),
            .options = options_default(),
            .cache = cache};
        for (size_t i = 0; i < tensor_count(step.q); i++)
            tensor_set(step.q, i,
                       tensor_get(step.q, i) / (is_large(i % (size_t)shape.width) ? LARGE : 1));
        for (size_t j = 0; j < (seed < 4 ? PADDING : 31); j++)
            tensor_set(step.mask, j, 0);
        step.options.causal = true;
        step.options.softcap = random_chance(&random, 0.3) ? 5 : 0;
        step.options.verify = ATTN_FULL;
        for (size_t i = 0; i < COUNT(precisions); i++) {
            step.options.precision = precisions[i];
            struct metrics metrics = run_request(engine, &step).metrics;
            ck_assert_msg(metrics.accuracy.rel_l2 < allowed_error(metrics.precision, rows) &&
                              !metrics.rows_redone && !metrics.accuracy.nonfinite,
                          "%s, seed %ld, %s: %g", backend_label(_i), seed, metrics.kernel,
                          metrics.accuracy.rel_l2);
        }
        attn_cache_destroy(cache);
    }
    attn_engine_destroy(engine);
}
END_TEST

/* Fills the pages that the cache will take next. */
static void poison_pages(attn_cache *cache, int byte)
{
    enum { PAGES = 8 };
    for (int64_t t = 0; t < cache->track_count; t++) {
        struct page *pages[PAGES];
        size_t bytes = page_bytes(&cache->tracks[t].layout);
        for (int i = 0; i < PAGES; i++) {
            struct allocator allocator = {&cache->account, 0, &(struct control){0}};
            ck_assert_int_eq(page_take(allocator, bytes, &pages[i], &(attn_error){0}), ATTN_OK);
            memset(pages[i]->data, byte, bytes);
        }
        pages_release(&cache->account, pages, PAGES);
    }
}

static attn_tensor image_of_last_page(attn_cache *cache, int64_t length)
{
    const struct page_layout *layout = &cache->tracks[0].layout;
    attn_tensor image = filled(TENSOR(ATTN_U8, (int64_t)page_bytes(layout)), 0);
    page_image(layout, cache_find(cache, 0)->tracks[0].pages[(length - 1) / KEY_TILE],
               (int)((length - 1) % KEY_TILE + 1), image.data);
    return image;
}

/* One cache gets just the first tokens. The other gets as many as int4 keeps copies of, and is then
 * cut back. */
START_TEST(nothing_stale_leaves_a_page)
{
    static const int64_t lengths[] = {1, PADDING, PADDING + 1, PADDING + 2, PADDING + 9, 126};
    struct random random = random_seeded((uint64_t)_i);
    struct shape shape = random_shape(&random);
    int64_t length = lengths[(size_t)_i % COUNT(lengths)];
    struct request write = write_for(NULL, shape, 127, &random);
    attn_sequence_data data[2];
    attn_tensor images[2];
    for (int i = 0; i < 2; i++) {
        attn_engine *engine = engine_new(0, 1);
        write.cache = open_cache(engine, shape);
        poison_pages(write.cache, i ? 0xff : 0x3c);
        write.options.position = 0;
        write.kv_lens = filled(TENSOR(ATTN_I64, 1), i ? 127 : (double)length);
        run_request(engine, &write);
        write.options.position = length;
        write.kv_lens = filled(TENSOR(ATTN_I64, 1), 0);
        run_request(engine, &write);
        data[i] = exported(write.cache, 0);
        images[i] = image_of_last_page(write.cache, length);
        attn_cache_destroy(write.cache);
        attn_engine_destroy(engine);
    }
    ck_assert(same_data(data[0], data[1]));
    ck_assert(same_bits(images[0], images[1]));
}
END_TEST

void transform_tests(TCase *tests)
{
    tcase_add_loop_test(tests, every_kernel_makes_up_for_centres_and_gains, 0, backend_count());
    tcase_add_loop_test(tests, nothing_stale_leaves_a_page, 0, 24);
}
