#include "replica.h"

#include "core/cache/sequences.h"
#include "core/plan/engine.h"
#include "service/registry.h"
#include "storage/folder/writeback.h"
#include "storage/replica/background.h"

#include <ftw.h>
#include <limits.h>
#include <sqlite3.h>
#include <stdio.h>
#include <string.h>

#define NAME "cache"

enum { MATCHED_ID = SEQUENCES };

static struct replica {
    int index;
    attn_engine *engine;
    struct registry registry;
    struct background *background;
    char folder[PATH_MAX];
    bool crashing;
    int64_t known_cache; /* the key of the cache that it last held */
} replicas[REPLICAS];

static char directory[] = "/dev/shm/attnd-simulation-XXXXXX"; /* where a sync costs nothing */
static struct cache_request cache_request;
static const int64_t prompt_tokens[KEY_TILE];

static void expect_ok(attn_status status, const attn_error *error)
{
    if (status != ATTN_OK)
        violation("%s", error->message);
}

static struct replica *owner_of(const struct folder *folder)
{
    struct replica *replica = replicas;
    while (&replica->engine->caches != folder->manager)
        replica++;
    return replica;
}

// NOLINTBEGIN(bugprone-reserved-identifier,cert-dcl*): the linker's names
#pragma GCC diagnostic ignored "-Wmissing-prototypes"
attn_status __real_folder_flush(struct folder *folder, attn_error *error);

attn_status __wrap_folder_flush(struct folder *folder, attn_error *error)
{
    return owner_of(folder)->crashing ? ATTN_OK : __real_folder_flush(folder, error);
}

attn_status __wrap_background_start(struct background *background, struct folder *folder,
                                    struct bucket *bucket, attn_error *error)
{
    (void)error;
    *background = (struct background){folder, .bucket = bucket};
    owner_of(folder)->background = background;
    return ATTN_OK;
}
// NOLINTEND(bugprone-reserved-identifier,cert-dcl*)

/* ---- Starting and stopping ---- */

static int remove_entry(const char *path, const struct stat *status, int kind, struct FTW *walk)
{
    (void)status, (void)kind, (void)walk;
    return remove(path);
}

static void remove_directory(void)
{
    nftw(directory, remove_entry, 4, FTW_DEPTH);
}

void replicas_create(void)
{
    static const char *const fields[] = {"layers", "1",     "kv_heads", "1", "head_dim",
                                         "1",      "dtype", "f32",      NULL};
    attn_error error;
    expect_ok(cache_config_read(fields, &cache_request.config, &(double){0}, &error), &error);
    if (!mkdtemp(directory))
        violation("no folder can be made in /dev/shm");
    sqlite3_config(SQLITE_CONFIG_SINGLETHREAD);
    atexit(remove_directory);
    for (int i = 0; i < REPLICAS; i++) {
        replicas[i].index = i;
        snprintf(replicas[i].folder, sizeof replicas[i].folder, "%s/%d", directory, i);
        expect_ok(
            attn_engine_open((const char *[]){"threads", "1", NULL}, &replicas[i].engine, &error),
            &error);
    }
}

void replicas_destroy(void)
{
    for (int i = 0; i < REPLICAS; i++)
        attn_engine_destroy(replicas[i].engine);
    free(cache_request.config);
}

static void start(struct replica *replica)
{
    attn_error error;
    struct storage_settings settings = {replica->folder, .store_url = "simulated"};
    expect_ok(registry_open(&replica->registry, replica->engine, &settings, &error), &error);
}

static void stop(struct replica *replica, bool crashes)
{
    attn_error error;
    replica->crashing = crashes;
    expect_ok(registry_close(&replica->registry, &error), &error);
    replica->crashing = false;
    if (replica->engine->caches.pool.used)
        violation("memory is left after the last cache");
}

void replica_begin(int index, double sequence_ttl_s)
{
    cache_request.sequence_ttl_s = sequence_ttl_s;
    replicas[index].known_cache = 0;
    start(&replicas[index]);
}

/* Emptying the folder is quicker than making another. */
void replica_end(int index)
{
    struct folder *folder = replicas[index].background->folder;
    attn_error error;
    attn_cache *cache;
    for (int64_t key = 0; (cache = cache_pin_next(&folder->caches, &key));) {
        expect_ok(folder_drop(cache, &(struct control){0}, &error), &error);
        cache_unpin(&folder->caches, cache);
    }
    stop(&replicas[index], true);
}

/* ---- Requests ---- */

struct request_context {
    struct replica *replica;
    struct client_call call;
    attn_cache *cache;
    struct control control;
    attn_error error;
};

