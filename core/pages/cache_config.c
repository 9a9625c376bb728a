#include "cache_config.h"

#include "core/base/keys.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define SKETCH_TEXT "sketch true, "

const char *const dimension_names[DIMENSIONS] = {"kv_heads", "head_dim", "value_dim", "window"};

static const int64_t most[DIMENSIONS] = {4096, ATTN_MAX_HEAD_DIM, ATTN_MAX_HEAD_DIM,
                                         INT64_C(1) << 53};

struct given {
    int64_t layers;
    const char *sizes[DIMENSIONS], *dtype, *model;
    bool center_keys, sketch, value_from_key, says_center_keys;
    double sequence_ttl_s;
};

static attn_status take_fields(const char *const fields[], struct given *given, attn_error *error)
{
#define AT(member) offsetof(struct given, member)
    static const struct option_field table[] = {
        {"layers", AT(layers), OPTION_INTEGER, 1, NULL},
        {"kv_heads", AT(sizes[SIZE_KV_HEADS]), OPTION_TEXT, 1, NULL},
        {"head_dim", AT(sizes[SIZE_HEAD_DIM]), OPTION_TEXT, 1, NULL},
        {"value_dim", AT(sizes[SIZE_VALUE_DIM]), OPTION_TEXT, 1, NULL},
        {"window", AT(sizes[SIZE_WINDOW]), OPTION_TEXT, 1, NULL},
        {"dtype", AT(dtype), OPTION_TEXT, 1, NULL},
        {"model", AT(model), OPTION_TEXT, 1, NULL},
        {"center_keys", AT(center_keys), OPTION_FLAG, 1, NULL},
        {"sketch", AT(sketch), OPTION_FLAG, 1, NULL},
        {"value_from_key", AT(value_from_key), OPTION_FLAG, 1, NULL},
        {"sequence_ttl_s", AT(sequence_ttl_s), OPTION_NUMBER, 1, NULL},
        {0}};
    *given = (struct given){.sizes = {"0", "0", NULL, "null"}, .dtype = "missing", .model = ""};
    for (; fields && fields[0]; fields += 2) {
        TRY(option_set(given, table, fields[0], fields[1], error));
        given->says_center_keys |= strcmp(fields[0], "center_keys") == 0;
    }
    given->sizes[SIZE_VALUE_DIM] =
        given->sizes[SIZE_VALUE_DIM] ? given->sizes[SIZE_VALUE_DIM] : given->sizes[SIZE_HEAD_DIM];
    if (given->layers < 1 || given->layers > MOST_LAYERS)
        return attn_fail(error, ATTN_INVALID, "layers",
                         "layers is %" PRId64 ", but must be from 1 to %d", given->layers,
                         MOST_LAYERS);
    if (strlen(given->model) > MOST_MODEL_BYTES)
        return attn_fail(error, ATTN_INVALID, "model", "model has %zu bytes, but the most is %d",
                         strlen(given->model), MOST_MODEL_BYTES);
    if (given->sequence_ttl_s < 0)
        return attn_fail(error, ATTN_INVALID, "sequence_ttl_s",
                         "sequence_ttl_s is %g, but must be positive", given->sequence_ttl_s);
    return ATTN_OK;
}

/* One size for all layers, or one for each, with commas between. */
static attn_status read_sizes(struct cache_config *config, enum dimension dimension,
                              const char *text, attn_error *error)
{
    const char *name = dimension_names[dimension];
    int64_t count = 0;
    for (text--; count == 0 || *text; count++) {
        text += 1 + strspn(text + 1, " ");
        size_t length = strcspn(text, ",");
        bool none = dimension == SIZE_WINDOW && length == 4 && strncmp(text, "null", 4) == 0;
        char *end;
        int64_t size = strtoll(text, &end, 10);
        if (!none && (end != text + length || size < 1 || size > most[dimension]))
            return attn_fail(error, ATTN_INVALID, name,
                             "%s is %.*s, but must be from 1 to %" PRId64, name,
                             (int)min64((int64_t)length, 64), text, most[dimension]);
        config->sizes[min64(count, config->layers - 1)][dimension] = none ? NO_WINDOW : size;
        text += length;
    }
    if (count != 1 && count != config->layers)
        return attn_fail(error, ATTN_INVALID, name,
                         "%s lists %" PRId64 " sizes, but layers is %" PRId64, name, count,
                         config->layers);
    for (; count < config->layers; count++)
        config->sizes[count][dimension] = config->sizes[0][dimension];
    return ATTN_OK;
}

