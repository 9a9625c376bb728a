/* Tensors for tests. Each ends at a guard page, and starts out as all ones, which is NaN. */
#ifndef TESTS_TENSORS_H
#define TESTS_TENSORS_H

#include "core/problem/view.h"
#include "random.h"

/* Gives a tensor memory. `slack` bytes between its end and the guard make it misaligned. */
attn_tensor tensor_allocate(attn_tensor tensor, size_t slack);

/* Frees every tensor made so far. */
void tensors_release(void);

#define RANK_OF(...) (int)(sizeof((int64_t[]){__VA_ARGS__}) / sizeof(int64_t))
#define TENSOR(dtype, ...)                                                                         \
    tensor_allocate((attn_tensor){NULL, dtype, RANK_OF(__VA_ARGS__), {__VA_ARGS__}}, 0)

size_t tensor_count(attn_tensor tensor);
double tensor_get(attn_tensor tensor, size_t index);
void tensor_set(attn_tensor tensor, size_t index, double value);

/* Each of these returns the tensor that it fills. */
attn_tensor filled(attn_tensor tensor, double value);
attn_tensor counting(attn_tensor tensor);
attn_tensor normal(attn_tensor tensor, struct random *random);
attn_tensor listed(attn_tensor tensor, const double *values);

/* A tensor of shape [count, 1], and one of shape [count]. */
#define VALUES(...)                                                                                \
    (const double[])                                                                               \
    {                                                                                              \
        __VA_ARGS__                                                                                \
    }
#define COLUMN(...)        listed(TENSOR(ATTN_F32, COUNT((VALUES(__VA_ARGS__))), 1), VALUES(__VA_ARGS__))
#define VECTOR(dtype, ...) listed(TENSOR(dtype, COUNT((VALUES(__VA_ARGS__)))), VALUES(__VA_ARGS__))

/* The index of an element by [batch, head, row, column], with broadcasting. */
size_t tensor_index(attn_tensor tensor, attn_layout layout, int64_t batch, int64_t head,
                    int64_t row, int64_t column);

bool same_bits(attn_tensor a, attn_tensor b);

#endif
