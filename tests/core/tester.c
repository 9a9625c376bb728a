#include "tester.h"

#include "core/api/engine.h"
#include "naive.h"
#include "tests/plain/plain.h"

#include <stdio.h>

/* A slow kernel must be right too. */
static struct cpu eager_cpu(void)
{
    return (struct cpu){.features = cpu_probe()->features};
}

static const char *label_of(const struct backend *backend)
{
    static char label[64];
    snprintf(label, sizeof label, "%s:%s", backend->name, backend->simd);
    return label;
}

bool hardware_twin(const struct backend *plain, struct backend *twin)
{
    struct cpu cpu = eager_cpu();
    return backend_find(&cpu, label_of(plain), twin);
}

static bool tested_backend(int index, struct backend *backend)
{
    struct cpu cpu = eager_cpu();
    for (int i = 0; backend_at(&cpu, i, backend); i++)
        if (index-- == 0)
            return true;
    for (int i = 0; !getenv("ATTN_TEST_NO_PLAIN") && plain_backend(i, backend); i++)
        if (!hardware_twin(backend, &(struct backend){0}) && index-- == 0)
            return true;
    return false;
}

int backend_count(void)
{
    int count = 0;
    while (tested_backend(count, &(struct backend){0}))
        count++;
    return count;
}

struct backend backend_of(int index)
{
    struct backend backend;
    ck_assert(tested_backend(index, &backend));
    return backend;
}

const char *backend_label(int index)
{
    struct backend backend = backend_of(index);
    return label_of(&backend);
}

attn_engine *engine_with(struct backend backend, int threads)
{
    attn_engine *engine;
    attn_error error;
    assert_ok(engine_create(&(struct engine_config){.threads = threads}, &backend, &engine, &error),
              error);
    return engine;
}

attn_engine *engine_new(int backend, int threads)
{
    attn_engine *engine = engine_with(backend_of(backend), threads);
    ck_assert_msg(!attn_engine_notice(engine, 0), "%s", attn_engine_notice(engine, 0));
    return engine;
}

attn_plan *plan_of(attn_engine *engine, const struct request *request, attn_error *error)
{
    attn_plan *plan;
    if (plan_create(engine, request, &plan, error) != ATTN_OK)
        return NULL;
    for (const struct output_field *field = output_fields; field->name; field++) {
        attn_tensor *output = output_tensor(&plan->outputs, field);
        *output = tensor_allocate(*output, 0);
    }
    return plan;
}

struct result try_request(attn_engine *engine, const struct request *request)
{
    struct result result = {0};
    attn_plan *plan = plan_of(engine, request, &result.error);
    if (!plan)
        return result;
    attn_plan_execute(plan, &result.error);
    result.outputs = plan->outputs;
    result.metrics = plan->metrics;
    attn_plan_commit(plan);
    attn_plan_destroy(plan);
    return result;
}

struct result run_request(attn_engine *engine, const struct request *request)
{
    struct result result = try_request(engine, request);
    ck_assert_msg(result.error.status == ATTN_OK, "%s", result.error.message);
    return result;
}

struct result run_in_mode(int mode, struct request request)
{
    attn_engine *engine = engine_new(mode / 2, 2);
    request.options.softmax = mode % 2 ? ATTN_FAST : ATTN_ACCURATE;
    struct result result = run_request(engine, &request);
    attn_engine_destroy(engine);
    return result;
}

struct request request_of(attn_tensor q, attn_tensor k, attn_tensor v)
{
    struct request request = {.q = q, .k = k, .v = v, .options = options_default()};
    request.options.scale = 1;
    request.options.return_lse = true;
    return request;
}

struct request normal_request(struct random *random, attn_dtype dtype, int64_t heads,
                              int64_t queries, int64_t keys, int64_t width)
{
    struct request request = {.options = options_default()};
    request.q = normal(TENSOR(dtype, heads, queries, width), random);
    request.k = normal(TENSOR(dtype, heads, keys, width), random);
    request.v = normal(TENSOR(dtype, heads, keys, width), random);
    return request;
}

