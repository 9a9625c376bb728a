#include "write.h"

#include "formats/int8.h"
#include "summary.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

struct writing {
    const struct cached_call *call;
    const struct problem *problem;
    const struct row_ops *ops;
    _Atomic(const char *) overflowed; /* the tensor, if one held a number past the cache's range */
    pthread_mutex_t lock;
    struct loss losses[2]; /* by side */
    struct view rotated;
    atomic_bool queries_overflowed;
};

typedef struct {
    _Alignas(CACHE_LINE) float at[ATTN_MAX_HEAD_DIM];
} float_row;

/* One task's work: the keys or the values of one head of one sequence. */
struct pen {
    const struct row_ops *ops;
    const struct paging *const *pagings;
    int extensions;
    const struct draft *draft;
    int64_t head;
    enum side side;
    int width;
    struct loss loss;
    float_row row, rest, stored, previous; /* all padded with zeros */
};

static const struct page *page_for(const struct pen *pen, int extension, int64_t token)
{
    return extension < pen->extensions ? page_at(&pen->draft->extensions[extension].pages, token)
                                       : NULL;
}

/* Copies the tokens that come before the draft's position in its first fresh page. */
static void copy_prefix(const struct pen *pen, int extension)
{
    const struct paging *paging = pen->pagings[extension];
    const struct page_list *pages = &pen->draft->extensions[extension].pages;
    int64_t tokens = pen->draft->position - pages->kept_count * KEY_TILE;
    if (tokens <= 0 || !pages->fresh[0])
        return;
    struct rows old =
        page_rows(paging, pages->kept[pages->kept_count], pen->head, pen->side, (int)tokens);
    memcpy(page_row(paging, pages->fresh[0], pen->head, pen->side, 0), old.data,
           (size_t)(tokens * old.stride));
    if (old.scales)
        memcpy(page_scales(paging, pages->fresh[0], pen->head, pen->side), old.scales,
               (size_t)tokens * sizeof *old.scales);
    if (old.centre)
        memcpy(page_centre(paging, pages->fresh[0], pen->head), old.centre, centre_bytes(paging));
}

/* False if the token is not held. */
static bool read_back(const struct pen *pen, int64_t token, float_row *to)
{
    const struct page *page = token < 0 ? NULL : page_for(pen, 0, token);
    if (page) {
        struct rows rows = page_rows(pen->pagings[0], page, pen->head, pen->side, KEY_TILE);
        pen->ops->decode(to->at, &rows, token % KEY_TILE);
    }
    return page;
}

/* The mean of a full page's keys. Padding may hold anything, so a key is left out if most others
 * have a scale sixteen times smaller. */
static void mean_of_page(struct pen *pen, const struct page *page, float *mean)
{
    enum { FOUR_EXPONENTS = 4 << 7 };
    struct rows keys = page_rows(pen->pagings[0], page, pen->head, KEYS, KEY_TILE);
    int count = 0;
    memset(mean, 0, sizeof *mean * (size_t)pen->width);
    for (int j = 0; j < KEY_TILE; j++) {
        int smaller = 0;
        for (int i = 0; i < KEY_TILE; i++)
            smaller += keys.scales[i] + FOUR_EXPONENTS < keys.scales[j];
        if (smaller > KEY_TILE / 2)
            continue;
        pen->ops->decode(pen->stored.at, &keys, j);
        for (int d = 0; d < pen->width; d++)
            mean[d] += pen->stored.at[d];
        count++;
    }
    for (int d = 0; d < pen->width; d++)
        mean[d] /= (float)count;
}

/* A page's centre is the mean of the page before it, or else its own first key. It so depends on
 * nothing that comes later, and a key is stored once and for all. */
static void choose_centre(struct pen *pen, struct centre *centre, int64_t token)
{
    const struct page *before = token ? page_for(pen, 0, token - 1) : NULL;
    const float *mean = before ? pen->rest.at : pen->row.at;
    if (before)
        mean_of_page(pen, before, pen->rest.at);
    centre->keys = 0;
    if (!pen->ops->store((char *)centre->elements, ATTN_BF16, mean, 1, padded(pen->width)))
        memset(centre->elements, 0, sizeof *centre->elements * (size_t)padded(pen->width));
}

