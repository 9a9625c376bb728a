#include "tensors.h"

#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

static struct mapping {
    char *start;
    size_t size;
} mappings[4096];
static size_t mapped;

attn_tensor tensor_allocate(attn_tensor tensor, size_t slack)
{
    if (!tensor.dtype)
        return tensor;
    size_t page = (size_t)sysconf(_SC_PAGESIZE), bytes = attn_tensor_bytes(&tensor) + slack;
    size_t usable = (bytes + page - 1) / page * page;
    char *start =
        mmap(NULL, usable + page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (start == MAP_FAILED || mprotect(start + usable, page, PROT_NONE) != 0 ||
        mapped == COUNT(mappings))
        abort();
    mappings[mapped++] = (struct mapping){start, usable + page};
    memset(start, 0xff, usable);
    tensor.data = start + usable - bytes;
    return tensor;
}

void tensors_release(void)
{
    for (; mapped; mapped--)
        munmap(mappings[mapped - 1].start, mappings[mapped - 1].size);
}

size_t tensor_count(attn_tensor tensor)
{
    return tensor.dtype ? attn_tensor_bytes(&tensor) / attn_dtype_size(tensor.dtype) : 0;
}

double tensor_get(attn_tensor tensor, size_t index)
{
    return attn_load(tensor.data, tensor.dtype, index);
}
void tensor_set(attn_tensor tensor, size_t index, double value)
{
    attn_store(tensor.data, tensor.dtype, index, value);
}

attn_tensor filled(attn_tensor tensor, double value)
{
    for (size_t i = 0, count = tensor_count(tensor); i < count; i++)
        tensor_set(tensor, i, value);
    return tensor;
}

attn_tensor counting(attn_tensor tensor)
{
    for (size_t i = 0, count = tensor_count(tensor); i < count; i++)
        tensor_set(tensor, i, (double)i);
    return tensor;
}

attn_tensor normal(attn_tensor tensor, struct random *random)
{
    for (size_t i = 0, count = tensor_count(tensor); i < count; i++)
        tensor_set(tensor, i, random_normal(random));
    return tensor;
}

attn_tensor listed(attn_tensor tensor, const double *values)
{
    for (size_t i = 0, count = tensor_count(tensor); i < count; i++)
        tensor_set(tensor, i, values[i]);
    return tensor;
}

size_t tensor_index(attn_tensor tensor, attn_layout layout, int64_t batch, int64_t head,
                    int64_t row, int64_t column)
{
    int64_t place[] = {batch, layout == ATTN_BLHD ? row : head, layout == ATTN_BLHD ? head : row,
                       column};
    int64_t index = 0;
    for (int axis = 0; axis < tensor.rank; axis++)
        index = index * tensor.shape[axis] +
                (tensor.shape[axis] == 1 ? 0 : place[4 - tensor.rank + axis]);
    return (size_t)index;
}

bool same_bits(attn_tensor a, attn_tensor b)
{
    size_t bytes = attn_tensor_bytes(&a);
    return bytes == attn_tensor_bytes(&b) && (bytes == 0 || memcmp(a.data, b.data, bytes) == 0);
}
