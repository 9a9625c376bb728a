/* Threads write, read, fork and erase in one cache at once, against a model of it.
 *
 * With q = 0, a read gives the mean of a history's values, and its lse the history's length. Each
 * thread has sequences of its own, whose values the model knows. All threads also fight over a few
 * common sequences, in which token j always has the value j, and fork those into their own. */
#include "caches.h"
#include "files.h"

#include <pthread.h>

enum { THREADS = 4, STEPS = 1500, COMMON = 2, OWN = 3, LAYERS = 2, MOST_TOKENS = 400 };

struct model {
    bool exists;
    int length[LAYERS];
    float values[LAYERS][MOST_TOKENS];
};

struct actor {
    pthread_t thread;
    attn_engine *engine;
    attn_cache *cache;
    struct random random;
    int64_t first_id;
    struct model own[OWN];
    int reads;
};

/* Writes `count` values if there are any, and reads the history. */
static attn_status call(struct actor *actor, int64_t id, int layer, int position, float *values,
                        int count, bool commit, int *length, float *mean)
{
    float zero = 0, lse = 0;
    struct request request = {.cache = actor->cache,
                              .q = {&zero, ATTN_F32, 2, {1, 1}},
                              .seq_ids = {&id, ATTN_I64, 1, {1}},
                              .options = options_default()};
    request.options.layer = layer;
    request.options.return_lse = true;
    if (count) {
        request.k = request.v = (attn_tensor){values, ATTN_F32, 2, {count, 1}};
        request.options.position = position;
    }
    attn_plan *plan;
    attn_error error;
    TRY(plan_create(actor->engine, &request, &plan, &error));
    plan->outputs.output.data = mean;
    plan->outputs.lse.data = &lse;
    attn_status status = attn_plan_execute(plan, &error);
    if (commit)
        attn_plan_commit(plan);
    attn_plan_destroy(plan);
    *length = (int)lround(exp((double)lse));
    return status;
}

#define require(condition)                                                                         \
    ((condition) ? (void)0 : abort()) /* check's own asserts are not for threads */

static void read_own(struct actor *actor, int slot, int layer)
{
    const struct model *model = &actor->own[slot];
    int length;
    float mean, sum = 0;
    require(call(actor, actor->first_id + slot, layer, 0, NULL, 0, true, &length, &mean) ==
            (model->exists ? ATTN_OK : ATTN_NOT_FOUND));
    for (int j = 0; j < model->length[layer]; j++)
        sum += model->values[layer][j];
    require(!model->exists ||
            (length == model->length[layer] && mean == (length ? sum / (float)length : 0)));
    actor->reads += model->exists;
}

static void write_own(struct actor *actor, int slot, int layer)
{
    struct model *model = &actor->own[slot];
    struct random *random = &actor->random;
    int had = model->length[layer], length;
    int position = (int)min64(random_chance(random, 0.6) ? had : random_between(random, 0, had + 1),
                              MOST_TOKENS - 70);
    int count = (int)random_between(random, 1, 70);
    float values[70], mean;
    for (int j = 0; j < count; j++)
        values[j] = (float)random_between(random, 0, 999);
    bool commit = random_chance(random, 0.9);
    require(call(actor, actor->first_id + slot, layer, position, values, count, commit, &length,
                 &mean) == (position > had ? ATTN_CONFLICT : ATTN_OK));
    if (position > had || !commit)
        return;
    memcpy(model->values[layer] + position, values, (size_t)count * sizeof *values);
    model->length[layer] = position + count;
    model->exists = true;
}

static void fork_own(struct actor *actor, int from, int to)
{
    struct model source = actor->own[from];
    int64_t length = random_between(&actor->random, 0, max64(source.length[0], source.length[1]));
    attn_error error;
    require(
        attn_cache_fork(actor->cache,
                        &(attn_fork){actor->first_id + from, actor->first_id + to, length, true},
                        &error) == (source.exists ? ATTN_OK : ATTN_NOT_FOUND));
    for (int layer = 0; layer < LAYERS; layer++)
        source.length[layer] = (int)min64(source.length[layer], length);
    if (source.exists)
        actor->own[to] = source;
}

static void write_common(struct actor *actor, int64_t id, int layer)
{
    int position = (int)random_between(&actor->random, -20, 90),
        count = (int)random_between(&actor->random, 0, 150), length;
    float values[150], mean;
    position = position < 0 ? 0 : position;
    for (int j = 0; j < count; j++)
        values[j] = (float)(position + j);
    if (call(actor, id, layer, position, values, count, true, &length, &mean) == ATTN_OK)
        require(mean == (length ? (float)(length - 1) / 2 : 0) &&
                (count == 0 || length == position + count));
}

static void fork_common(struct actor *actor, int64_t id, int slot)
{
    attn_error error;
    if (attn_cache_fork(actor->cache, &(attn_fork){id, actor->first_id + slot, -1, true}, &error) !=
        ATTN_OK)
        return;
    struct model *model = &actor->own[slot];
    model->exists = true;
    for (int layer = 0; layer < LAYERS; layer++) {
        float mean;
        require(call(actor, actor->first_id + slot, layer, 0, NULL, 0, true, &model->length[layer],
                     &mean) == ATTN_OK);
        for (int j = 0; j < MOST_TOKENS; j++)
            model->values[layer][j] = (float)j;
    }
}

static void *act(void *argument)
{
    struct actor *actor = argument;
    attn_error error;
    for (int step = 0; step < STEPS; step++) {
        int slot = (int)random_between(&actor->random, 0, OWN - 1),
            layer = (int)random_between(&actor->random, 0, LAYERS - 1);
        int64_t common = random_between(&actor->random, 0, COMMON - 1),
                dice = random_between(&actor->random, 0, 99);
        if (dice < 45) {
            write_own(actor, slot, layer);
        } else if (dice < 75) {
            write_common(actor, common, layer);
        } else if (dice < 85) {
            fork_own(actor, slot, (int)random_between(&actor->random, 0, OWN - 1));
        } else if (dice < 94) {
            fork_common(actor, common, slot);
        } else if (dice < 97) {
            attn_cache_erase(actor->cache, common, &error);
        } else {
            require((attn_cache_erase(actor->cache, actor->first_id + slot, &error) == ATTN_OK) ==
                    actor->own[slot].exists);
            actor->own[slot] = (struct model){0};
        }
        for (slot = 0; slot < OWN; slot++)
            read_own(actor, slot, layer);
    }
    return NULL;
}

START_TEST(concurrent_operations_agree_with_the_model)
{
    static struct actor actors[THREADS];
    attn_engine *engine = engine_new(0, 2);
    attn_cache *cache = cache_new(engine, (attn_cache_geometry){LAYERS, 1, 1, 1, ATTN_F32});
    for (int t = 0; t < THREADS; t++) {
        actors[t] = (struct actor){.engine = engine,
                                   .cache = cache,
                                   .random = random_seeded((uint64_t)_i * THREADS + t),
                                   .first_id = COMMON + t * OWN};
        pthread_create(&actors[t].thread, NULL, act, &actors[t]);
    }
    for (int t = 0; t < THREADS; t++) {
        pthread_join(actors[t].thread, NULL);
        ck_assert_int_gt(actors[t].reads, STEPS);
    }
    attn_cache_destroy(cache);
    ck_assert_int_eq(attn_engine_describe(engine).cache_bytes, 0);
    attn_engine_destroy(engine);
}
END_TEST

void cache_model_tests(TCase *tests)
{
    tcase_add_loop_test(tests, concurrent_operations_agree_with_the_model, 0, 3);
}
