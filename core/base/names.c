#include "names.h"

#include <stdio.h>
#include <string.h>
#include <strings.h>

void name_list_add(struct name_list *list, const char *name)
{
    size_t used = strlen(list->text);
    snprintf(list->text + used, sizeof list->text - used, "%s%s", used ? ", " : "", name);
}

attn_dtype dtype_from_name(const char *name)
{
    static const char *const spellings[][6] = {
        [ATTN_F64] = {"f64", "fp64", "float64", "double"},
        [ATTN_F32] = {"f32", "fp32", "float32"},
        [ATTN_F16] = {"f16", "fp16", "float16", "half"},
        [ATTN_BF16] = {"bf16", "bfloat16"},
        [ATTN_BOOL] = {"bool"},
        [ATTN_U8] = {"u8", "uint8"},
        [ATTN_I32] = {"i32", "int32"},
        [ATTN_I64] = {"i64", "int64"},
        [ATTN_I8] = {"i8", "int8"},
        [ATTN_F8_E4M3] = {"f8_e4m3", "e4m3", "fp8_e4m3", "float8_e4m3fn"},
        [ATTN_F8_E5M2] = {"f8_e5m2", "e5m2", "fp8_e5m2", "float8_e5m2"},
    };
    if (strncmp(name, "torch.", strlen("torch.")) == 0)
        name += strlen("torch.");
    for (size_t dtype = 0; dtype < COUNT(spellings); dtype++)
        for (const char *const *spelling = spellings[dtype]; *spelling; spelling++)
            if (strcasecmp(*spelling, name) == 0)
                return (attn_dtype)dtype;
    return ATTN_NO_DTYPE;
}
