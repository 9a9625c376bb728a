/* int4 and centred caches on every backend. The kernels are held against naive attention over a
 * sequence that the test itself writes, in the export format of docs/caches.md. The encoders are
 * held against the unquantised inputs. */
#include "caches.h"
#include "files.h"

enum { KV_HEADS = 2, PAGE = 64, NAN_TOKEN = 100 };

static const attn_dtype precisions[] = {ATTN_F32, ATTN_BF16, ATTN_I8};

/* The bounds of docs/accuracy.md. */
static double allowed_error(attn_dtype precision)
{
    return precision == ATTN_F32 ? 2e-6 : precision == ATTN_BF16 ? 2.5e-4 : 3e-2;
}

/* A sequence in format version 2, as it is written. */
struct file {
    uint8_t *end;
    attn_tensor k, v; /* what it is to hold, and then what it does: [heads, tokens, width], f64 */
    attn_tensor centres; /* [pages, heads, head_dim] */
    uint64_t centred[16][KV_HEADS];
};

static double put_bf16(struct file *file, double value)
{
    attn_store(file->end, ATTN_BF16, 0, value);
    file->end += 2;
    return round_to(ATTN_BF16, value);
}

/* Writes a row, and rounds it to what the file then holds. */
static void put_row(struct file *file, attn_dtype dtype, double *row, int64_t width)
{
    if (dtype == ATTN_BF16) {
        for (int64_t d = 0; d < width; d++)
            row[d] = put_bf16(file, row[d]);
        return;
    }
    double largest = 0, limit = dtype == ATTN_I8 ? 127 : 7.5;
    for (int64_t d = 0; d < width; d++)
        largest = fmax(largest, fabs(row[d]));
    double scale = isnan(row[0]) ? NAN : round_to(ATTN_BF16, largest / limit);
    for (int64_t d = 0; d < width; d++) {
        int level = (int)round(fmin(fmax(row[d] / scale, -limit), limit) + limit);
        row[d] = (level - limit) * scale;
        if (dtype == ATTN_I8)
            *file->end++ = (uint8_t)(level - 127);
        else if (d % 2 == 0)
            *file->end++ = (uint8_t)level;
        else
            file->end[-1] |= (uint8_t)(level << 4);
    }
    put_bf16(file, scale);
}

static double *row_of(attn_tensor tensor, int64_t outer, int64_t inner)
{
    return (double *)tensor.data + (outer * tensor.shape[1] + inner) * tensor.shape[2];
}

static void put_page(struct file *file, attn_dtype dtype, int64_t page)
{
    int64_t head_dim = file->k.shape[2];
    for (int64_t head = 0; dtype != ATTN_BF16 && head < KV_HEADS; head++) {
        memcpy(file->end, &file->centred[page][head], sizeof(uint64_t));
        file->end += sizeof(uint64_t);
        double *centre = row_of(file->centres, page, head);
        for (int64_t d = 0; d < round_up(head_dim, 32); d++)
            if (d < head_dim)
                centre[d] = put_bf16(file, centre[d]);
            else
                put_bf16(file, 0);
    }
    for (int64_t token = page * PAGE; token < min64(file->k.shape[1], (page + 1) * PAGE); token++)
        for (int64_t head = 0; head < KV_HEADS; head++) {
            put_row(file, dtype, row_of(file->k, head, token), head_dim);
            put_row(file, dtype, row_of(file->v, head, token), file->v.shape[2]);
        }
}

/* Imports the f64 tensors k and v, with random centres, as sequence 0 of a new cache. They become
 * what the cache holds, with the keys rotated. */
