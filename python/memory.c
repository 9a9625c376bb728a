#include "memory.h"

static void read_integers(PyObject *tuple, int64_t factor, int64_t *integers)
{
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(tuple) && i < ATTN_MAX_RANK; i++)
        integers[i] = factor * PyLong_AsLongLong(PyTuple_GET_ITEM(tuple, i));
}

attn_status memory_open(struct memory *memory, PyObject *description, const char *name,
                        bool writable, attn_error *error)
{
    attn_tensor *tensor = &memory->tensor;
    PyObject *owner, *address = NULL, *shape = NULL, *strides = NULL;
    const char *dtype;
    if (!PyArg_ParseTuple(description, "Os|OO!O!", &owner, &dtype, &address, &PyTuple_Type, &shape,
                          &PyTuple_Type, &strides))
        return ATTN_INVALID;
    tensor->dtype = dtype_from_name(dtype);
    if (address && shape && strides) {
        tensor->data = PyLong_AsVoidPtr(address);
        tensor->rank = (int)PyTuple_GET_SIZE(shape);
        read_integers(shape, 1, tensor->shape);
        read_integers(strides, (int64_t)attn_dtype_size(tensor->dtype), memory->strides);
    } else if (PyObject_GetBuffer(owner, &memory->buffer,
                                  writable ? PyBUF_STRIDED : PyBUF_STRIDED_RO) == 0) {
        tensor->data = memory->buffer.buf;
        tensor->rank = memory->buffer.ndim;
        for (int axis = 0; axis < tensor->rank && axis < ATTN_MAX_RANK; axis++) {
            tensor->shape[axis] = memory->buffer.shape[axis];
            memory->strides[axis] = memory->buffer.strides[axis];
        }
    }
    if (PyErr_Occurred())
        return ATTN_INVALID;
    if (tensor->rank > ATTN_MAX_RANK)
        return attn_fail(error, ATTN_INVALID, name, "%s has rank %d, but the most is %d", name,
                         tensor->rank, ATTN_MAX_RANK);
    return ATTN_OK;
}

void memory_close(struct memory *memory)
{
    PyBuffer_Release(&memory->buffer);
    free(memory->copy);
}

void memory_unbroadcast(struct memory *memory)
{
    for (int axis = 0; axis < memory->tensor.rank; axis++)
        if (memory->strides[axis] == 0 && memory->tensor.shape[axis] > 1)
            memory->tensor.shape[axis] = 1;
}

bool memory_repeats(const struct memory *memory)
{
    for (int axis = 0; axis < memory->tensor.rank; axis++)
        if (memory->strides[axis] == 0 && memory->tensor.shape[axis] > 1)
            return true;
    return false;
}

static struct span addresses(const struct memory *memory)
{
    struct span span = {(intptr_t)memory->tensor.data, (intptr_t)memory->tensor.data};
    for (int axis = 0; axis < memory->tensor.rank; axis++) {
        int64_t reach = (memory->tensor.shape[axis] - 1) * memory->strides[axis];
        *(reach < 0 ? &span.first : &span.end) += reach;
    }
    span.end += (int64_t)attn_dtype_size(memory->tensor.dtype);
    return span;
}

bool memories_overlap(const struct memory *a, const struct memory *b)
{
    struct span x = addresses(a), y = addresses(b);
    return x.first < y.end && y.first < x.end;
}

bool memory_lend(struct memory *memory, bool apart, attn_tensor *tensor, struct strides *strides)
{
    *tensor = memory->tensor;
    size_t bytes = attn_tensor_bytes(tensor);
    if (bytes == 0 || bytes == SIZE_MAX) /* the library says what is wrong with it */
        return true;
    struct strides found = {.given = true};
    int64_t size = (int64_t)attn_dtype_size(tensor->dtype), dense = size;
    for (int axis = tensor->rank - 1; axis >= 0; dense *= tensor->shape[axis--]) {
        bool free_to_differ = strides && axis < tensor->rank - 1;
        int64_t stride = tensor->shape[axis] > 1 ? memory->strides[axis] : dense;
        apart |= free_to_differ ? stride % size != 0 : stride != dense;
        found.of[axis] = stride / size;
    }
    if (apart)
        return (tensor->data = memory->copy = malloc(bytes));
    if (strides)
        *strides = found;
    return true;
}

static inline void move_element(char *to, const char *from, size_t size)
{
    switch (size) { /* a constant size makes each a single move */
    case 2: memcpy(to, from, 2); break;
    case 4: memcpy(to, from, 4); break;
    default: memcpy(to, from, size);
    }
}

/* Moves what lies under `place`, from `axis` on. Returns the stand-in's next element. */
static char *move(const struct memory *memory, int axis, char *place, char *copy, bool outwards)
{
    const attn_tensor *tensor = &memory->tensor;
    size_t size = attn_dtype_size(tensor->dtype);
    for (int64_t i = 0; i < (tensor->rank ? tensor->shape[axis] : 1); i++) {
        char *entry = place + i * memory->strides[axis];
        if (axis + 1 < min64(tensor->rank, ATTN_MAX_RANK)) {
            copy = move(memory, axis + 1, entry, copy, outwards);
            continue;
        }
        move_element(outwards ? entry : copy, outwards ? copy : entry, size);
        copy += size;
    }
    return copy;
}

void memory_fill_copy(const struct memory *memory)
{
    if (memory->copy)
        move(memory, 0, memory->tensor.data, memory->copy, false);
}

void memory_return_copy(const struct memory *memory)
{
    if (memory->copy)
        move(memory, 0, memory->tensor.data, memory->copy, true);
}