static attn_status fill(struct cache_config *config, const struct given *given, attn_error *error)
{
    config->layers = given->layers;
    for (enum dimension dimension = 0; dimension < DIMENSIONS; dimension++)
        TRY(read_sizes(config, dimension, given->sizes[dimension], error));
    if (!(config->format = format_find(given->dtype, error)))
        return ATTN_INVALID;
    config->sketch = given->sketch;
    config->value_from_key = given->value_from_key;
    config->center_keys = given->says_center_keys
                              ? given->center_keys
                              : config->format->residual && !given->value_from_key;
    memcpy(config->model, given->model, strlen(given->model));
    if (config->center_keys && (!config->format->quantised || config->value_from_key))
        return attn_fail(error, ATTN_INVALID, "center_keys",
                         "center_keys needs dtype int8 or int4, and no value_from_key");
    for (int64_t layer = 0; config->value_from_key && layer < config->layers; layer++)
        if (config->sizes[layer][SIZE_VALUE_DIM] > config->sizes[layer][SIZE_HEAD_DIM])
            return attn_fail(error, ATTN_INVALID, "value_dim",
                             "with value_from_key, value_dim must be at most head_dim");
    return ATTN_OK;
}

size_t cache_config_bytes(const struct cache_config *config)
{
    return sizeof *config + (size_t)config->layers * sizeof config->sizes[0];
}

attn_status cache_config_read(const char *const fields[], struct cache_config **config,
                              double *sequence_ttl_s, attn_error *error)
{
    struct given given;
    *config = NULL;
    TRY(take_fields(fields, &given, error));
    *sequence_ttl_s = given.sequence_ttl_s;
    *config = calloc(1, cache_config_bytes(&(struct cache_config){.layers = given.layers}));
    attn_status status = *config ? fill(*config, &given, error) : out_of_memory(error);
    if (status != ATTN_OK) {
        free(*config);
        *config = NULL;
    }
    return status;
}

bool cache_config_satisfies(const struct cache_config *config, const struct cache_config *request)
{
    return config->layers == request->layers &&
           memcmp(config, request, cache_config_bytes(config)) == 0;
}

bool cache_config_is_uniform(const struct cache_config *config, enum dimension dimension)
{
    for (int64_t layer = 1; layer < config->layers; layer++)
        if (config->sizes[layer][dimension] != config->sizes[0][dimension])
            return false;
    return true;
}

char *cache_config_to_text(const struct cache_config *config)
{
    enum { SIZE_TEXT = 20, FIXED_TEXT = 256 };
    char *text = malloc(FIXED_TEXT + strlen(config->model) +
                        (size_t)config->layers * DIMENSIONS * SIZE_TEXT),
         *end = text;
    if (!text)
        return NULL;
    end += sprintf(end, "%slayers %" PRId64, config->sketch ? SKETCH_TEXT : "", config->layers);
    for (enum dimension dimension = 0; dimension < DIMENSIONS; dimension++) {
        int64_t count = cache_config_is_uniform(config, dimension) ? 1 : config->layers;
        if (count == 1 && config->sizes[0][dimension] == NO_WINDOW)
            continue;
        end += sprintf(end, ", %s", dimension_names[dimension]);
        for (int64_t layer = 0; layer < count; layer++) {
            int64_t size = config->sizes[layer][dimension];
            *end++ = layer ? ',' : ' ';
            end += size == NO_WINDOW ? sprintf(end, "null") : sprintf(end, "%" PRId64, size);
        }
    }
    end += sprintf(end, ", dtype %s", arithmetic_name(config->format->dtype));
    if (config->center_keys || config->format->residual)
        end += sprintf(end, ", center_keys %s", config->center_keys ? "true" : "false");
    sprintf(end, "%s%s%s", config->value_from_key ? ", value_from_key true" : "",
            *config->model ? ", model " : "", config->model);
    return text;
}

attn_status cache_config_from_text(const char *text, struct cache_config **config,
                                   attn_error *error)
{
    const char *fields[32] = {0};
    char *copy = strdup(text), *rest = copy;
    if (!copy)
        return out_of_memory(error);
    for (size_t i = 0; rest && i + 2 < COUNT(fields); i += 2) {
        fields[i] = strsep(&rest, " ");
        fields[i + 1] = rest;
        rest =
            rest && strcmp(fields[i], "model") != 0 ? strstr(rest, ", ") : NULL; /* which is last */
        if (rest) {
            *rest = '\0';
            rest += 2;
        }
    }
    attn_status status = cache_config_read(fields, config, &(double){0}, error);
    free(copy);
    return status;
}

const char *cache_config_text_of_rows(const char *text)
{
    return text + (strncmp(text, SKETCH_TEXT, strlen(SKETCH_TEXT)) == 0 ? strlen(SKETCH_TEXT) : 0);
}
