/* Each kernel answers one small causal request, and every row is held against the f64 reference.
 * That catches a faulty unit, hypervisor or compiler in about a millisecond. */
#include "self_check.h"

#include "plan.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>

/* No size fills its tiles or vectors, and some key tiles are wholly visible. */
enum { WIDE_ROWS = 41, FEW_ROWS = 5, KV_ROWS = 4 * KEY_TILE - 9, WIDTH = 40 };

struct tensors {
    uint16_t q[WIDE_ROWS * WIDTH], k[KV_ROWS * WIDTH], v[KV_ROWS * WIDTH]; /* bf16 */
    float output[WIDE_ROWS * WIDTH];
};

/* Evenly from -2 to 2, in no order that matters. */
static void fill(uint16_t *elements, size_t count, uint32_t *state)
{
    for (size_t i = 0; i < count; i++) {
        *state = *state * 1664525 + 1013904223;
        attn_store(elements, ATTN_BF16, i, (int8_t)(*state >> 24) / 64.0);
    }
}

/* With `blocks`, the bits of k and v are read as ggml's blocks, which no request can hold. */
static attn_status attend(attn_engine *engine, const struct request *request, bool blocks,
                          float *output, struct metrics *metrics, attn_error *error)
{
    attn_plan *plan;
    TRY(plan_create(engine, request, &plan, error));
    if (blocks) {
        plan->problem.k.dtype = plan->problem.source.dtypes[KEYS] = ATTN_Q8_0;
        plan->problem.v.dtype = plan->problem.source.dtypes[VALUES] = ATTN_Q4_0;
    }
    plan->outputs.output.data = output;
    attn_status status = attn_plan_execute(plan, error);
    *metrics = plan->metrics;
    attn_plan_commit(plan);
    attn_plan_destroy(plan);
    return status;
}

/* Moves the request's k and v into a new cache. They are written first, because a call reads its
 * own new tokens in bf16. */
static attn_status quantise(attn_engine *engine, attn_dtype dtype, struct request *request,
                            attn_error *error)
{
    char width[8];
    snprintf(width, sizeof width, "%d", WIDTH);
    const char *const fields[] = {"layers",      "1",     "kv_heads", "1",
                                  "head_dim",    width,   "dtype",    attn_dtype_name(dtype),
                                  "center_keys", "false", NULL};
    TRY(attn_cache_open(engine, fields, &request->cache, error));
    struct request write = {
        .k = request->k, .v = request->v, .options = options_default(), .cache = request->cache};
    write.options.position = 0;
    request->k = request->v = (attn_tensor){0};
    return attend(engine, &write, false, NULL, &(struct metrics){0}, error);
}

/* Gives the relative L2 error of the first kernel of the engine's backend. */
static attn_status measure(attn_engine *engine, struct tensors *tensors, double *rel_l2,
                           attn_error *error)
{
    const struct kernel *kernel = engine->backend.kernels[0];
    struct work work = {.rows = WIDE_ROWS,
                        .head_dim = WIDTH,
                        .value_dim = WIDTH,
                        .keys = ATTN_BF16,
                        .values = ATTN_BF16,
                        .precision = kernel->precision};
    work.rows = kernel->accepts(&work) ? WIDE_ROWS : FEW_ROWS;
    struct request request = {.q = {tensors->q, ATTN_BF16, 2, {work.rows, WIDTH}},
                              .k = {tensors->k, ATTN_BF16, 2, {KV_ROWS, WIDTH}},
                              .v = {tensors->v, ATTN_BF16, 2, {KV_ROWS, WIDTH}},
                              .options = options_default()};
    request.options.causal = true;
    request.options.align = ATTN_BOTTOM_RIGHT;
    request.options.precision = kernel->precision;
    request.options.out_dtype = ATTN_F32;
    request.options.verify = ATTN_FULL;
    attn_status status = ATTN_OK;
    struct work on_blocks = {.rows = FEW_ROWS,
                             .head_dim = BLOCK_CHANNELS,
                             .value_dim = BLOCK_CHANNELS,
                             .keys = ATTN_Q8_0,
                             .values = ATTN_Q4_0,
                             .precision = kernel->precision};
    bool blocks = !kernel->accepts(&work) && kernel->accepts(&on_blocks);
    if (blocks) {
        request.q.shape[1] = request.k.shape[1] = request.v.shape[1] = BLOCK_CHANNELS;
        request.options.scale = 1.0 / 512; /* read so, the keys reach 256 */
    } else if (!kernel->accepts(&work)) {  /* it reads rows that only a cache holds */
        work.keys = work.values = ATTN_I8;
        status = quantise(engine, kernel->accepts(&work) ? ATTN_I8 : ATTN_I4, &request, error);
    }
    struct metrics metrics;
    if (status == ATTN_OK)
        status = attend(engine, &request, blocks, tensors->output, &metrics, error);
    attn_cache_destroy(request.cache);
    TRY(status);
    *rel_l2 = metrics.rows_redone ? NAN : metrics.accuracy.rel_l2;
    return ATTN_OK;
}

static double allowed_error(attn_dtype precision)
{
    return precision == ATTN_I8     ? 4e-2
           : precision == ATTN_BF16 ? 4e-3
           : precision == ATTN_I16  ? 4e-4
                                    : 2e-6;
}

/* From the last, so that a kernel's partner has been checked before it. Those that pass are put
 * back in front of each other. */
static attn_status check_kernels(attn_engine *engine, struct tensors *tensors, attn_error *error)
{
    const struct backend offered = engine->backend;
    struct backend passed = {offered.name, offered.simd, offered.ops, offered.sketching, {NULL}};
    for (int i = MOST_KERNELS - 1; i >= 0; i--) {
        const struct kernel *kernel = offered.kernels[i];
        if (!kernel)
            continue;
        engine->backend.kernels[0] = kernel;
        for (int j = 0; j < MOST_KERNELS; j++)
            engine->backend.kernels[j + 1] = passed.kernels[j];
        double rel_l2;
        TRY(measure(engine, tensors, &rel_l2, error));
        if (rel_l2 <= allowed_error(kernel->precision))
            passed = engine->backend;
        else if (passed.kernels[0])
            engine_add_notice(engine,
                              "kernel %s is left out: its relative error is %.2g at start-up",
                              kernel->name, rel_l2);
        else /* the last kernel is the one that accepts everything */
            return attn_fail(error, ATTN_INVALID, "backend",
                             "kernel %s has a relative error of %.2g at start-up; choose another "
                             "backend than %s",
                             kernel->name, rel_l2, offered.name);
    }
    engine->backend = passed;
    return ATTN_OK;
}

attn_status self_check(attn_engine *engine, attn_error *error)
{
    struct tensors *tensors = malloc(sizeof *tensors);
    if (!tensors)
        return out_of_memory(error);
    uint32_t state = 1;
    fill(tensors->q, COUNT(tensors->q), &state);
    fill(tensors->k, COUNT(tensors->k), &state);
    fill(tensors->v, COUNT(tensors->v), &state);
    int64_t limit = engine->caches.pool.limit;
    engine->caches.pool.limit =
        UNLIMITED_CREDIT; /* the check's own cache is not the user's to pay for */
    attn_status status = check_kernels(engine, tensors, error);
    page_pool_trim(&engine->caches.pool);
    engine->caches.pool.limit = limit;
    free(tensors);
    return status;
}
