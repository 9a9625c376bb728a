/* Python's dicts of tensors and options as a call's. */
#ifndef PYTHON_INPUTS_H
#define PYTHON_INPUTS_H

#include "memory.h"

struct inputs {
    int count;
    struct memory memories[MAX_CALL_TENSORS];
};

/* Tensors are described as in memory.h, and options are None, bool, int, float or str. Zero `count`
 * first, and call inputs_close afterwards, whatever this returns. */
attn_status inputs_read(struct inputs *inputs, struct call *call, PyObject *tensors,
                        PyObject *options, attn_error *error);
void inputs_close(struct inputs *inputs);

/* Call it before the request is planned. It does not need the GIL. */
void inputs_fill_copies(const struct inputs *inputs);

#endif
