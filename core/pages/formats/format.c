#include "format.h"

#include "core/base/names.h"

#include <strings.h>

static const struct kv_format *const formats[] = {&format_f32, &format_f16, &format_bf16,
                                                  &format_int8, &format_int4};

const struct kv_format *format_find(const char *name, attn_error *error)
{
    struct name_list valid = {0};
    for (size_t i = 0; i < COUNT(formats); i++) {
        const char *own = arithmetic_name(formats[i]->dtype);
        if (formats[i]->dtype == dtype_from_name(name) || strcasecmp(own, name) == 0)
            return formats[i];
        name_list_add(&valid, own);
    }
    attn_fail(error, ATTN_INVALID, "dtype", "dtype is %.64s, but must be one of: %s", name,
              valid.text);
    return NULL;
}