static attn_cache *imported_cache(attn_engine *engine, attn_dtype dtype, attn_tensor k,
                                  attn_tensor v, struct random *random)
{
    int64_t tokens = k.shape[1], pages = ceil_div(tokens, PAGE), latest = tokens / PAGE - 1;
    attn_tensor rows = TENSOR(ATTN_U8, 4 * (int64_t)(tensor_count(k) + tensor_count(v)) +
                                           16 * tokens + 4096 * pages);
    struct file file = {
        rows.data, k, v, normal(TENSOR(ATTN_F64, pages, KV_HEADS, k.shape[2]), random), {{0}}};
    for (int64_t token = 0; token < tokens; token++)
        for (int64_t head = 0; head < KV_HEADS; head++)
            file.centred[token / PAGE][head] |= (uint64_t)random_chance(random, 0.8)
                                                << token % PAGE;
    for (size_t i = 0; i < tensor_count(file.centres); i++)
        tensor_set(file.centres, i, 0.5 + 0.1 * tensor_get(file.centres, i));

    for (int64_t page = 0; page < pages; page++)
        put_page(&file, dtype, page);
    /* The copies differ from the codes, so that reading the wrong ones shows. */
    for (int64_t page = 0; dtype == ATTN_I4 && page < pages; page = page ? page + 1 : latest) {
        for (int64_t token = page * PAGE; token < min64(tokens, (page + 1) * PAGE); token++)
            row_of(k, 0, token)[0] += 0.25, row_of(v, 0, token)[0] += 0.25;
        put_page(&file, ATTN_BF16, page);
    }
    for (int64_t token = 0; token < tokens; token++)
        for (int64_t head = 0; head < KV_HEADS; head++)
            for (int64_t d = 0;
                 file.centred[token / PAGE][head] >> token % PAGE & 1 && d < k.shape[2]; d++)
                row_of(k, head, token)[d] += row_of(file.centres, token / PAGE, head)[d];

    attn_cache *cache = cache_with(
        engine, (attn_cache_geometry){1, KV_HEADS, k.shape[2], v.shape[2], dtype}, "center_keys");
    attn_error error;
    int64_t empty;
    assert_ok(attn_cache_begin(cache, &empty, &error), error);
    attn_sequence_data data = exported(cache, empty); /* for its `design` */
    listed(data.lengths, VALUES((double)tokens, 0, (double)tokens, (double)(latest * PAGE)));
    data.k = (attn_tensor){rows.data, ATTN_U8, 1, {file.end - (uint8_t *)rows.data}};
    assert_ok(attn_cache_import(cache, 0, &data, &error), error);
    return cache;
}

/* The step reads a cache that holds k and v. Its output, and the verifier's word on it. */
static void assert_each_precision(attn_engine *engine, struct request step, attn_tensor k,
                                  attn_tensor v, const char *label)
{
    struct request twin = step;
    twin.q = rotated(step.q);
    twin.k = k;
    twin.v = v;
    twin.options.align = ATTN_BOTTOM_RIGHT;
    attn_tensor exact = naive_output(&twin);
    step.options.verify = ATTN_FULL;
    for (size_t i = 0; i < COUNT(precisions); i++) {
        step.options.precision = precisions[i];
        struct result result = run_request(engine, &step);
        double error = measure(result.outputs.output, exact).rel_l2,
               claimed = result.metrics.accuracy.rel_l2;
        ck_assert_msg(error < allowed_error(result.metrics.precision) &&
                          fabs(claimed - error) < allowed_error(ATTN_F32) &&
                          !result.metrics.rows_redone,
                      "%s: %s has an error of %g, which is given as %g", label,
                      result.metrics.kernel, error, claimed);
    }
}

static attn_tensor offset_by(attn_tensor tensor, double offset)
{
    for (size_t i = 0, count = tensor_count(tensor); i < count; i++)
        tensor_set(tensor, i, tensor_get(tensor, i) + offset);
    return tensor;
}

