#include "format.h"

#include "core/base/names.h"

static const struct kv_format *const formats[] = {&format_f32, &format_f16, &format_bf16,
                                                  &format_int8};

const struct kv_format *format_find(attn_dtype dtype, attn_error *error)
{
    struct name_list valid = {0};
    for (size_t i = 0; i < COUNT(formats); i++) {
        if (formats[i]->dtype == dtype)
            return formats[i];
        name_list_add(&valid, arithmetic_name(formats[i]->dtype));
    }
    attn_fail(error, ATTN_INVALID, "dtype", "dtype is %s, but must be one of: %s",
              attn_dtype_name(dtype), valid.text);
    return NULL;
}
