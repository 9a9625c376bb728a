/* libattn: scaled dot-product attention on CPUs, with measured accuracy.
 *
 *     attn_call_create(&call, &error);
 *     attn_call_set_tensor(call, "q", &q, &error);           and k and v
 *     attn_call_set_option(call, "causal", "true", &error);
 *     attn_call_plan(engine, call, &plan, &error);           validates
 *     attn_tensor *output = attn_plan_output(plan, "output");
 *     output->data = malloc(attn_tensor_bytes(output));
 *     attn_plan_execute(plan, &error);
 *     attn_plan_destroy(plan);
 *
 * Any number of threads may share an engine; a call or a plan belongs to one thread at a time. The
 * library never prints and never exits. No struct here ever changes: new settings, options and
 * metrics come as keys. docs/api.md gives the meaning of each, under the same name. */
#ifndef ATTN_H
#define ATTN_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#pragma GCC visibility push(default) /* the library exports nothing else */

#define ATTN_VERSION "0.1.0"

enum { ATTN_MAX_RANK = 4, ATTN_MAX_HEAD_DIM = 1024, ATTN_MAX_THREADS = 1024 };

/* ---- Errors ---- */

typedef enum attn_status {
    ATTN_OK,
    ATTN_INVALID,   /* the request breaks a rule */
    ATTN_TOO_LARGE, /* the request is past a limit */
    ATTN_NO_MEMORY, /* an allocation failed */
    ATTN_DEADLINE,
    ATTN_CANCELLED,
    ATTN_NOT_FOUND,
    ATTN_CONFLICT, /* the request does not fit what a cache holds */
    ATTN_CACHE_FULL,
    /* The rest come from the server, not the library. */
    ATTN_BAD_METHOD,
    ATTN_DENIED,
    ATTN_BUSY,
    ATTN_DRAINING,
    ATTN_DAMAGED, /* what is stored of a sequence fails its checks */
    ATTN_FORBIDDEN,
} attn_status;

typedef struct attn_error {
    attn_status status;
    char field[64]; /* the tensor or option at fault, or "" */
    char message[640];
} attn_error;

/* Fills `error` and returns `status`. `field` may be NULL. */
attn_status attn_fail(attn_error *error, attn_status status, const char *field, const char *format,
                      ...) __attribute__((format(printf, 4, 5)));

/* ---- Tensors ---- */

typedef enum attn_dtype {
    ATTN_NO_DTYPE,
    ATTN_F64,
    ATTN_F32,
    ATTN_F16,
    ATTN_BF16,
    ATTN_BOOL,
    ATTN_U8,
    ATTN_I32,
    ATTN_I64,
    ATTN_I8,
    ATTN_I4,      /* of caches, and never of tensors */
    ATTN_F8_E4M3, /* these two are for k, v and diagnosis, and do not count as floats */
    ATTN_F8_E5M2,
    ATTN_Q8_0, /* these two are of llama.cpp's caches, and never of tensors */
    ATTN_Q4_0,
    ATTN_I16, /* a precision, and never a tensor's dtype */
} attn_dtype;

/* Row-major, of any alignment, and dense unless given strides. A tensor whose dtype is
 * ATTN_NO_DTYPE is absent. The library never writes to a call's inputs. */
typedef struct attn_tensor {
    void *data;
    attn_dtype dtype;
    int rank;
    int64_t shape[ATTN_MAX_RANK];
} attn_tensor;

const char *attn_dtype_name(attn_dtype dtype);
size_t attn_dtype_size(attn_dtype dtype);
bool attn_dtype_is_float(attn_dtype dtype);

/* SIZE_MAX if a size is negative or the product overflows; 0 for an absent tensor. */
size_t attn_tensor_bytes(const attn_tensor *tensor);

/* One element of an array. A store rounds to nearest, once; integers must be in range. */
double attn_load(const void *data, attn_dtype dtype, size_t index);
void attn_store(void *data, attn_dtype dtype, size_t index, double value);

/* ---- Engines ---- */

typedef struct attn_engine attn_engine;

typedef struct attn_engine_info {
    const char *backend;
    const char *simd;        /* the instruction set of the vector code */
    const char *blas_kernel; /* the kernel that OpenBLAS chose */
    int threads;
    int64_t cache_memory, cache_bytes; /* the limit, and what caches use of it */
} attn_engine_info;

/* The backends that this CPU runs, fastest first; NULL past the last. */
const char *attn_backend_name(int index);

/* The cores and the bytes that affinity and cgroups allow this process. */
int64_t attn_host_cpus(void);
int64_t attn_host_memory(void);

/* Takes keys and values by turns: {"threads", "4", "backend", "avx2", NULL}. `settings` may be
 * NULL.
 *
 *     threads        the default, 0, is attn_host_cpus()
 *     backend        the default, auto, is the fastest that this CPU runs
 *     cache_memory   bytes for all caches together; the default, 0, is half of attn_host_memory()
 */