attn_tensor naive_output(const struct request *request)
{
    struct naive naive = naive_of(request);
    attn_tensor output = request->q;
    output.dtype = ATTN_F64;
    output.shape[output.rank - 1] = naive.value_dim;
    output = tensor_allocate(output, 0);
    struct naive_row row;
    for (row.batch = 0; row.batch < naive.batch; row.batch++)
        for (row.head = 0; row.head < naive.q_heads; row.head++)
            for (row.index = 0; row.index < naive.q_rows; row.index++) {
                naive_attend(&naive, &row);
                size_t at = tensor_index(output, request->options.layout, row.batch, row.head,
                                         row.index, 0);
                memcpy((double *)output.data + at, row.output,
                       (size_t)naive.value_dim * sizeof(double));
            }
    naive_free(&naive);
    return output;
}

/* The largest relative error of rounding to a dtype. */
static double roundoff(attn_dtype dtype)
{
    return dtype == ATTN_F64   ? 0x1p-53
           : dtype == ATTN_F32 ? 0x1p-24
           : dtype == ATTN_F16 ? 0x1p-11
                               : 0x1p-8;
}

/* A relative error of e in each weight moves an output by at most 2 e times the weighted mean of
 * |v|. An error in a logit is a relative error in its weight. */
struct tolerance {
    double logit; /* relative to the sum of its terms' magnitudes */
    double exponential;
    double product; /* rounding of weights and values, and of their sums */
    double step;    /* the same for whole numbers, relative to the largest value */
};

static struct tolerance tolerance_of(const struct request *request, const struct metrics *metrics)
{
    bool int8 = metrics->precision == ATTN_I8; /* whose partner may be bf16 */
    bool bf16 = metrics->precision == ATTN_BF16 || int8, fast = metrics->softmax == ATTN_FAST;
    if (metrics->precision == ATTN_F64)
        return (struct tolerance){8 * 0x1p-53, 0x1p-52, 64 * 0x1p-53, 0};
    struct tolerance tolerance = {4 * 0x1p-24, fast ? 1e-4 : 4 * 0x1p-24, 16 * 0x1p-24, 0};
    if (bf16) {
        tolerance.logit +=
            0x1p-8 * ((request->q.dtype != ATTN_BF16) + (request->k.dtype != ATTN_BF16));
        tolerance.exponential = fast ? 8e-3 : 3.2e-6;
        tolerance.product += 0x1p-8 * (1 + (request->v.dtype != ATTN_BF16));
    }
    /* Five standard deviations of what the kernel allows a logit; and half a unit, of 32700, for
     * each of a tile's 64 weights. */
    if (metrics->precision == ATTN_I16) {
        tolerance.exponential += 5 * 5e-4;
        tolerance.step = 32.0 / 32700;
    }
    /* Worst cases would allow any output. But the errors of rounding normal data to 7 bits are
     * independent, so these are five standard deviations of their sums. */
    if (int8) {
        tolerance.logit += 0.1 / sqrt((double)request->q.shape[request->q.rank - 1]);
        tolerance.step = 1.0 / 50;
    }
    return tolerance;
}

static void assert_close(double got, double expected, double bound, const char *label,
                         const char *what, const struct naive_row *row)
{
    if (got == expected || fabs(got - expected) <= bound || (isnan(got) && isnan(expected)))
        return; /* a passing ck_assert costs a system call */
    ck_abort_msg("%s: %s of batch %d, head %d, row %d is %.9g, not %.9g within %.3g", label, what,
                 (int)row->batch, (int)row->head, (int)row->index, got, expected, bound);
}

