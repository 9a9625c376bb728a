#include "write.h"

#include "core/pages/formats/int8.h"
#include "core/pages/key_encoder.h"
#include "core/pages/single_centre.h"
#include "core/pages/sketch_encode.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

struct writing {
    const struct cached_call *call;
    const struct problem *problem;
    const struct row_ops *ops;
    _Atomic(const char *) overflowed; /* the tensor, if one held a number past the cache's range */
    pthread_mutex_t mutex;
    struct loss losses[2]; /* by side */
    struct view rotated;
    atomic_bool queries_overflowed;
};

typedef struct {
    _Alignas(CACHE_LINE) float at[ATTN_MAX_HEAD_DIM];
} float_row;

/* One task's work: the keys or the values of one head of one sequence. */
struct head_writer {
    const struct row_ops *ops;
    const struct page_layout *const *layouts;
    int extensions;
    const struct update *update;
    int64_t head;
    enum side side;
    int width;
    struct loss loss;
    struct key_encoder encoder; /* for keys that have transforms */
    bool has_stored;
    /* All are padded with zeros. `row` is `given` after any rotation. Between rows, `previous` and
     * `stored` are the row before, as it came and as it is held. */
    float_row given, row, rest, stored, previous;
};

static const struct page *page_for(const struct head_writer *writer, int extension, int64_t token)
{
    return extension < writer->extensions
               ? page_at(&writer->update->extensions[extension].pages, token)
               : NULL;
}

/* Copies the tokens that come before the update's position in its first fresh page. */
static void copy_prefix(const struct head_writer *writer, int extension)
{
    const struct page_layout *layout = writer->layouts[extension];
    const struct page_list *pages = &writer->update->extensions[extension].pages;
    int64_t tokens = writer->update->position - pages->kept_count * KEY_TILE;
    if (tokens <= 0 || !pages->fresh[0])
        return;
    struct rows old =
        page_rows(layout, pages->kept[pages->kept_count], writer->head, writer->side, (int)tokens);
    memcpy(page_row(layout, pages->fresh[0], writer->head, writer->side, 0), old.data,
           (size_t)(tokens * old.stride));
    if (old.scales)
        memcpy(page_scales(layout, pages->fresh[0], writer->head, writer->side), old.scales,
               (size_t)tokens * sizeof *old.scales);
    if (old.transforms.layout)
        memcpy(page_transforms(layout, pages->fresh[0], writer->head, writer->side).keys,
               old.transforms.keys, transforms_bytes(old.transforms.layout));
}

/* False if the token is not held. */
static bool read_back(const struct head_writer *writer, int64_t token, float_row *to)
{
    const struct page *page = token < 0 ? NULL : page_for(writer, 0, token);
    if (page) {
        struct rows rows =
            page_rows(writer->layouts[0], page, writer->head, writer->side, KEY_TILE);
        writer->ops->decode(to->at, &rows, token % KEY_TILE);
    }
    return page;
}

/* The key less its centre, and divided by its gains. */
static const float *transform_key(struct head_writer *writer, int64_t token)
{
    const struct page_layout *layout = writer->layouts[0];
    struct arriving_key key = {writer->given.at, writer->row.at,
                               writer->has_stored ? writer->stored.at : NULL};
    int slot = (int)(token % KEY_TILE);
    struct rows page = page_rows(layout, page_for(writer, 0, token), writer->head, KEYS, slot),
                before;
    bool follows = slot == 0 && writer->has_stored;
    if (follows)
        before = page_rows(layout, page_for(writer, 0, token - 1), writer->head, KEYS, KEY_TILE);
    if (!layout->transform_layout.gains)
        return single_centre_next(writer->ops, &page, follows ? &before : NULL, key.rotated,
                                  writer->rest.at);
    if (slot == 0 || token == writer->update->position)
        key_encoder_open(&writer->encoder, layout, writer->ops, page);
    if (follows)
        key_encoder_follow(&writer->encoder, &before, key);
    return key_encoder_next(&writer->encoder, key, writer->rest.at);
}

/* Attention tells keys apart by their differences, so a key's error is held against its distance
 * from the key before it. */
static void measure_loss(struct head_writer *writer, int64_t token)
{
    float *row = writer->row.at, *rest = writer->rest.at;
    bool differs = writer->side == KEYS && token > 0;
    writer->has_stored = read_back(writer, token, &writer->stored);
    for (int d = 0; d < writer->width; d++)
        rest[d] = row[d] - writer->stored.at[d];
    double error = dot_product(rest, rest, writer->width);
    for (int d = 0; d < writer->width; d++) {
        rest[d] = row[d] - (differs ? writer->previous.at[d] : 0);
        writer->previous.at[d] = row[d];
    }
    double energy = dot_product(rest, rest, writer->width) * (differs ? 0.5 : 1);
    if (isfinite(error + energy)) {
        writer->loss.error += error;
        writer->loss.energy += energy;
    }
}