/* The key less the centre, unless that is longer, as with a sink or after padding. */
static const float *take_centre_out(struct pen *pen, struct centre *centre, int slot)
{
    float *rest = pen->rest.at;
    pen->ops->to_f32(rest, (const char *)centre->elements, ATTN_BF16, pen->width);
    for (int d = 0; d < pen->width; d++)
        rest[d] = pen->row.at[d] - rest[d];
    bool shorter =
        dot_product(rest, rest, pen->width) < dot_product(pen->row.at, pen->row.at, pen->width);
    centre->keys = (centre->keys & low_bits(slot)) | (uint64_t)shorter << slot;
    return shorter ? rest : pen->row.at;
}

/* Attention tells keys apart by their differences, so a key's error is held against its distance
 * from the key before it. */
static void measure_loss(struct pen *pen, int64_t token)
{
    float *row = pen->row.at, *rest = pen->rest.at;
    bool differs = pen->side == KEYS && token > 0;
    read_back(pen, token, &pen->stored);
    for (int d = 0; d < pen->width; d++)
        rest[d] = row[d] - pen->stored.at[d];
    double error = dot_product(rest, rest, pen->width);
    for (int d = 0; d < pen->width; d++) {
        rest[d] = row[d] - (differs ? pen->previous.at[d] : 0);
        pen->previous.at[d] = row[d];
    }
    double energy = dot_product(rest, rest, pen->width) * (differs ? 0.5 : 1);
    if (isfinite(error + energy)) {
        pen->loss.error += error;
        pen->loss.energy += energy;
    }
}

static void load_row(struct pen *pen, const struct rows *row)
{
    pen->ops->to_f32(pen->row.at, row->data, row->dtype, row->width);
    if (pen->side == KEYS && pen->pagings[0]->rotated)
        rotate(pen->row.at, row->width);
}

/* False if what is stored may not be finite. */
static bool write_row(struct pen *pen, const struct rows *row, int64_t token)
{
    const struct paging *paging = pen->pagings[0];
    const struct page *page = page_for(pen, 0, token);
    int slot = (int)(token % KEY_TILE);
    if (row->dtype == paging->format->dtype)
        return memcpy(page_row(paging, page, pen->head, pen->side, slot), row->data,
                      (size_t)row_bytes(row->dtype, row->width));
    load_row(pen, row);
    struct centre *centre = pen->side == KEYS ? page_centre(paging, page, pen->head) : NULL;
    if (centre && slot == 0)
        choose_centre(pen, centre, token);
    const float *floats = centre ? take_centre_out(pen, centre, slot) : pen->row.at;
    bool finite = true;
    for (int e = 0; (page = page_for(pen, e, token)); e++) {
        const struct kv_format *format = pen->pagings[e]->format;
        uint16_t *scales = page_scales(pen->pagings[e], page, pen->head, pen->side);
        finite &= format->encode(format, pen->ops, floats, row->width,
                                 page_row(pen->pagings[e], page, pen->head, pen->side, slot),
                                 scales ? scales + slot : NULL);
    }
    if (paging->format->quantised)
        measure_loss(pen, token);
    return finite;
}

/* Whether the row's finite numbers fit the format. Those that are not finite are stored as such. */
static bool fits(struct pen *pen, struct rows row)
{
    const struct kv_format *format = pen->pagings[0]->format;
    double finite[ATTN_MAX_HEAD_DIM];
    float stored[ATTN_MAX_HEAD_DIM];
    for (size_t i = 0; i < (size_t)row.width; i++) {
        double value = attn_load(row.data, row.dtype, i);
        finite[i] = isfinite(value) ? value : 0;
    }
    load_row(pen, &(struct rows){(const char *)finite, .dtype = ATTN_F64, .width = row.width});
    return format->encode(format, pen->ops, pen->row.at, row.width, (char *)stored, &(uint16_t){0});
}

