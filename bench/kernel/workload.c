#include "workload.h"

#include "core/api/engine.h"
#include "limits.h"
#include "tests/random.h"

#include <err.h>
#include <string.h>

/* Drawing a gigabyte of normal numbers is slow, so tensors are stitched from random windows on a
 * pool of them. */
enum { POOL = 1 << 20, WINDOW = 1009 };

static attn_tensor normal_tensor(struct random *random, attn_dtype dtype, attn_layout layout,
                                 const int64_t sizes[4], size_t copies)
{
    static char *pools[ATTN_BF16 + 1];
    size_t size = attn_dtype_size(dtype);
    if (!pools[dtype]) {
        struct random source = random_seeded(0);
        pools[dtype] = resident_alloc(POOL * size);
        for (size_t i = 0; i < POOL; i++)
            attn_store(pools[dtype], dtype, i, random_normal(&source));
    }
    bool swap = layout == ATTN_BLHD;
    attn_tensor tensor = {NULL, dtype, 4, {sizes[0], sizes[1 + swap], sizes[2 - swap], sizes[3]}};
    size_t bytes = attn_tensor_bytes(&tensor) * copies;
    tensor.data = resident_alloc(bytes + WINDOW * size);
    for (size_t at = 0; at < bytes; at += WINDOW * size)
        memcpy((char *)tensor.data + at,
               pools[dtype] + (size_t)random_between(random, 0, POOL - WINDOW) * size,
               WINDOW * size);
    return tensor;
}

static attn_tensor causal_mask(const struct shape *shape, attn_dtype dtype)
{
    attn_tensor mask = {NULL, dtype, 2, {shape->q_len, shape->kv_len}};
    mask.data = resident_alloc(attn_tensor_bytes(&mask));
    for (int64_t i = 0; i < shape->q_len; i++)
        for (int64_t j = 0; j < shape->kv_len; j++)
            attn_store(mask.data, dtype, (size_t)(i * shape->kv_len + j),
                       dtype == ATTN_BOOL ? (j <= i) * 1.0
                       : j <= i           ? 0
                                          : -INFINITY);
    return mask;
}

static attn_tensor random_blocks(struct random *random, const struct shape *shape, int64_t size,
                                 double density)
{
    attn_tensor blocks = {NULL,
                          ATTN_BOOL,
                          4,
                          {shape->batch, shape->q_heads, ceil_div(shape->q_len, size),
                           ceil_div(shape->kv_len, size)}};
    bool *kept = blocks.data = resident_alloc(attn_tensor_bytes(&blocks));
    for (size_t i = 0; i < attn_tensor_bytes(&blocks); i++)
        kept[i] = random_chance(random, density);
    return blocks;
}

static struct options options_of(const struct shape *shape, const struct variant *variant)
{
    struct options options = options_default();
    options.layout = variant->layout;
    options.causal = shape->causal && !variant->mask;
    options.align = ATTN_BOTTOM_RIGHT;
    options.softmax = variant->softmax;
    options.precision = variant->precision;
    options.sparse = variant->sparse;
    options.softcap = variant->softcap;
    options.window_left = variant->window ? variant->window : -1;
    return options;
}

void workload_create(struct workload *workload, const struct shape *shape, attn_dtype dtype,
                     const struct variant *variant)
{
    struct random random = random_seeded(1);
    int64_t q[] = {shape->batch, shape->q_heads, shape->q_len, shape->head_dim};
    int64_t k[] = {shape->batch, shape->kv_heads, shape->kv_len, shape->head_dim};
    int64_t v[] = {shape->batch, shape->kv_heads, shape->kv_len, shape->value_dim};
    int64_t output[] = {shape->batch, shape->q_heads, shape->q_len, shape->value_dim};
    size_t kv_bytes = (size_t)(k[0] * k[1] * k[2] * (k[3] + v[3])) * attn_dtype_size(dtype);
    bool memory_bound = shape->q_len * shape->q_heads / shape->kv_heads <= 8;
    size_t copies = memory_bound ? (BEYOND_CACHE_BYTES + kv_bytes - 1) / kv_bytes : 1;

    *workload = (struct workload){.memory_bound = memory_bound, .copies = copies};
    struct request *request = &workload->request;
    request->options = options_of(shape, variant);
    request->q = normal_tensor(&random, dtype, variant->layout, q, 1);
    request->k = normal_tensor(&random, dtype, variant->layout, k, copies);
    request->v = normal_tensor(&random, dtype, variant->layout, v, copies);
    workload->output = normal_tensor(&random, dtype, variant->layout, output, 1).data;
    if (variant->mask)
        request->mask = causal_mask(shape, variant->mask == BOOL_MASK ? ATTN_BOOL : dtype);
    if (variant->density)
        request->block_mask =
            random_blocks(&random, shape, request->options.block_size, variant->density);

    attn_error error;
    struct engine_config config = {.threads = variant->threads, .backend = variant->backend};
    if (engine_open(&config, &workload->engine, &error) != ATTN_OK)
        errx(1, "%s", error.message);
}

void workload_destroy(struct workload *workload)
{
    attn_engine_destroy(workload->engine);
    free(workload->request.q.data);
    free(workload->request.k.data);
    free(workload->request.v.data);
    free(workload->request.mask.data);
    free(workload->request.block_mask.data);
    free(workload->output);
}

double workload_run(struct workload *workload, attn_verify verify, struct metrics *metrics)
{
    struct request request = workload->request;
    size_t copy = workload->turn++ % workload->copies;
    request.k.data = (char *)request.k.data + copy * attn_tensor_bytes(&request.k);
    request.v.data = (char *)request.v.data + copy * attn_tensor_bytes(&request.v);
    request.options.verify = verify;

    attn_plan *plan;
    attn_error error;
    int64_t start = now_ns();
    if (plan_create(workload->engine, &request, &plan, &error) != ATTN_OK)
        errx(1, "%s", error.message);
    plan->outputs.output.data = workload->output;
    if (attn_plan_execute(plan, &error) != ATTN_OK)
        errx(1, "%s", error.message);
    *metrics = plan->metrics;
    attn_plan_destroy(plan);
    return ms_since(start) - metrics->verify_ms;
}
