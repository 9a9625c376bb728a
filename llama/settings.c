#include "settings.h"

#include <jansson.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* The other options describe the op, which is ggml's to do. */
static const char *const offered[] = {"backend",          "precision",     "softmax",
                                      "min_pcc",          "max_rel_l2",    "sparse",
                                      "sparse_threshold", "sparse_stride", "block_size"};

static attn_status check_offered(const char *name, attn_error *error)
{
    struct name_list valid = {0};
    for (size_t i = 0; i < COUNT(offered); i++) {
        if (strcmp(name, offered[i]) == 0)
            return ATTN_OK;
        name_list_add(&valid, offered[i]);
    }
    return attn_fail(error, ATTN_INVALID, NULL, "'%.64s' is not one of %s", name, valid.text);
}

static attn_status set(struct settings *settings, const char *name, const json_t *value,
                       attn_error *error)
{
    TRY(check_offered(name, error));
    char written[64] = "";
    json_dumpb(value, written, sizeof written - 1, JSON_ENCODE_ANY);
    const char *text = json_is_string(value) ? json_string_value(value) : written;
    if (strcmp(name, "backend") != 0)
        return option_set(&settings->options, option_fields, name, text, error);
    snprintf(settings->backend, sizeof settings->backend, "%.31s", text);
    return ATTN_OK;
}

static attn_status set_all(struct settings *settings, json_t *object, attn_error *error)
{
    if (!json_is_object(object))
        return attn_fail(error, ATTN_INVALID, NULL, "it is JSON of another kind");
    for (void *at = json_object_iter(object); at; at = json_object_iter_next(object, at))
        TRY(set(settings, json_object_iter_key(at), json_object_iter_value(at), error));
    if (settings->options.sparse == ATTN_SKETCH)
        return attn_fail(error, ATTN_INVALID, NULL,
                         "sparse is sketch, which needs a cache of attnd's own; use xattention");
    return options_check(&settings->options, error);
}

static attn_status read_options(struct settings *settings, const char *text, attn_error *error)
{
    json_error_t syntax;
    attn_error cause;
    json_t *object = json_loads(text, JSON_DECODE_ANY | JSON_REJECT_DUPLICATES, &syntax);
    attn_status status = object ? set_all(settings, object, &cause) : ATTN_INVALID;
    json_decref(object);
    if (status == ATTN_OK)
        return ATTN_OK;
    return attn_fail(error, status, NULL, "ATTND_GGML_OPTIONS must be a JSON object of options: %s",
                     object ? cause.message : syntax.text);
}

static const char *variable(const char *name, const char *otherwise)
{
    const char *text = getenv(name);
    return text && *text ? text : otherwise;
}

attn_status settings_read(struct settings *settings, attn_error *error)
{
    const char *mode = variable("ATTND_GGML", "1");
    *settings = (struct settings){strcmp(mode, "0") != 0, strcmp(mode, "trace") == 0, "auto",
                                  options_default()};
    settings->options.verify = ATTN_UNVERIFIED;
    if (!settings->enabled)
        return ATTN_OK;
    if (!settings->trace && strcmp(mode, "1") != 0)
        return attn_fail(error, ATTN_INVALID, NULL,
                         "ATTND_GGML is '%.32s', but must be 0, 1 or trace", mode);
    return read_options(settings, variable("ATTND_GGML_OPTIONS", "{}"), error);
}