START_TEST(every_kernel_reads_what_the_format_defines)
{
    static const int64_t widths[] = {1, 7, 32, 64, 80, 129}, groups[] = {1, 2, 3, 5},
                         tokens[] = {1, 1, 3, 20};
    attn_engine *engine = engine_new(_i, 2);
    for (long seed = 0; seed < seed_count() / 6; seed++, tensors_release()) {
        struct seeded_case each = seeded_case(_i, seed);
        struct random *random = &each.random;
        int64_t head_dim = RANDOM_PICK(random, widths), value_dim = RANDOM_PICK(random, widths),
                keys = random_between(random, 200, 400),
                heads = KV_HEADS * RANDOM_PICK(random, groups);
        attn_tensor k = normal(TENSOR(ATTN_F64, KV_HEADS, keys, head_dim), random),
                    v = normal(TENSOR(ATTN_F64, KV_HEADS, keys, value_dim), random);
        offset_by(v, 0.2); /* or a lone channel may cancel */
        row_of(k, 0, NAN_TOKEN)[0] = row_of(v, 0, NAN_TOKEN)[0] = NAN;
        struct request step = {
            .mask = filled(TENSOR(ATTN_BOOL, keys), 1),
            .options = options_default(),
            .cache = imported_cache(engine, seed % 3 ? ATTN_I4 : ATTN_I8, k, v, random)};
        step.q = normal(TENSOR(ATTN_F32, heads, RANDOM_PICK(random, tokens), head_dim), random);
        tensor_set(step.mask, NAN_TOKEN, 0);
        step.options.causal = true;
        step.options.softcap = random_chance(random, 0.3) ? 2 : 0;
        assert_each_precision(engine, step, k, v, each.label);

        step.options.precision = RANDOM_PICK(random, precisions);
        tensor_set(step.mask, NAN_TOKEN, 1);
        attn_tensor output = run_request(engine, &step).outputs.output;
        for (size_t i = 0, count = tensor_count(output); i < count; i++)
            if ((isnan(tensor_get(output, i)) != 0) != (i < count / KV_HEADS))
                ck_abort_msg("%s: a NaN key must reach its own head's rows, and no others",
                             each.label);
        attn_cache_destroy(step.cache);
    }
    attn_engine_destroy(engine);
}
END_TEST

/* Equal rows get equal weights, so every product with a channel's code has the same sign. */
START_TEST(integer_sums_do_not_overflow_where_all_tokens_agree)
{
    enum { TOKENS = 400, WIDTH = ATTN_MAX_HEAD_DIM };
    attn_engine *engine = engine_new(_i, 2);
    struct random random = random_seeded(1);
    attn_tensor k = TENSOR(ATTN_F64, KV_HEADS, TOKENS, WIDTH),
                row = normal(TENSOR(ATTN_F64, WIDTH), &random);
    for (size_t i = 0; i < (size_t)KV_HEADS * TOKENS; i++)
        memcpy((double *)k.data + i * WIDTH, row.data, attn_tensor_bytes(&row));
    attn_tensor v = as_dtype(k, ATTN_F64);
    struct request step = {.options = options_default(),
                           .cache = imported_cache(engine, ATTN_I4, k, v, &random)};
    step.q = normal(TENSOR(ATTN_F32, 8, 1, WIDTH), &random);
    assert_each_precision(engine, step, k, v, backend_label(_i));
    attn_cache_destroy(step.cache);
    attn_engine_destroy(engine);
}
END_TEST

/* docs/caches.md expects a relative error e of 0.01 for int8, and 0.1 for int4. With logits of unit
 * variance, keys and values each cost the output about e, so together less than 2 e. Without
 * centring, this offset would make the keys' error ten times as large. */
START_TEST(a_centred_cache_loses_what_the_manual_says_whatever_the_keys_share)
{
    attn_engine *engine = engine_new(_i / 2, 2);
    struct random random = random_seeded(2);
    struct request request = normal_request(&random, ATTN_F32, KV_HEADS, 8, 1000, 80);
    offset_by(request.k, 10);
    attn_tensor exact = naive_output(&request);
    request.cache =
        cache_with(engine, (attn_cache_geometry){1, KV_HEADS, 80, 80, _i % 2 ? ATTN_I4 : ATTN_I8},
                   "center_keys");
    struct request write = write_of(request.cache, request.k, request.v, 0);
    run_request(engine, &write);
    request.k = request.v = (attn_tensor){0};
    ck_assert_double_lt(measure(run_request(engine, &request).outputs.output, exact).rel_l2,
                        2 * (_i % 2 ? 0.1 : 0.01));
    attn_cache_destroy(request.cache);
    attn_engine_destroy(engine);
}
END_TEST

void quantised_tests(TCase *tests)
{
    tcase_add_loop_test(tests, every_kernel_reads_what_the_format_defines, 0, backend_count());
    tcase_add_loop_test(tests, integer_sums_do_not_overflow_where_all_tokens_agree, 0,
                        backend_count());
    tcase_add_loop_test(tests, a_centred_cache_loses_what_the_manual_says_whatever_the_keys_share,
                        0, 2 * backend_count());
}