attn_status attn_engine_open(const char *const settings[], attn_engine **engine, attn_error *error);
attn_engine_info attn_engine_describe(const attn_engine *engine);

/* The engine's kernels, in the order in which it offers them work; NULL past the last. */
const char *attn_engine_kernel(const attn_engine *engine, int index);

/* What the engine's owner should log, such as a kernel that was left out; NULL past the last. */
const char *attn_engine_notice(const attn_engine *engine, int index);

/* Starts the engine's threads again in a forked child. No call may have been under way at the fork.
 */
attn_status attn_engine_revive(attn_engine *engine, attn_error *error);

/* Gives the system back memory that caches have freed. Until then, caches reuse it. */
void attn_engine_trim(attn_engine *engine);

/* Its caches and plans must be destroyed first. */
void attn_engine_destroy(attn_engine *engine);

/* ---- KV caches (docs/caches.md). Any number of threads may share one. ---- */

typedef struct attn_cache attn_cache;

/* For example {"layers", "32", "kv_heads", "8", "head_dim", "128", "dtype", "bf16", NULL}.
 * It takes every field but ttl_s. A list has commas between its entries: "window", "512,null". */
attn_status attn_cache_open(attn_engine *engine, const char *const fields[], attn_cache **cache,
                            attn_error *error);
void attn_cache_destroy(attn_cache *cache);
int64_t attn_cache_bytes(const attn_cache *cache);

/* Visits sequences in order of id, with each layer's length. `visit` must not use the cache. */
typedef void attn_sequence_visitor(void *context, int64_t id, const int64_t *lengths);
void attn_cache_list(attn_cache *cache, attn_sequence_visitor *visit, void *context);

typedef struct attn_fork {
    int64_t from, to;
    int64_t length; /* -1: all */
    bool replace;   /* `to` may exist already */
} attn_fork;

attn_status attn_cache_fork(attn_cache *cache, const attn_fork *fork, attn_error *error);
attn_status attn_cache_erase(attn_cache *cache, int64_t id, attn_error *error);

/* Makes an empty sequence with an unused id. */
attn_status attn_cache_begin(attn_cache *cache, int64_t *id, attn_error *error);

/* Offers a sequence's first `count` tokens for reuse. `salt` may be NULL. */
attn_status attn_cache_publish(attn_cache *cache, int64_t id, const int64_t *tokens, int64_t count,
                               const char *salt, attn_error *error);

/* Starts a sequence from the longest published prefix of the tokens, and gives its length. */
attn_status attn_cache_match(attn_cache *cache, int64_t id, const int64_t *tokens, int64_t count,
                             const char *salt, bool replace, int64_t *length, attn_error *error);

/* Frees the sequences that have been idle for the cache's sequence_ttl_s. Call it now and then. */
void attn_cache_expire(attn_cache *cache);

/* A sequence in portable form. Its layers follow each other along the first axis. Where a cache
 * needs format version 2, `lengths` has two axes, and `k` and `v` are the file's `rows` and
 * `design`. */
typedef struct attn_sequence_data {
    attn_tensor lengths;            /* [layers], i64 */
    attn_tensor k, v;               /* [tokens, kv_heads, width], in the cache's dtype */
    attn_tensor k_scales, v_scales; /* [tokens, kv_heads], bf16; for int8 only */
} attn_sequence_data;

/* Gives memory to each present tensor of `data`. */
typedef attn_status attn_sequence_allocator(void *context, attn_sequence_data *data,
                                            attn_error *error);

attn_status attn_cache_export(attn_cache *cache, int64_t id, attn_sequence_data *data,
                              attn_sequence_allocator *allocate, void *context, attn_error *error);

/* Replaces any sequence of that id. */
attn_status attn_cache_import(attn_cache *cache, int64_t id, const attn_sequence_data *data,
                              attn_error *error);

/* ---- Calls: tensors and options, by name ---- */

typedef struct attn_call attn_call;

attn_status attn_call_create(attn_call **call, attn_error *error);
void attn_call_destroy(attn_call *call);

/* A setter that fails changes nothing. A NULL tensor is an absent one. */
attn_status attn_call_set_tensor(attn_call *call, const char *name, const attn_tensor *tensor,
                                 attn_error *error);
attn_status attn_call_set_option(attn_call *call, const char *name, const char *value,
                                 attn_error *error);
attn_status attn_call_set_number(attn_call *call, const char *name, double value,
                                 attn_error *error);

/* Says how many elements lie from one entry to the next along each axis of q, k, v, mask or output.
 * The last stride must be 1. A rank of 0 makes the tensor dense again, and so does setting it. */
attn_status attn_call_set_strides(attn_call *call, const char *name, int rank,
                                  const int64_t strides[], attn_error *error);

/* Lends the call threads that the program has already, so that they and the engine's do not compete
 * for cores. `run` has `work` called on each of them, and waits; it has GOMP_parallel's signature.
 */
