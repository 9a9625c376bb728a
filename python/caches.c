/* Caches and their sequences. Messages and replies are those of the routes under /v1/caches. */
#include "binding.h"

#include "core/cache/export.h"
#include "core/cache/sequences.h"
#include "proto/sequence_file.h"

#include <inttypes.h>

struct errand {
    struct registry *registry;
    const char *name;
    int64_t id;
    struct bytes body;
    struct named_cache *held;
    struct control control;
    FILE *out; /* for the reply */
    attn_error *error;
};

static attn_status describe(struct errand *errand, const struct named_cache *entry)
{
    int64_t lengths[MOST_LAYERS];
    if (!print_cache_start(errand->out, entry->name, entry->cache, entry->ttl_s))
        return out_of_memory(errand->error);
    for (int64_t id = -1, count = 0; cache_next(entry->cache, &id, lengths); count++)
        print_sequence(errand->out, count == 0, id, lengths, entry->cache->config->layers);
    print_cache_end(errand->out, -1);
    return ATTN_OK;
}

static attn_status list_caches(struct errand *errand)
{
    char last[MAX_NAME_LENGTH + 1] = "";
    fputs("{\"caches\":[", errand->out);
    for (struct named_cache *entry; (entry = registry_hold_next(errand->registry, last));) {
        fputs(*last ? "," : "", errand->out);
        attn_status status = describe(errand, entry);
        memcpy(last, entry->name, sizeof last);
        registry_release(errand->registry, entry, false);
        TRY(status);
    }
    fputs("]}", errand->out);
    return ATTN_OK;
}

static attn_status create_cache(struct errand *errand)
{
    struct cache_request request;
    TRY(decode_cache(errand->body, &request, errand->error));
    attn_status status = registry_create(errand->registry, errand->name, &request, &errand->control,
                                         &errand->held, errand->error);
    free(request.config);
    return status;
}

static attn_status show_cache(struct errand *errand)
{
    struct named_cache *entry;
    TRY(registry_hold(errand->registry, errand->name, &errand->control, &entry, errand->error));
    attn_status status = describe(errand, entry);
    registry_release(errand->registry, entry, false);
    return status;
}

static attn_status delete_cache(struct errand *errand)
{
    return registry_delete(errand->registry, errand->name, &errand->control, errand->error);
}

static attn_status begin(struct errand *errand)
{
    TRY(sequence_begin(errand->held->cache, &errand->id, &errand->control, errand->error));
    fprintf(errand->out, "{\"id\":%" PRId64 "}", errand->id);
    return ATTN_OK;
}

static attn_status publish(struct errand *errand)
{
    struct prompt_request request;
    attn_status status = decode_prompt(errand->body, false, &request, errand->error);
    if (status == ATTN_OK)
        status = prefix_publish(errand->held->cache, errand->id, &request.prompt, &errand->control,
                                errand->error);
    prompt_request_free(&request);
    return status;
}

static attn_status match(struct errand *errand)
{
    struct prompt_request request;
    int64_t length = 0;
    attn_status status = decode_prompt(errand->body, true, &request, errand->error);
    if (status == ATTN_OK)
        status = prefix_match(errand->held->cache, errand->id, &request.prompt, request.replace,
                              &length, &errand->control, errand->error);
    prompt_request_free(&request);
    fprintf(errand->out, "{\"length\":%" PRId64 "}", length);
    return status;
}

static attn_status save(struct errand *errand)
{
    return attn_fail(errand->error, ATTN_CONFLICT, NULL,
                     "an Engine keeps caches only in memory: export the sequence, or use a server "
                     "with --data-dir");
}

static attn_status fork_sequence(struct errand *errand)
{
    attn_fork fork = {.from = errand->id};
    TRY(decode_fork(errand->body, &fork, errand->error));
    return sequence_fork(errand->held->cache, &fork, &errand->control, errand->error);
}

static attn_status place_in_file(void *context, attn_sequence_data *data, attn_error *error)
{
    char **file = context;
    if (!(*file = malloc(sequence_file_bytes(data))))
        return out_of_memory(error);
    sequence_file_place(data, *file);
    return ATTN_OK;
}

static attn_status export(struct errand *errand)
{
    attn_sequence_data data;
    char *buffer = NULL;
    attn_status status = sequence_export(errand->held->cache, errand->id, &data, place_in_file,
                                         &buffer, &errand->control, errand->error);
    if (status == ATTN_OK) {
        struct bytes file = sequence_file_finish(&data, buffer);
        fwrite(file.data, 1, file.size, errand->out);
    }
    free(buffer);
    return status;
}

static attn_status import(struct errand *errand)
{
    attn_sequence_data data;
    TRY(sequence_file_read(errand->body, &data, errand->error));
    return sequence_import(errand->held->cache, errand->id, &data, &errand->control, errand->error);
}

static attn_status erase(struct errand *errand)
{
    return sequence_erase(errand->held->cache, errand->id, &errand->control, errand->error);
}

/* Each is named by its method, and by its path's words after /v1/caches. */
static const struct action {
    const char *name;
    attn_status (*run)(struct errand *errand);
} actions[] = {
    {"GET", list_caches},
    {"PUT name", create_cache},
    {"GET name", show_cache},
    {"DELETE name", delete_cache},
    {"POST name sequences", begin},
    {"POST name sequences id publish", publish},
    {"POST name sequences id match", match},
    {"POST name sequences id save", save},
    {"POST name sequences id fork", fork_sequence},
    {"GET name sequences id", export},
    {"PUT name sequences id", import},
    {"DELETE name sequences id", erase},
};

/* Without the GIL. */
static attn_status run(struct errand *errand, const char *name)
{
    const struct action *action = actions;
    while (action < actions + COUNT(actions) && strcmp(action->name, name) != 0)
        action++;
    if (action == actions + COUNT(actions))
        return attn_fail(errand->error, ATTN_NOT_FOUND, NULL, "an Engine has no '%.64s'", name);
    TRY(check_sequence_id(errand->id, "id", errand->error));
    if (strstr(name, "sequences"))
        TRY(registry_hold(errand->registry, errand->name, &errand->control, &errand->held,
                          errand->error));
    attn_status status = action->run(errand);
    if (errand->held)
        registry_release(errand->registry, errand->held, true);
    return status;
}

PyObject *engine_manage(PyObject *self, PyObject *arguments)
{
    struct session session;
    struct errand errand = {&((struct engine_object *)self)->registry, .error = &session.error};
    const char *action;
    long long id;
    PyObject *flag;
    if (!PyArg_ParseTuple(arguments, "ssLy#O", &action, &errand.name, &id, &errand.body.data,
                          &errand.body.size, &flag) ||
        !session_begin(&session, self, flag))
        return NULL;
    errand.id = id;
    struct bytes text = {0};
    if (!(errand.out = open_memstream(&text.data, &text.size)))
        return session_end(&session, NULL);
    control_start(&errand.control, 0, session_cancelled, &session);
    session_leave(&session);
    attn_status status = run(&errand, action);
    text = close_text(errand.out, &text);
    session_return(&session);
    PyObject *reply = status == ATTN_OK && text.data
                          ? PyBytes_FromStringAndSize(text.data, (Py_ssize_t)text.size)
                          : NULL;
    free(text.data);
    return session_end(&session, reply);
}