static void load_row(struct head_writer *writer, const struct rows *row)
{
    writer->ops->to_f32(writer->given.at, row->data, row->dtype, row->width);
    memcpy(writer->row.at, writer->given.at, sizeof(float) * (size_t)row->width);
    if (writer->side == KEYS && writer->layouts[0]->rotated)
        rotate(writer->row.at, row->width);
}

/* False if what is stored may not be finite. */
static bool write_row(struct head_writer *writer, const struct rows *row, int64_t token)
{
    const struct page_layout *layout = writer->layouts[0];
    const struct page *page = page_for(writer, 0, token);
    int slot = (int)(token % KEY_TILE);
    if (row->dtype == layout->format->dtype)
        return memcpy(page_row(layout, page, writer->head, writer->side, slot), row->data,
                      (size_t)row_bytes(row->dtype, row->width));
    load_row(writer, row);
    const float *floats =
        writer->side == KEYS && layout->transforms ? transform_key(writer, token) : writer->row.at;
    bool finite = true;
    for (int e = 0; (page = page_for(writer, e, token)); e++) {
        const struct kv_format *format = writer->layouts[e]->format;
        uint16_t *scales = page_scales(writer->layouts[e], page, writer->head, writer->side);
        finite &=
            format->encode(format, writer->ops, floats, row->width,
                           page_row(writer->layouts[e], page, writer->head, writer->side, slot),
                           scales ? scales + slot : NULL);
    }
    if (layout->format->quantised)
        measure_loss(writer, token);
    return finite;
}

/* Whether the row's finite numbers fit the format. Those that are not finite are stored as such. */
static bool fits(struct head_writer *writer, struct rows row)
{
    const struct kv_format *format = writer->layouts[0]->format;
    double finite[ATTN_MAX_HEAD_DIM];
    float stored[ATTN_MAX_HEAD_DIM];
    for (size_t i = 0; i < (size_t)row.width; i++) {
        double value = attn_load(row.data, row.dtype, i);
        finite[i] = isfinite(value) ? value : 0;
    }
    load_row(writer, &(struct rows){(const char *)finite, .dtype = ATTN_F64, .width = row.width});
    return format->encode(format, writer->ops, writer->row.at, row.width, (char *)stored,
                          &(uint16_t){0});
}

static void open_head_writer(struct head_writer *writer, const struct writing *writing,
                             int64_t task)
{
    const struct page_layout *layout = writing->call->layouts[0];
    writer->ops = writing->ops;
    writer->layouts = writing->call->layouts;
    writer->extensions = writing->call->extensions;
    writer->update = &writing->call->transaction.updates[task / layout->sides / layout->heads];
    writer->head = task / layout->sides % layout->heads;
    writer->side = task % layout->sides;
    writer->width = layout->width[writer->side];
    writer->loss = (struct loss){0};
    float_row *rows[] = {&writer->given, &writer->row, &writer->rest, &writer->stored,
                         &writer->previous};
    for (size_t i = 0; i < COUNT(rows); i++)
        memset(rows[i], 0, sizeof(float) * (size_t)padded(writer->width));
    for (int e = 0; e < writer->extensions; e++)
        copy_prefix(writer, e);
    writer->has_stored = layout->format->quantised && writer->side == KEYS &&
                         read_back(writer, writer->update->position - 1, &writer->stored);
    memcpy(writer->previous.at, writer->stored.at, sizeof(float) * (size_t)writer->width);
}

static void write_head(void *context, int64_t task, struct worker *worker)
{
    struct writing *writing = context;
    const struct page_layout *layout = writing->call->layouts[0];
    struct head_writer *writer = worker_scratch(worker, sizeof *writer);
    open_head_writer(writer, writing, task);
    const struct view *incoming =
        writer->side == KEYS ? &writing->problem->k : &writing->problem->v;
    int64_t batch = writer->update - writing->call->transaction.updates;
    for (int64_t i = 0; i < writer->update->rows && (i % 256 != 255 || worker_proceed(worker));
         i++) {
        int64_t token = writer->update->position + i;
        struct rows row =
            view_one_row(incoming, batch, (struct row_id){writer->head, i}, writer->width);
        if (!write_row(writer, &row, token) && !fits(writer, row))
            writing->overflowed = writer->side == KEYS ? "k" : "v";
        for (int side = writer->side; token % KEY_TILE == KEY_TILE - 1 && side <= VALUES;
             side += layout->sides)
            page_summarise(layout, page_for(writer, 0, token), writer->head, side);
    }
    if (writer->loss.error + writer->loss.energy == 0)
        return;
    pthread_mutex_lock(&writing->mutex);
    writing->losses[writer->side].error += writer->loss.error;
    writing->losses[writer->side].energy += writer->loss.energy;
    pthread_mutex_unlock(&writing->mutex);
}

