/* PyTorch's tensors, read with no Python code in between. A function that fails may leave an
 * exception. */
#ifndef PYTHON_PYTORCH_H
#define PYTHON_PYTORCH_H

#include "binding.h"

bool pytorch_import(void); /* call it before the others */

/* False unless it is a plain tensor on the CPU, in f32, f16, bf16 or i64, that needs no gradient.
 */
bool pytorch_read(PyObject *object, attn_tensor *tensor, struct strides *strides);

/* For a tensor of which the rest is known. */
bool pytorch_locate(PyObject *object, int rank, void **data, struct strides *strides);

PyObject *pytorch_empty_like(PyObject *object);
bool pytorch_autocast_is_off(void);
struct team pytorch_team(void);

#endif
