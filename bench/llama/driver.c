/* Times a model at a depth of context. llama-bench reaches a depth by running a prompt that long,
 * which takes the stock build minutes. This runs one batch, and restores its keys and values as
 * many times over as the depth needs. With IK_LLAMA it compiles against ik_llama.cpp.
 *
 * usage: driver MODEL TOKENS CACHE_TYPE FLASH THREADS CONTEXT
 *
 * TOKENS is a file of int32s, and CACHE_TYPE a ggml_type. Each line of input is DEPTH BATCH COUNT,
 * and is answered with the seconds that COUNT batches of BATCH tokens take from that depth on. */
#pragma GCC diagnostic ignored "-Wdeprecated-declarations" /* the calls that both libraries have   \
                                                            */

#include "core/base/base.h"

#include <err.h>
#include <llama.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { SEED_TOKENS = 256, MOST_BATCH = 512, MOST_TOKENS = 1 << 16 };

/* A saved sequence is a prefix, its length, a cell for each token, a header, and the layers. */
#ifdef IK_LLAMA
enum { PREFIX_BYTES = 0, CELL_BYTES = 8, HEADER_BYTES = 8 };
#define forget(context, from)      llama_kv_cache_seq_rm(context, 0, from, -1)
#define save(context, to, size)    llama_state_seq_get_data(context, to, size, 0, 0)
#define restore(context, at, size) llama_state_seq_set_data(context, at, size, 0, 0)
#define saved_size(context)        llama_state_seq_get_size(context, 0, 0)
#else
enum { PREFIX_BYTES = 12, CELL_BYTES = 12, HEADER_BYTES = 16 };
#define forget(context, from)      llama_memory_seq_rm(llama_get_memory(context), 0, from, -1)
#define save(context, to, size)    llama_state_seq_get_data(context, to, size, 0)
#define restore(context, at, size) llama_state_seq_set_data(context, at, size, 0)
#define saved_size(context)        llama_state_seq_get_size(context, 0)
#endif

static llama_token tokens[MOST_TOKENS];
static size_t token_count;

static struct llama_context *open_context(const char *path, int type, bool flash, int threads,
                                          int length)
{
    struct llama_model_params loading = llama_model_default_params();
    struct llama_context_params options = llama_context_default_params();
    options.n_ctx = (uint32_t)length;
    options.n_batch = options.n_ubatch = MOST_BATCH;
    options.n_threads = options.n_threads_batch = threads;
    options.type_k = options.type_v = (enum ggml_type)type;
#ifdef IK_LLAMA
    loading.repack_tensors = true; /* its -rtr, as llama.cpp does by default */
    loading.use_mmap = false;
    options.flash_attn = flash;
#else
    options.flash_attn_type =
        flash ? LLAMA_FLASH_ATTN_TYPE_ENABLED : LLAMA_FLASH_ATTN_TYPE_DISABLED;
#endif
    struct llama_model *model = llama_model_load_from_file(path, loading);
    struct llama_context *context = model ? llama_init_from_model(model, options) : NULL;
    if (!context)
        errx(1, "cannot load %s", path);
    return context;
}

static void decode(struct llama_context *context, int position, int count)
{
    struct llama_batch batch = llama_batch_init(count, 0, 1);
    for (int i = 0; i < count; i++) {
        batch.token[i] = tokens[(size_t)(position + i) % token_count];
        batch.pos[i] = position + i;
        batch.n_seq_id[i] = 1;
        batch.seq_id[i][0] = 0;
        batch.logits[i] = (int8_t)(i == count - 1);
    }
    batch.n_tokens = count;
    if (llama_decode(context, batch) != 0)
        errx(1, "cannot decode at position %d", position);
    llama_synchronize(context);
    llama_batch_free(batch);
}

struct copy {
    const uint8_t *from;
    uint8_t *to;
};

/* Writes the next `bytes` this many times, and returns where they were. */
static const uint8_t *repeat(struct copy *copy, size_t bytes, int times)
{
    for (int i = 0; i < times; i++, copy->to += bytes)
        memcpy(copy->to, copy->from, bytes);
    copy->from += bytes;
    return copy->from - bytes;
}

/* Makes the cache hold the saved tokens this many times over. */
static void fill(struct llama_context *context, const uint8_t *seed, size_t size, int times)
{
    uint8_t *state = malloc(size * (size_t)times);
    if (!state)
        err(1, "cannot fill the cache");
    struct copy copy = {seed, state};
    int32_t length = SEED_TOKENS * times;
    repeat(&copy, PREFIX_BYTES + sizeof length, 1);
    memcpy(state + PREFIX_BYTES, &length, sizeof length);
    uint8_t *cells = copy.to;
    repeat(&copy, SEED_TOKENS * CELL_BYTES, times);
    for (int32_t position = 0; position < length; position++)
        memcpy(cells + position * CELL_BYTES, &position, sizeof position);
    uint32_t header[2], sizes[3]; /* transposed values, layers; type, bytes, any channels */
    memcpy(header, repeat(&copy, HEADER_BYTES, 1), sizeof header);
    for (uint32_t i = 0; i < 2 * header[1]; i++) {
        memcpy(sizes, repeat(&copy, sizeof sizes, 1), sizeof sizes);
        for (uint32_t runs = header[0] && i >= header[1] ? sizes[2] : 1; runs > 0; runs--)
            repeat(&copy, (size_t)SEED_TOKENS * sizes[1], times);
    }
    repeat(&copy, (size_t)(seed + size - copy.from), 1);
    if (!restore(context, state, (size_t)(copy.to - state)))
        errx(1, "cannot restore %d tokens", length);
    free(state);
}

static int number(const char *text)
{
    return (int)strtol(text, NULL, 10);
}

int main(int argc, char **argv)
{
    FILE *file = argc == 7 ? fopen(argv[2], "rb") : NULL;
    if (!file || !(token_count = fread(tokens, sizeof *tokens, MOST_TOKENS, file)))
        errx(2, "usage: driver MODEL TOKENS CACHE_TYPE FLASH THREADS CONTEXT");
    fclose(file);
    llama_backend_init();
    struct llama_context *context =
        open_context(argv[1], number(argv[3]), number(argv[4]), number(argv[5]), number(argv[6]));
    decode(context, 0, SEED_TOKENS);
    size_t size = saved_size(context);
    uint8_t *seed = malloc(size);
    if (!seed || save(context, seed, size) != size)
        errx(1, "cannot save the cache");

    int filled = 0;
    for (char line[64]; fgets(line, sizeof line, stdin);) {
        char *at = line;
        int depth = (int)strtol(at, &at, 10), batch = (int)strtol(at, &at, 10), count = number(at);
        if (depth % SEED_TOKENS || batch > MOST_BATCH)
            errx(2, "a depth is a multiple of %d, and a batch at most %d", SEED_TOKENS, MOST_BATCH);
        if (depth > filled)
            fill(context, seed, size, depth / SEED_TOKENS);
        filled = depth;
        forget(context, depth);
        int64_t start = now_ns();
        for (int i = 0; i < count; i++)
            decode(context, depth + i * batch, batch);
        printf("seconds %.9f\n", ms_since(start) / 1e3);
        fflush(stdout);
    }
    free(seed);
    return 0;
}
