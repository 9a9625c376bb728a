#include "cache_config.h"

#include "core/base/keys.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define SKETCH_TEXT   "sketch true, "
#define ADAPTIVE_TEXT ", adaptive true"
#define MODEL_TEXT    ", model "

const char *const dimension_names[DIMENSIONS] = {"kv_heads", "head_dim", "value_dim", "window"};

static const int64_t most[DIMENSIONS] = {4096, ATTN_MAX_HEAD_DIM, ATTN_MAX_HEAD_DIM,
                                         INT64_C(1) << 53};

struct given {
    int64_t layers;
    const char *sizes[DIMENSIONS], *dtype, *model;
    bool center_keys, adaptive, sketch, value_from_key, says_center_keys;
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
    config->adaptive = given->adaptive;
    memcpy(config->model, given->model, strlen(given->model));
    if ((config->center_keys || config->adaptive) && !config->format->quantised)
        return attn_fail(error, ATTN_INVALID, "center_keys",
                         "center_keys needs a quantised dtype, such as int8");
    config->center_keys &= !config->value_from_key; /* one centre never served a latent */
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

static attn_status create(const struct given *given, struct cache_config **config,
                          attn_error *error)
{
    *config = calloc(1, cache_config_bytes(&(struct cache_config){.layers = given->layers}));
    attn_status status = *config ? fill(*config, given, error) : out_of_memory(error);
    if (status != ATTN_OK) {
        free(*config);
        *config = NULL;
    }
    return status;
}

attn_status cache_config_read(const char *const fields[], struct cache_config **config,
                              double *sequence_ttl_s, attn_error *error)
{
    struct given given;
    *config = NULL;
    TRY(take_fields(fields, &given, error));
    *sequence_ttl_s = given.sequence_ttl_s;
    TRY(create(&given, config, error));
    (*config)->adaptive =
        (*config)->format->quantised && (given.center_keys || !given.says_center_keys);
    return ATTN_OK;
}

bool cache_config_same_rows(const struct cache_config *a, const struct cache_config *b)
{
    return a->format == b->format && a->value_from_key == b->value_from_key &&
           strcmp(a->model, b->model) == 0 && a->layers == b->layers &&
           memcmp(a->sizes, b->sizes, (size_t)a->layers * sizeof a->sizes[0]) == 0;
}

/* A stored cache that is not adaptive still answers to the fields that made it. */
bool cache_config_satisfies(const struct cache_config *config, const struct cache_config *request)
{
    return cache_config_same_rows(config, request) && config->sketch == request->sketch &&
           (config->center_keys == request->center_keys || (config->adaptive && request->adaptive));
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
    sprintf(end, "%s%s%s%s", config->value_from_key ? ", value_from_key true" : "",
            config->adaptive ? ADAPTIVE_TEXT : "", *config->model ? MODEL_TEXT : "", config->model);
    return text;
}

attn_status cache_config_from_text(const char *text, struct cache_config **config,
                                   attn_error *error)
{
    const char *fields[32] = {0};
    char *copy = strdup(text), *rest = copy;
    *config = NULL;
    if (!copy)
        return out_of_memory(error);
    bool adaptive = false; /* which is no field of a request */
    for (size_t count = 0; rest && count + 2 < COUNT(fields);) {
        const char *name = strsep(&rest, " "), *value = rest ? rest : "";
        /* The model comes last, and may hold anything. */
        rest = rest && strcmp(name, "model") != 0 ? strstr(rest, ", ") : NULL;
        if (rest) {
            *rest = '\0';
            rest += 2;
        }
        if (strcmp(name, "adaptive") == 0 && strcmp(value, "true") == 0) {
            adaptive = true;
        } else {
            fields[count++] = name;
            fields[count++] = value;
        }
    }
    struct given given;
    attn_status status = take_fields(fields, &given, error);
    given.adaptive = adaptive;
    if (status == ATTN_OK)
        status = create(&given, config, error);
    free(copy);
    return status;
}

bool cache_config_text_is_adaptive(const char *text, size_t size)
{
    const char *model = memmem(text, size, MODEL_TEXT, strlen(MODEL_TEXT));
    return memmem(text, model ? (size_t)(model - text) : size, ADAPTIVE_TEXT,
                  strlen(ADAPTIVE_TEXT));
}

const char *cache_config_text_of_rows(const char *text)
{
    return text + (strncmp(text, SKETCH_TEXT, strlen(SKETCH_TEXT)) == 0 ? strlen(SKETCH_TEXT) : 0);
}