static int last_token_of(attn_cache *cache, int64_t id, int token)
{
    const struct page_table *table = cache_find(cache, id)->tracks;
    return (int)((const float *)table->pages[token / KEY_TILE]->data)[token % KEY_TILE];
}

/* The version that a sequence holds now. It must be resident, if it exists. */
static int version_of(attn_cache *cache, int64_t id)
{
    const struct cached_sequence *sequence = cache_find(cache, id);
    if (!sequence || !sequence->committed)
        return NO_VERSION;
    struct tokens tokens = {.count = (int)sequence->tracks->length};
    for (int i = 0; i < tokens.count; i++)
        tokens.at[i] = (float)last_token_of(cache, id, i);
    return model_identify(&tokens);
}

static attn_status allocate_export(void *memory, attn_sequence_data *data, attn_error *error)
{
    (void)error;
    data->lengths.data = memory;
    data->k.data = data->v.data = (int64_t *)memory + 1;
    return ATTN_OK;
}

/* Returns its length, or -1 if it cannot be read. */
static int read_sequence(struct request_context *context)
{
    int64_t memory[1 + MOST_TOKENS];
    attn_status status =
        attn_cache_export(context->cache, context->call.id, &(attn_sequence_data){0},
                          allocate_export, memory, &context->error);
    if (status != ATTN_OK && status != ATTN_NOT_FOUND) {
        trace("is refused: %s", context->error.message);
        model_refused(&context->call, status);
        return -1;
    }
    model_found(&context->call,
                status == ATTN_OK ? version_of(context->cache, context->call.id) : NO_VERSION);
    return status == ATTN_OK ? (int)memory[0] : 0;
}

static void do_read(struct request_context *context)
{
    read_sequence(context);
}

static void do_write(struct request_context *context)
{
    const struct cached_sequence *known = cache_find(context->cache, context->call.id);
    int length = known ? (int)known->tracks->length : 0;
    int position = chance(0.75)  ? min64(length, MOST_TOKENS - 70)
                   : chance(0.5) ? pick(length / 2 + 1)
                                 : 0;
    int count = chance(0.5) ? 1 + pick(3) : 60 + pick(10);
    float tokens[MOST_TOKENS];
    int64_t id = context->call.id;
    attn_tensor rows = {tokens, ATTN_F32, 2, {count, 1}};
    attn_error *error = &context->error;
    attn_call *call;
    attn_plan *plan = NULL;
    expect_ok(attn_call_create(&call, error), error);
    attn_call_set_cache(call, context->cache);
    attn_call_set_tensor(call, "k", &rows, error);
    attn_call_set_tensor(call, "v", &rows, error);
    attn_call_set_tensor(call, "seq_ids", &(attn_tensor){&id, ATTN_I64, 1, {1}}, error);
    attn_call_set_number(call, "position", position, error);
    attn_status status = attn_call_plan(context->replica->engine, call, &plan, error);
    if (status == ATTN_OK) {
        int parent = version_of(context->cache, id);
        model_found(&context->call, parent);
        int version = model_write(&context->call, parent, position, count);
        for (int i = 0; i < count; i++)
            tokens[i] = (float)version;
        expect_ok(attn_plan_execute(plan, error), error);
        attn_plan_commit(plan);
        attn_plan_destroy(plan);
    } else {
        trace("is refused: %s", error->message);
        if (status != ATTN_NOT_FOUND && strcmp(error->field, "position") != 0)
            model_refused(&context->call, status);
    }
    attn_call_destroy(call);
}

static void save(struct request_context *context, bool replace)
{
    model_saving(&context->call, replace);
    attn_status status =
        storage_save(context->cache, context->call.id, replace, &context->control, &context->error);
    trace("%s", status == ATTN_OK ? "has saved" : context->error.message);
    model_saved(&context->call, status);
}

static void do_save(struct request_context *context)
{
    save(context, false);
}

static void do_write_and_save(struct request_context *context)
{
    do_write(context);
    save(context, false);
}

static void do_replace(struct request_context *context)
{
    save(context, true);
}

static void do_delete(struct request_context *context)
{
    attn_status status =
        sequence_erase(context->cache, context->call.id, &context->control, &context->error);
    trace("%s", status == ATTN_OK ? "has deleted it" : context->error.message);
    model_deleted(&context->call, status);
}

static void do_publish(struct request_context *context)
{
    struct prompt prompt = {prompt_tokens, .count = KEY_TILE};
    if (read_sequence(context) < KEY_TILE ||
        prefix_publish(context->cache, context->call.id, &prompt, &context->control,
                       &context->error) != ATTN_OK)
        return;
    model_publishing(&context->call, last_token_of(context->cache, context->call.id, KEY_TILE - 1));
    storage_share_prefix(context->cache, &prompt, &context->control);
}