typedef void attn_team_runner(void (*work)(void *), void *context, unsigned threads,
                              unsigned flags);
void attn_call_set_team(attn_call *call, attn_team_runner *run, int threads);

/* The call writes its k and v to the cache, and its q attends over it. Either part may be absent.
 */
void attn_call_set_cache(attn_call *call, attn_cache *cache);

/* `cancelled` is polled about once a millisecond, from any thread. True stops the call. */
void attn_call_set_cancel(attn_call *call, bool (*cancelled)(void *context), void *context);

/* ---- Plans: validated calls ---- */

typedef struct attn_plan attn_plan;

/* The tensors' data must stay until the plan is destroyed; the call may be changed, used again or
 * destroyed. A plan holds its cache's sequences until then too, and others who need them wait. The
 * option timeout_ms counts from here. */
attn_status attn_call_plan(attn_engine *engine, const attn_call *call, attn_plan **plan,
                           attn_error *error);
void attn_plan_destroy(attn_plan *plan);

/* What executing or diagnosing a plan may take at most, before masks and sparsity. */
typedef struct attn_demand {
    double flops; /* in the time of f32 products: exponentials and f64 count for what they cost */
    double bytes; /* beyond its tensors and the engine's fixed scratch memory */
} attn_demand;

attn_demand attn_plan_demand(const attn_plan *plan);

/* NULL if the options do not ask for that output. Set its `data`, and change nothing else. */
attn_tensor *attn_plan_output(attn_plan *plan, const char *name);

attn_status attn_plan_execute(attn_plan *plan, attn_error *error);

/* After a run that succeeded, makes its writes part of the cache. It cannot fail, and the plan
 * cannot run again. Without it the cache stays as it was. */
void attn_plan_commit(attn_plan *plan);

/* A metric of the last run, such as "accuracy.rel_l2" or "kernel". NaN or NULL if there is none. */
double attn_plan_number(const attn_plan *plan, const char *name);
const char *attn_plan_text(const attn_plan *plan, const char *name);

/* ---- Diagnosis (docs/diagnosis.md) ---- */

enum {
    ATTN_HEAT_BINS = 64,
    ATTN_MAX_WORST_ROWS = 10,
    ATTN_MAX_CAUSES = 32,
    ATTN_MAX_OUTLIERS = 8,
    ATTN_DETAIL_LENGTH = 192
};

typedef enum { ATTN_STAGE_SCORES, ATTN_STAGE_SOFTMAX, ATTN_STAGE_OUTPUT, ATTN_STAGES } attn_stage;

typedef struct attn_comparison {
    double pcc, rel_l2, max_abs, gain; /* pcc and gain are NaN where undefined */
    int64_t nonfinite;                 /* in the candidate */
} attn_comparison;

typedef struct attn_head_report {
    int64_t batch, head;
    attn_comparison accuracy;
    float heat[ATTN_HEAT_BINS]; /* rel_l2 of each run of rows_per_bin rows; NaN past the last */
} attn_head_report;

typedef struct attn_row_report {
    int64_t batch, head, row;
    double rel_l2;
} attn_row_report;

typedef struct attn_stage_report {
    bool judged, passed;
    attn_comparison accuracy; /* against the exact result for the device's own input */
    double output_rel_l2;     /* what that error alone does to the output */
} attn_stage_report;

typedef struct attn_outliers {
    int count, channels[ATTN_MAX_OUTLIERS];
    double ratios[ATTN_MAX_OUTLIERS]; /* of the channel's RMS to the median channel's */
} attn_outliers;

typedef struct attn_input_risks {
    double logit_min, logit_max;
    int64_t rows_overflowing_f16, rows_overflowing_exp, rows_overflowing_exp_f16;
    attn_outliers q, k;
} attn_input_risks;

typedef struct attn_cause {
    const char *name, *fix;
    double explains; /* a share of the squared error */
    char detail[ATTN_DETAIL_LENGTH];
} attn_cause;

typedef struct attn_diagnosis {
    bool passed;
    attn_comparison accuracy;
    double noise_floor; /* the rel_l2 of a correct kernel that works in noise_dtype */
    attn_dtype noise_dtype;
    attn_input_risks inputs;
    attn_stage_report stages[ATTN_STAGES];
    int cause_count, worst_count;
    attn_cause causes[ATTN_MAX_CAUSES]; /* best first */
    attn_row_report worst_rows[ATTN_MAX_WORST_ROWS];
    int64_t head_count, rows_per_bin;
    attn_head_report *heads;
} attn_diagnosis;

/* Judges the call's candidate. On success, free the diagnosis afterwards. attn_plan_text then
 * gives "severity", "where" and "causes.0.family", and attn_plan_number "causes.0.confirmed". */
attn_status attn_plan_diagnose(attn_plan *plan, attn_diagnosis *diagnosis, attn_error *error);
void attn_diagnosis_free(attn_diagnosis *diagnosis);

#pragma GCC visibility pop
#ifdef __cplusplus
}
#endif
#endif
