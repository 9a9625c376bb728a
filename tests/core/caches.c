#include "caches.h"

#include <inttypes.h>
#include <stdio.h>

const attn_dtype cache_dtypes[4] = {ATTN_F32, ATTN_F16, ATTN_BF16, ATTN_I8};

attn_cache *cache_with(attn_engine *engine, attn_cache_geometry geometry, const char *flag)
{
    const int64_t sizes[] = {geometry.layers, geometry.kv_heads, geometry.head_dim,
                             geometry.value_dim};
    char text[COUNT(sizes)][24];
    for (size_t i = 0; i < COUNT(sizes); i++)
        snprintf(text[i], sizeof text[i], "%" PRId64, sizes[i]);
    const char *const fields[] = {
        "layers",      text[0],     "kv_heads", text[1], "head_dim",
        text[2],       "value_dim", text[3],    "dtype", attn_dtype_name(geometry.dtype),
        "center_keys", "false",     flag,       "true",  NULL};
    attn_cache *cache;
    attn_error error;
    assert_ok(attn_cache_open(engine, fields, &cache, &error), error);
    return cache;
}

attn_cache *cache_new(attn_engine *engine, attn_cache_geometry geometry)
{
    return cache_with(engine, geometry, NULL);
}

struct request write_of(attn_cache *cache, attn_tensor k, attn_tensor v, int64_t position)
{
    struct request request = {.cache = cache, .k = k, .v = v, .options = options_default()};
    request.options.position = position;
    return request;
}

static attn_status allocate_data(void *context, attn_sequence_data *data, attn_error *error)
{
    (void)context, (void)error;
    attn_tensor *tensors[] = {&data->lengths, &data->k, &data->v, &data->k_scales, &data->v_scales};
    for (size_t i = 0; i < COUNT(tensors); i++)
        *tensors[i] = tensor_allocate(*tensors[i], 0);
    return ATTN_OK;
}

attn_sequence_data exported(attn_cache *cache, int64_t id)
{
    attn_sequence_data data;
    attn_error error;
    ck_assert_int_eq(attn_cache_export(cache, id, &data, allocate_data, NULL, &error), ATTN_OK);
    return data;
}

bool same_data(attn_sequence_data a, attn_sequence_data b)
{
    return same_bits(a.lengths, b.lengths) && same_bits(a.k, b.k) && same_bits(a.v, b.v) &&
           same_bits(a.k_scales, b.k_scales) && same_bits(a.v_scales, b.v_scales);
}

/* Overwrites one sequence of `to` with what the cache holds for it. */
static void load_stored(attn_tensor to, attn_layout layout, int64_t batch, attn_tensor rows,
                        attn_tensor scales)
{
    size_t width = (size_t)rows.shape[2];
    for (int64_t row = 0; row < rows.shape[0] * rows.shape[1]; row++) {
        size_t at = tensor_index(to, layout, batch, row % rows.shape[1], row / rows.shape[1], 0);
        for (size_t d = 0; d < width; d++)
            tensor_set(to, at + d,
                       tensor_get(rows, (size_t)row * width + d) *
                           (scales.dtype ? tensor_get(scales, (size_t)row) : 1));
    }
}

attn_tensor as_dtype(attn_tensor tensor, attn_dtype dtype)
{
    attn_tensor copy = tensor;
    copy.dtype = dtype;
    copy = tensor_allocate(copy, 0);
    for (size_t i = 0, count = tensor_count(tensor); i < count; i++)
        tensor_set(copy, i, tensor_get(tensor, i));
    return copy;
}

static void hadamard(double *row, int size)
{
    for (uint32_t i = 0; i < (uint32_t)size; i++)
        row[i] *= (i * i * UINT32_C(0x9E3779B1) >> 31 ? -1 : 1) / sqrt(size);
    for (int bit = 1; bit < size; bit *= 2)
        for (int i = 0; i < size; i++)
            if (!(i & bit)) {
                double a = row[i], b = row[i | bit];
                row[i] = a + b;
                row[i | bit] = a - b;
            }
}

attn_tensor rotated(attn_tensor tensor)
{
    tensor = as_dtype(tensor, ATTN_F64);
    int width = (int)tensor.shape[tensor.rank - 1], size = 1 << ilogb(width);
    for (double *row = tensor.data, *end = row + tensor_count(tensor); row < end; row += width) {
        hadamard(row, size);
        if (size < width)
            hadamard(row + width - size, size);
    }
    return tensor;
}

struct request stateless_twin(struct request request, attn_cache *cache)
{
    attn_dtype dtype = cache_layer_geometry(cache, 0).dtype,
               exact = dtype == ATTN_I8 ? ATTN_F32 : dtype;
    attn_tensor k = as_dtype(request.k, exact), v = as_dtype(request.v, exact);
    request.k = as_dtype(request.k, exact);
    request.v = as_dtype(request.v, exact);
    for (int64_t b = 0; b < request.q.shape[0]; b++) {
        attn_sequence_data data = exported(cache, b);
        load_stored(request.k, request.options.layout, b, data.k, data.k_scales);
        load_stored(request.v, request.options.layout, b, data.v, data.v_scales);
    }
    ck_assert(dtype == ATTN_I8 || (same_bits(request.k, k) && same_bits(request.v, v)));
    if (dtype == ATTN_I8)
        request.q = rotated(request.q);
    return request;
}