static void do_match(struct request_context *context)
{
    int64_t length;
    if (prefix_match(context->cache, MATCHED_ID, &(struct prompt){prompt_tokens, .count = KEY_TILE},
                     true, &length, &context->control, &context->error) == ATTN_OK &&
        length)
        model_matched(&context->call, last_token_of(context->cache, MATCHED_ID, KEY_TILE - 1));
}

static void do_list(struct request_context *context)
{
    storage_discover(context->cache, &context->control);
}

static void note_cache(struct replica *replica, const struct client_call *call)
{
    struct named_cache *held = registry_hold_next(&replica->registry, "");
    int64_t key = held ? cache_state(held->cache)->key : 0;
    if (key != replica->known_cache)
        model_cache_changed(call);
    replica->known_cache = key;
    if (held)
        registry_release(&replica->registry, held, false);
}

/* Holds the cache, as a client would that creates it whenever it is not found. */
static void request(struct replica *replica, int id, const char *name,
                    void (*run)(struct request_context *))
{
    struct request_context context = {replica, .call = {replica->index, id, world.now_ns}};
    struct named_cache *held;
    trace("%s %d", name, id);
    attn_status status =
        registry_hold(&replica->registry, NAME, &context.control, &held, &context.error);
    if (status != ATTN_OK)
        expect_ok(registry_create(&replica->registry, NAME, &cache_request, &context.control, &held,
                                  &context.error),
                  &context.error);
    note_cache(replica, &context.call);
    context.cache = held->cache;
    run(&context);
    registry_release(&replica->registry, held, true);
}

/* ---- Everything else that a replica does ---- */

static void delete_cache(struct replica *replica)
{
    struct client_call call = {replica->index, 0, world.now_ns};
    model_cache_deleted(
        &call, registry_delete(&replica->registry, NAME, &(struct control){0}, &(attn_error){0}));
    note_cache(replica, &call);
}

static void restart(struct replica *replica, bool crashes)
{
    stop(replica, crashes);
    (crashes ? model_crashed : model_flushed)(replica->index);
    start(replica);
    note_cache(replica, &(struct client_call){replica->index, 0, world.now_ns});
}

static void restart_cleanly(struct replica *replica)
{
    restart(replica, false);
}

static void crash(struct replica *replica)
{
    restart(replica, true);
}

static void write_back(struct replica *replica)
{
    attn_error error;
    expect_ok(folder_flush(replica->background->folder, &error), &error);
    model_flushed(replica->index);
}

static void evict(struct replica *replica)
{
    struct pager *pager = replica->engine->caches.pager;
    pager->evict(pager, &(struct control){0}, &(attn_error){0});
}

static void expire(struct replica *replica)
{
    registry_expire(&replica->registry);
}

static void refresh(struct replica *replica)
{
    for (int i = 0; i < 2 * SEQUENCES && refresh_one(replica->background); i++)
        continue;
}

static void sweep(struct replica *replica)
{
    refresh_all_and_sweep(replica->background);
}

static const struct action {
    const char *name;
    int weight;
    void (*request)(struct request_context *);
    void (*chore)(struct replica *);
} actions[] = {
    {"read", 22, .request = do_read},
    {"write", 14, .request = do_write},
    {"write and save", 18, .request = do_write_and_save},
    {"save", 8, .request = do_save},
    {"save with replace", 3, .request = do_replace},
    {"delete", 6, .request = do_delete},
    {"publish", 3, .request = do_publish},
    {"match", 4, .request = do_match},
    {"list", 2, .request = do_list},
    {"delete the cache", 2, .chore = delete_cache},
    {"restart", 2, .chore = restart_cleanly},
    {"crash", 2, .chore = crash},
    {"write back", 2, .chore = write_back},
    {"evict", 2, .chore = evict},
    {"expire", 3, .chore = expire},
    {"extend leases", 4, .chore = refresh},
    {"sweep", 3, .chore = sweep},
};

void replica_act(int index)
{
    const struct action *action = actions;
    for (int draw = pick(100); draw >= action->weight; action++) /* the weights add up to 100 */
        draw -= action->weight;
    if (action->request) {
        request(&replicas[index], chance(0.75) ? 0 : 1, action->name, action->request);
    } else {
        trace("%s", action->name);
        action->chore(&replicas[index]);
    }
}

void replica_sweep(int index)
{
    trace("sweep");
    sweep(&replicas[index]);
}

void replica_read_all(int index)
{
    for (int id = 0; id < SEQUENCES; id++)
        request(&replicas[index], id, "read", do_read);
}