static void assert_row(const struct request *request, const struct result *result,
                       const struct naive_row *row, const char *label)
{
    attn_tensor output = result->outputs.output, lse = result->outputs.lse;
    struct tolerance tolerance = tolerance_of(request, &result->metrics);
    double weight_error = expm1(tolerance.logit * row->logit_size + tolerance.exponential);
    double dropping = result->metrics.softmax == ATTN_FAST ? 1 / (1 - row->droppable) : 0;
    for (int64_t d = 0; d < output.shape[output.rank - 1]; d++) {
        double bound = (2 * weight_error + tolerance.product) * row->magnitude[d];
        bound += tolerance.step * row->largest;
        bound += dropping * (row->droppable_magnitude[d] + row->droppable * fabs(row->output[d]));
        bound += roundoff(output.dtype) * (fabs(row->output[d]) + bound);
        bound += output.dtype == ATTN_F16 && row->keys ? 0x1p-25 : 0; /* subnormal results */
        size_t at =
            tensor_index(output, request->options.layout, row->batch, row->head, row->index, d);
        assert_close(tensor_get(output, at), row->output[d], bound, label, "output", row);
    }
    if (lse.dtype)
        assert_close(
            tensor_get(lse, tensor_index(lse, ATTN_BHLD, 0, row->batch, row->head, row->index)),
            row->lse,
            row->keys
                ? weight_error + dropping * row->droppable + 16 * 0x1p-24 * (1 + fabs(row->lse))
                : 0,
            label, "lse", row);
}

void assert_matches_naive(const struct request *request, const struct result *result,
                          const char *label)
{
    struct naive naive = naive_of(request);
    struct naive_row row;
    int64_t pairs = 0;
    for (row.batch = 0; row.batch < naive.batch; row.batch++)
        for (row.head = 0; row.head < naive.q_heads; row.head++)
            for (row.index = 0; row.index < naive.q_rows; row.index++) {
                naive_attend(&naive, &row);
                assert_row(request, result, &row, label);
                pairs += row.keys;
            }
    ck_assert_msg(result->metrics.flops ==
                      2.0 * (double)(pairs * (naive.head_dim + naive.value_dim)),
                  "%s: %g FLOP for %g pairs", label, result->metrics.flops, (double)pairs);
    naive_free(&naive);
}

attn_accuracy measure(attn_tensor candidate, attn_tensor exact)
{
    double n = (double)tensor_count(exact), x = 0, y = 0, xx = 0, yy = 0, xy = 0, error = 0,
           max_abs = 0;
    for (size_t i = 0; i < (size_t)n; i++) {
        double a = tensor_get(candidate, i), b = tensor_get(exact, i);
        x += a, y += b, xx += a * a, yy += b * b, xy += a * b, error += (a - b) * (a - b);
        max_abs = fmax(max_abs, fabs(a - b));
    }
    return (attn_accuracy){.pcc = (n * xy - x * y) / sqrt((n * xx - x * x) * (n * yy - y * y)),
                           .rel_l2 = sqrt(error / yy),
                           .max_abs = max_abs};
}

double worst_row(attn_tensor got, attn_tensor expected)
{
    double worst = 0;
    for (size_t at = 0, width = (size_t)got.shape[got.rank - 1]; at < tensor_count(got);
         at += width) {
        double error = 0, norm = 0;
        for (size_t i = at; i < at + width; i++) {
            error += pow(tensor_get(got, i) - tensor_get(expected, i), 2);
            norm += pow(tensor_get(expected, i), 2);
        }
        if (isnan(error))
            return NAN;
        worst = error ? fmax(worst, error / norm) : worst;
    }
    return sqrt(worst);
}

struct seeded_case seeded_case(int backend, long index)
{
    long seed = backend * 1000000L + index;
    struct seeded_case each = {.random = random_seeded((uint64_t)seed)};
    snprintf(each.label, sizeof each.label, "%s, seed %ld", backend_label(backend), seed);
    return each;
}

long seed_count(void)
{
    const char *asked = getenv("ATTN_TEST_SEEDS");
    return asked ? strtol(asked, NULL, 10) : 120;
}
