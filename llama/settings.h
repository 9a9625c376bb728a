/* ATTND_GGML and ATTND_GGML_OPTIONS. docs/llama.md gives their meanings. */
#ifndef LLAMA_SETTINGS_H
#define LLAMA_SETTINGS_H

#include "core/problem/request.h"

struct settings {
    bool enabled, trace;
    char backend[32];
    struct options options;
};

attn_status settings_read(struct settings *settings, attn_error *error);

#endif
