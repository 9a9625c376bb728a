/* ggml's FLASH_ATTN_EXT, as a problem for the attention loop.
 *
 *   softmax(softcap(scale q k) + slope mask) v
 *
 * The mask alone carries causality, windows and ALiBi's distances. ggml calls the entries of a
 * batch streams, or slices. With a list of rows, they share one cache, and each names its keys. */
#ifndef LLAMA_OP_H
#define LLAMA_OP_H

#include "core/base/buffer.h"
#include "core/problem/problem.h"

#include <ggml.h>

/* The places of the op's operands in `src`. */
enum source { SRC_Q, SRC_K, SRC_V, SRC_MASK, SRC_SINKS, SRC_ROWS, SOURCES };

/* NULL if attnd computes the node; or else why it is left to ggml. */
const char *op_refusal(const struct ggml_tensor *node);

struct op {
    struct problem problem;
    const struct ggml_tensor *rows; /* or NULL */
    struct growing_buffer sequences, slopes;
};

/* Describes a node that was not refused. The buffers are kept from one node to the next. */
attn_status op_read(struct op *op, const struct ggml_tensor *node, const struct options *options);
void op_free(struct op *op);

#endif
