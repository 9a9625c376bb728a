/* Names as people write them, and lists of names for messages. */
#ifndef ATTN_NAMES_H
#define ATTN_NAMES_H

#include "base.h"

struct name_list {
    char text[512];
};

void name_list_add(struct name_list *list, const char *name);

/* Takes the spellings of NumPy, PyTorch, safetensors and KServe. ATTN_NO_DTYPE if unknown. */
attn_dtype dtype_from_name(const char *name);

#endif
