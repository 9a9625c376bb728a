/* A request as the library holds it, and the tables of its tensors, options and outputs. The C API
 * and every encoding go through these tables. docs/api.md gives the meanings. */
#ifndef ATTN_REQUEST_H
#define ATTN_REQUEST_H

#include "core/base/keys.h"
#include "core/runtime/control.h"
#include "view.h"

#include <math.h>

/* The kinds of call, as bits: a field belongs to some of them. */
enum call_kind { CALL_ATTENTION = 1, CALL_CACHED = 2, CALL_DIAGNOSIS = 4 };
enum { ANY_CALL = CALL_ATTENTION | CALL_CACHED | CALL_DIAGNOSIS };

typedef enum { ATTN_ALIGN_UNSET, ATTN_TOP_LEFT, ATTN_BOTTOM_RIGHT } attn_align;
typedef enum { ATTN_ACCURATE, ATTN_FAST } attn_softmax;
typedef enum { ATTN_DENSE, ATTN_XATTENTION, ATTN_SKETCH } attn_sparse;
typedef enum { ATTN_VERIFY_DEFAULT, ATTN_SAMPLE, ATTN_FULL, ATTN_UNVERIFIED } attn_verify;

#define ATTN_NO_POSITION INT64_MIN
enum { ATTN_MAX_STRIDE = 128 }; /* of sparse_stride */

/* Start from options_default(). */
struct options {
    attn_layout layout;
    attn_align align;
    bool causal;
    int64_t window_left, window_right; /* -1: unlimited */
    double scale;                      /* NaN: 1/sqrt(D) */
    double softcap;                    /* 0: off */
    int64_t block_size;
    int64_t layer, position; /* with a cache */

    attn_dtype precision; /* ATTN_NO_DTYPE: auto */
    attn_softmax softmax;
    attn_sparse sparse;
    double sparse_threshold, sparse_min_weight;
    int64_t sparse_stride;
    attn_verify verify;
    double min_pcc, max_rel_l2; /* NaN: off */

    attn_dtype out_dtype; /* ATTN_NO_DTYPE: q's */
    bool return_lse, return_block_mask;
    double timeout_ms; /* 0: none */
};

struct request {
    struct options options;
    attn_tensor q, k, v, mask, block_mask, q_lens, kv_lens, sinks, alibi_slopes;
    attn_tensor cu_seqlens_q, cu_seqlens_k, block_table;
    attn_tensor seq_ids, positions;                                       /* with a cache */
    attn_tensor candidate, scores, probs, lse, q_scale, k_scale, v_scale; /* for a diagnosis */
    struct strides q_strides, k_strides, v_strides, mask_strides, output_strides;
    attn_cache *cache;
    struct team team;
    bool (*cancelled)(void *context);
    void *context;
    double most_flops; /* of all work, with reruns; 0: no limit */
};

typedef struct attn_outputs {
    attn_tensor output, lse, block_mask;
} attn_outputs;

struct options options_default(void);
attn_status options_check(const struct options *options, attn_error *error);

static inline bool options_have_budget(const struct options *options)
{
    return !isnan(options->min_pcc) || !isnan(options->max_rel_l2);
}

struct tensor_field {
    const char *name;
    size_t offset;   /* of its attn_tensor in struct request */
    attn_dtype bare; /* what numbers without a dtype are */
    unsigned kinds;
    int rank;       /* in full */
    bool operand;   /* q, k or v */
    size_t strides; /* the offset of its strides, if it may have any */
};

struct output_field {
    const char *name;
    size_t offset;    /* of its attn_tensor in attn_outputs */
    attn_dtype dtype; /* if that is fixed */
    int rank;
    const char *option; /* the flag that asks for it, if one must */
};

enum { MAX_CALL_TENSORS = 24, MAX_CALL_OUTPUTS = 3 };

/* Each ends with an entry whose name is NULL. Options' offsets are in struct options. */
extern const struct tensor_field tensor_fields[];
extern const struct output_field output_fields[];
extern const struct option_field option_fields[];

/* NULL, with an error that lists the valid names after `hint`, if there is no such tensor. */
const struct tensor_field *tensor_find(unsigned kinds, const char *name, const char *hint,
                                       attn_error *error);

static inline attn_tensor *request_tensor(struct request *request, const struct tensor_field *field)
{
    return (attn_tensor *)((char *)request + field->offset);
}

static inline struct strides *request_strides(struct request *request,
                                              const struct tensor_field *field)
{
    return field->strides ? (struct strides *)((char *)request + field->strides) : NULL;
}

static inline attn_tensor *output_tensor(const attn_outputs *outputs,
                                         const struct output_field *field)
{
    return (attn_tensor *)((char *)outputs + field->offset);
}

#endif