static void open_pen(struct pen *pen, const struct writing *writing, int64_t task)
{
    const struct paging *paging = writing->call->pagings[0];
    pen->ops = writing->ops;
    pen->pagings = writing->call->pagings;
    pen->extensions = writing->call->extensions;
    pen->draft = &writing->call->transaction.drafts[task / paging->sides / paging->heads];
    pen->head = task / paging->sides % paging->heads;
    pen->side = task % paging->sides;
    pen->width = paging->width[pen->side];
    pen->loss = (struct loss){0};
    float_row *rows[] = {&pen->row, &pen->rest, &pen->stored, &pen->previous};
    for (size_t i = 0; i < COUNT(rows); i++)
        memset(rows[i], 0, sizeof(float) * (size_t)padded(pen->width));
    for (int e = 0; e < pen->extensions; e++)
        copy_prefix(pen, e);
    if (paging->format->quantised && pen->side == KEYS)
        read_back(pen, pen->draft->position - 1, &pen->previous);
}

static void write_head(void *context, int64_t task, struct worker *worker)
{
    struct writing *writing = context;
    const struct paging *paging = writing->call->pagings[0];
    struct pen *pen = worker_scratch(worker, sizeof *pen);
    open_pen(pen, writing, task);
    const struct view *incoming = pen->side == KEYS ? &writing->problem->k : &writing->problem->v;
    int64_t batch = pen->draft - writing->call->transaction.drafts;
    for (int64_t i = 0; i < pen->draft->rows && (i % 256 != 255 || worker_proceed(worker)); i++) {
        int64_t token = pen->draft->position + i;
        struct rows row = view_one_row(incoming, batch, (struct row_id){pen->head, i}, pen->width);
        if (!write_row(pen, &row, token) && !fits(pen, row))
            writing->overflowed = pen->side == KEYS ? "k" : "v";
        for (int side = pen->side; token % KEY_TILE == KEY_TILE - 1 && side <= VALUES;
             side += paging->sides)
            page_summarise(paging, page_for(pen, 0, token), pen->head, side);
    }
    if (pen->loss.error + pen->loss.energy == 0)
        return;
    pthread_mutex_lock(&writing->lock);
    writing->losses[pen->side].error += pen->loss.error;
    writing->losses[pen->side].energy += pen->loss.energy;
    pthread_mutex_unlock(&writing->lock);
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
    const struct paging *paging = call->pagings[0];
    struct writing writing = {call, problem, run->backend->ops, .lock = PTHREAD_MUTEX_INITIALIZER};
    struct job job = {write_head, &writing,
                      paging->sides * paging->heads * transaction->claim.writes.count, 0};
    for (int64_t b = 0; b < transaction->count; b++) {
        const struct draft *draft = &transaction->drafts[b];
        int64_t filled = paging->sketch ? (draft->position % KEY_TILE + draft->rows) / KEY_TILE : 0;
        job.cost_ns += ((paging->format->quantised ? 2 : 0.5) * (double)draft->rows +
                        2.0 * KEY_TILE * (double)filled) *
                       (double)(paging->heads * (problem->head_dim + problem->value_dim));
    }
    TRY(pool_run(run->pool, &job, run->control));
    metrics->quantised = paging->format->quantised && job.tasks;
    metrics->losses[KEYS] = writing.losses[KEYS];
    metrics->losses[VALUES] = writing.losses[paging->sides - 1];
    const char *overflowed = writing.overflowed;
    if (overflowed)
        return attn_fail(error, ATTN_INVALID, overflowed,
                         "%s holds a number that is too large for a cache of dtype %s", overflowed,
                         arithmetic_name(paging->format->dtype));
    if (!paging->rotated || !call->queries.data)
        return ATTN_OK;
    TRY(rotate_queries(call, run, &writing, ATTN_F32));
    if (writing.queries_overflowed)
        TRY(rotate_queries(call, run, &writing, ATTN_F64));
    problem->q = writing.rotated;
    return ATTN_OK;
}