/* Rotates a query that is too large for f32's sums. The map is linear, so a power of two can be
 * taken out first. */
static void rotate_large(const struct rows *query, double *to)
{
    float floats[ATTN_MAX_HEAD_DIM];
    double largest = 0;
    int power = 0;
    for (size_t d = 0; d < (size_t)query->width; d++)
        largest = fmax(largest, fabs(attn_load(query->data, query->dtype, d)));
    if (isfinite(largest))
        frexp(largest, &power);
    for (size_t d = 0; d < (size_t)query->width; d++)
        floats[d] = (float)ldexp(attn_load(query->data, query->dtype, d), -power);
    rotate(floats, query->width);
    for (int d = 0; d < query->width; d++)
        to[d] = ldexp(floats[d], power);
}

/* One task: one query head of one sequence. */
static void rotate_head(void *context, int64_t task, struct worker *worker)
{
    struct writing *writing = context;
    const struct problem *problem = writing->problem;
    int64_t batch = task / problem->q_heads, head = task % problem->q_heads;
    _Alignas(CACHE_LINE) float floats[ATTN_MAX_HEAD_DIM];
    for (int64_t i = 0;
         i < problem->sequences[batch].q_len && (i % 256 != 255 || worker_proceed(worker)); i++) {
        struct rows query = view_one_row(&writing->call->queries, batch, (struct row_id){head, i},
                                         problem->head_dim);
        char *to = view_row(&writing->rotated, batch, head, i);
        if (writing->rotated.dtype == ATTN_F64) {
            rotate_large(&query, (double *)to);
            continue;
        }
        writing->ops->to_f32(floats, query.data, query.dtype, query.width);
        rotate(floats, query.width);
        if (!writing->ops->store(to, ATTN_F32, floats, 1, query.width))
            writing->queries_overflowed = true;
    }
}

static attn_status rotate_queries(struct cached_call *call, const struct run *run,
                                  struct writing *writing, attn_dtype dtype)
{
    const struct problem *problem = writing->problem;
    attn_tensor rotated = {
        NULL, dtype, 4, {problem->batch, problem->q_heads, problem->q_rows, problem->head_dim}};
    if (problem->q_starts)
        rotated =
            (attn_tensor){NULL, dtype, 3, {problem->q_tokens, problem->q_heads, problem->head_dim}};
    free(call->rotated_queries);
    rotated.data = call->rotated_queries = malloc(attn_tensor_bytes(&rotated));
    if (!rotated.data)
        return ATTN_NO_MEMORY;
    writing->rotated = problem_view_like_q(problem, &rotated, &(struct strides){0}, ATTN_BHLD);
    struct job job = {rotate_head, writing, problem->batch * problem->q_heads,
                      0.4 * (double)attn_tensor_bytes(&rotated)};
    return pool_run(run->pool, &job, run->control);
}

attn_status cached_call_write(struct cached_call *call, struct problem *problem,
                              const struct run *run, struct metrics *metrics, attn_error *error)
{
    const struct transaction *transaction = &call->transaction;
    const struct page_layout *layout = call->layouts[0];
    struct writing writing = {call, problem, run->backend->ops, .mutex = PTHREAD_MUTEX_INITIALIZER};
    struct job job = {write_head, &writing,
                      layout->sides * layout->heads * transaction->lock.writes.count, 0};
    for (int64_t b = 0; b < transaction->count; b++) {
        const struct update *update = &transaction->updates[b];
        int64_t filled =
            layout->sketch ? (update->position % KEY_TILE + update->rows) / KEY_TILE : 0;
        job.cost_ns += ((layout->format->quantised ? 2 : 0.5) * (double)update->rows +
                        2.0 * KEY_TILE * (double)filled) *
                       (double)(layout->heads * (problem->head_dim + problem->value_dim));
    }
    TRY(pool_run(run->pool, &job, run->control));
    metrics->quantised = layout->format->quantised && job.tasks;
    metrics->losses[KEYS] = writing.losses[KEYS];
    metrics->losses[VALUES] = writing.losses[layout->sides - 1];
    const char *overflowed = writing.overflowed;
    if (overflowed)
        return attn_fail(error, ATTN_INVALID, overflowed,
                         "%s holds a number that is too large for a cache of dtype %s", overflowed,
                         arithmetic_name(layout->format->dtype));
    if (!layout->rotated || !call->queries.data)
        return ATTN_OK;
    TRY(rotate_queries(call, run, &writing, ATTN_F32));
    if (writing.queries_overflowed)
        TRY(rotate_queries(call, run, &writing, ATTN_F64));
    problem->q = writing.rotated;
    return ATTN_OK;
}
