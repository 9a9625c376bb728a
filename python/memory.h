/* Python's tensors as the library's, in place wherever their strides allow.
 *
 * Python describes one as (array, dtype), if it has the buffer protocol, and otherwise as
 * (owner, dtype, address, shape, strides), with strides in elements. */
#ifndef PYTHON_MEMORY_H
#define PYTHON_MEMORY_H

#include "binding.h"

struct memory {
    attn_tensor tensor;
    int64_t strides[ATTN_MAX_RANK]; /* bytes */
    Py_buffer buffer;
    char *copy; /* a dense stand-in, or NULL */
};

/* Zero the struct first, and call memory_close afterwards, whatever this returns. */
attn_status memory_open(struct memory *memory, PyObject *description, const char *name,
                        bool writable, attn_error *error);
void memory_close(struct memory *memory);

/* Makes each axis that repeats one element an axis of size 1. */
void memory_unbroadcast(struct memory *memory);

bool memory_repeats(const struct memory *memory);
bool memories_overlap(const struct memory *a, const struct memory *b);

/* Gives the library the memory itself, if it can take it so and need not be kept `apart`, and else
 * a stand-in. `strides` is NULL where the library takes none. False if memory ran out. */
bool memory_lend(struct memory *memory, bool apart, attn_tensor *tensor, struct strides *strides);

/* Each does nothing without a stand-in. */
void memory_fill_copy(const struct memory *memory);
void memory_return_copy(const struct memory *memory);

#endif
