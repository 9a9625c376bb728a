/* The attention loop.
 *
 * A task is one work item. It walks the key tiles that any query tile of its panel can see. It
 * fetches and packs each once, and steps every query tile that sees it. Hidden tiles are never
 * touched, and wholly visible ones pay nothing for masking. Memory is read fastest forwards. But
 * near keys weigh most, so a fast softmax that can drop far ones is walked backwards, to meet the
 * near ones first. Where a key selection has thinned tiles out, their chosen keys come last,
 * gathered into tiles of their own. A tile of quantised keys whose transforms change midway takes a
 * step for each group of them.
 *
 * An interleaved item has a query tile for each of several key heads. They take turns at each key
 * tile, and together prefetch the next one in the order in which it lies in memory.
 *
 * The walk is optimistic: a matrix product turns a hidden NaN into 0 * NaN, and f32 can overflow.
 * Either shows as a row that is not finite. The task then walks again with non-finite values
 * blanked, which gives the rows that do not see them the bits they would have had. Rows that are
 * still not finite go to the f64 reference. */
#include "loop.h"

#include "core/problem/visibility.h"
#include "gather.h"
#include "output.h"
#include "rebase.h"
#include "schedule.h"

#include <float.h>
#include <math.h>
#include <string.h>

enum { STEPS_PER_CHECK = 16, HIDDEN_TILES_PER_CHECK = 64 };

/* The most that the fast softmax may drop of a row's weight, its heaviest key aside. */
static const float DROPPED_SHARE = 1.0f / 8;

struct loop {
    struct run *run;
    struct schedule schedule;
    _Atomic int64_t pairs[MOST_KERNELS]; /* by the backend's kernels */
};

/* Most walks have one kernel. One that needs whole tiles has a partner for the other steps. */
enum role { MAIN, PARTNER, ROLES };

/* A kernel at work on a walk. */
struct kernel_state {
    const struct kernel *kernel;
    void *key_buffer, *value_buffer;
    struct rows keys, values; /* the present key tile in the kernel's form, if `packed` */
    bool packed;
    int64_t pairs;
};

struct query_tile {
    struct tile state;
    const char *given[MAX_TILE_ROWS]; /* the problem's queries */
    float mask_factors[MAX_TILE_ROWS];
    void *queries[ROLES];
    struct rebased_tile rebased;
    struct visibility visibility;
    const struct row_id *ids;
    const int64_t *batches;
    /* Bit r is for row r. */
    uint64_t seeing;  /* the row sees some key */
    uint64_t spoiled; /* the row sees a value that was blanked */
};

struct walk {
    struct step step;
    struct run *run;
    const struct problem *problem;
    const struct panel *panel;
    const struct key_selection *selection; /* or NULL */
    struct kernel_state kernels[ROLES];
    int roles;
    struct worker *worker;
    struct query_tile *tiles, *tiles_end;
    struct rows keys, values; /* the present key tile */
    struct rows ahead[2];     /* the next one, by side, as far as it is equally spaced */
    struct key_group group;   /* those of its keys that are being stepped */
    char *room;               /* for the source to copy it to */
    float *spare, *gained_queries;
    char *blanked_values; /* on the second walk only */
    uint64_t blanked;     /* bit j: value j of this key tile was not finite */
    bool masked;          /* some step hid a key from a row */
    bool missed; /* the fast softmax dropped keys from a tile with a value that is not finite */
};

/* Scores stay bare dot products, unless something must be added to them or the scale cannot
 * serve as their unit: the largest score must also be the largest logit. */
static bool scores_are_adjusted(const struct problem *problem)
{
    return problem->softcap || problem->slopes.data || attn_dtype_is_float(problem->mask.dtype) ||
           problem->scale < 1e-30;
}

static struct walk *open_walk(struct run *run, const struct panel *panel, struct worker *worker)
{
    const struct problem *problem = run->problem;
    size_t line_bytes = sizeof(float) * (size_t)panel->item->kernel->tile_rows;
    int tile_rows =
        panel->item->interleaved ? panel->segments->rows : panel->item->kernel->tile_rows;
    int tiles = (int)ceil_div(panel->rows, tile_rows);

    struct walk *walk = worker_scratch(worker, sizeof *walk);
    walk->run = run;
    walk->problem = problem;
    walk->panel = panel;
    walk->selection = problem_key_selection(problem, panel->segments->batch);
    walk->roles = panel->item->partner ? ROLES : 1;
    for (int role = MAIN; role < walk->roles; role++)
        walk->kernels[role] = (struct kernel_state){
            role == MAIN ? panel->item->kernel : panel->item->partner,
            worker_scratch(worker, PACK_BYTES), .value_buffer = worker_scratch(worker, PACK_BYTES)};
    walk->worker = worker;
    walk->room = worker_scratch(worker, problem->source.room_bytes);
    walk->spare = worker_scratch(
        worker, line_bytes * (size_t)padded((int)max64(problem->head_dim, problem->value_dim)));
    bool transformed = problem->source.transforms;
    walk->gained_queries =
        worker_scratch(worker, transformed * line_bytes * (size_t)padded(problem->head_dim));
    walk->tiles = worker_scratch(worker, (size_t)tiles * sizeof *walk->tiles);
    walk->tiles_end = walk->tiles + tiles;
    walk->blanked_values = NULL;
    walk->blanked = 0;
    walk->masked = walk->missed = false;

    struct step *step = &walk->step;
    step->reach = cpu_probe()->prefetch_to_l1 ? TO_L1 : TO_L2;
    step->fast = problem->fast;
    step->centred = false;
    step->alibi = problem->slopes.data;
    step->adjusted = scores_are_adjusted(problem);
    step->scale = (float)problem->scale;
    /* NaN sends every row to the reference, which has the range for such a cap. */
    step->softcap =
        problem->softcap && fabs(log10(problem->softcap)) > 20 ? NAN : (float)problem->softcap;
    step->unit = step->adjusted ? 1 : step->scale;

    for (int t = 0; t < tiles; t++) {
        struct query_tile *tile = &walk->tiles[t];
        tile->ids = panel->ids + (ptrdiff_t)t * tile_rows;
        tile->batches = panel->batches + (ptrdiff_t)t * tile_rows;
        tile->state.rows = (int)min64(panel->rows - t * tile_rows, tile_rows);
        tile->state.head_dim = problem->head_dim;
        tile->state.value_dim = problem->value_dim;
        for (int role = MAIN; role < walk->roles; role++)
            tile->queries[role] =
                worker_scratch(worker, query_bytes(walk->kernels[role].kernel, problem->head_dim));
        tile->state.output =
            worker_scratch(worker, line_bytes * (size_t)padded(problem->value_dim));
        tile->rebased.output =
            worker_scratch(worker, transformed * line_bytes * (size_t)padded(problem->value_dim));
        visibility_init(&tile->visibility, problem, &run->summary, tile->batches, tile->ids,
                        tile->state.rows);
    }
    return walk;
}

/* Has the kernels pack the queries for keys of this basis, and zero the output. */
static void begin_basis(struct walk *walk, struct query_tile *tile, struct key_basis basis)
{
    const struct problem *problem = walk->problem;
    const char *queries[MAX_TILE_ROWS];
    memcpy(queries, tile->given, sizeof *queries * (size_t)tile->state.rows);
    if (basis.gains)
        rebase_queries(queries, problem->q.dtype, tile->state.rows, basis.gains,
                       problem->source.transforms, walk->run->backend->ops, walk->gained_queries);
    for (int role = MAIN; role < walk->roles; role++) {
        tile->state.queries = tile->queries[role];
        walk->kernels[role].kernel->begin(&tile->state, queries,
                                          basis.gains ? ATTN_F32 : problem->q.dtype, walk->spare);
    }
    tile->rebased.basis = basis;
}

static void set_output_aside(struct walk *walk, struct query_tile *tile)
{
    walk->panel->item->kernel->end(&tile->state, walk->spare);
    rebase_set_aside(&tile->rebased, &tile->state, walk->spare, walk->step.unit,
                     walk->problem->source.transforms, walk->run->backend->ops);
}

/* Makes up for the transforms of the present group of keys. */
static void meet_group(struct walk *walk, struct query_tile *tile)
{
    const struct problem *problem = walk->problem;
    const struct key_group *group = &walk->group;
    if (!key_basis_equal(tile->rebased.basis, group->basis, problem->source.transforms)) {
        if (tile->rebased.stepped)
            set_output_aside(walk, tile);
        begin_basis(walk, tile, group->basis);
    }
    tile->rebased.stepped = true;
    walk->step.centred = group->centre_count;
    if (group->centre_count)
        walk->run->backend->ops->score_centres(walk->step.offset, tile->given, tile->state.rows,
                                               problem->q.dtype, problem->head_dim, group);
}

/* The tile's output, as [rows][padded(value_dim)]. */
static const float *end_tile(struct walk *walk, struct query_tile *tile)
{
    const struct rebased_tile *rebased = &tile->rebased;
    if (rebased->set_aside || rebased->basis.gains || rebased->basis.value_centre) {
        set_output_aside(walk, tile);
        return rebased->output;
    }
    walk->panel->item->kernel->end(&tile->state, walk->spare);
    return walk->spare;
}

static void begin_tile(struct walk *walk, struct query_tile *tile)
{
    const struct problem *problem = walk->problem;
    struct tile *state = &tile->state;
    for (int r = 0; r < MAX_TILE_ROWS; r++) {
        state->max[r] = -FLT_MAX; /* no finite score is lower, and -inf would give inf - inf */
        state->sum[r] = 0;
    }
    for (int r = 0; r < state->rows; r++) {
        tile->given[r] =
            view_row(&problem->q, tile->batches[r], tile->ids[r].head, tile->ids[r].index);
        tile->mask_factors[r] = (float)head_value(&problem->mask_factors, tile->ids[r].head, 1);
        state->slope[r] = (float)head_value(&problem->slopes, tile->ids[r].head, 0);
    }
    tile->rebased.stepped = tile->rebased.set_aside = false;
    begin_basis(walk, tile, (struct key_basis){0});
    state->negligible =
        DROPPED_SHARE / (float)max64(tile->visibility.any.end - tile->visibility.any.first, 1);
    state->rest = 1; /* the first step has no sum to go by */
    tile->seeing = tile->spoiled = 0;
}

/* Works out which keys each row sees. Returns the number of visible pairs. */
static int64_t mask_step(struct walk *walk, struct query_tile *tile, int64_t first,
                         unsigned content)
{
    struct step *step = &walk->step;
    int rows = tile->state.rows;
    step->count = visibility_keys(&tile->visibility, first);
    step->masked = content & SOME_HIDDEN || low_bits(step->count) & ~walk->group.keys;
    if (!step->masked) {
        tile->seeing = low_bits(rows);
        if (walk->blanked & low_bits(step->count))
            tile->spoiled = low_bits(rows);
        return (int64_t)rows * step->count;
    }
    visibility_bits(&tile->visibility, first, step->visible);
    uint64_t any = 0;
    int64_t pairs = 0;
    for (int r = 0; r < rows; r++) {
        step->visible[r] &= walk->group.keys;
        any |= step->visible[r];
        tile->seeing |= (uint64_t)(step->visible[r] != 0) << r;
        tile->spoiled |= (uint64_t)((step->visible[r] & walk->blanked) != 0) << r;
        pairs += __builtin_popcountll(step->visible[r]);
    }
    step->count = any ? KEY_TILE - __builtin_clzll(any) : 0;
    return pairs;
}

/* Gives the step the present key tile in the kernel's form. */
static void pack_for(struct walk *walk, enum role role)
{
    struct kernel_state *own = &walk->kernels[role];
    if (!own->packed) {
        own->keys = walk->keys;
        own->values = walk->values;
        own->kernel->pack_keys(&own->keys, own->key_buffer);
        own->kernel->pack_values(&own->values, own->value_buffer);
        own->packed = true;
    }
    walk->step.keys = own->keys;
    walk->step.values = own->values;
}

static void run_step(struct walk *walk, struct query_tile *tile, enum role role, int64_t pairs)
{
    if (walk->problem->source.transforms)
        meet_group(walk, tile);
    pack_for(walk, role);
    const struct kernel *kernel = walk->kernels[role].kernel;
    if (kernel->needs_whole_tiles && !kernel->is_accurate(&tile->state, &walk->step))
        pack_for(walk, role = PARTNER);
    walk->kernels[role].pairs += pairs;
    tile->state.queries = tile->queries[role];
    walk->kernels[role].kernel->step(&tile->state, &walk->step);
}

static void step_tile(struct walk *walk, struct query_tile *tile, int64_t first)
{
    const struct problem *problem = walk->problem;
    struct step *step = &walk->step;
    unsigned content = visibility_survey(&tile->visibility, first);
    int64_t pairs = content & SOME_VISIBLE ? mask_step(walk, tile, first, content) : 0;
    if (pairs == 0)
        return;
    step->biased = content & SOME_BIASED;
    for (int r = 0; step->biased && r < tile->state.rows; r++) {
        mask_bias(&problem->mask, tile->visibility.mask[r], first, step->count,
                  walk->run->backend->ops, step->bias[r]);
        if (problem->mask_factors.data)
            for (int j = 0; j < step->count; j++)
                step->bias[r][j] *= tile->mask_factors[r];
    }
    for (int r = 0; step->alibi && r < tile->state.rows; r++)
        step->distance[r] =
            (float)(tile->ids[r].index + problem->sequences[tile->batches[r]].shift - first);

    bool hides = pairs < (int64_t)tile->state.rows * walk->keys.count;
    enum role role = walk->roles > 1 && (hides || step->biased) ? PARTNER : MAIN;
    step->first_key = first;
    walk->masked |= hides;
    run_step(walk, tile, role, pairs);
}

/* Points `values` at a copy in which rows that are not finite are zero, and returns their bits.
 * Where rows have scales apart, only those can be at fault. */
static uint64_t blank_nonfinite(const struct row_ops *ops, struct rows *values, char *copy)
{
    struct rows one = *values;
    if (values->scales) {
        one = plain_rows(values->scales, sizeof *values->scales, ATTN_BF16, 1, 1);
        values->scales = (const uint16_t *)copy;
    } else {
        values->data = copy;
        values->stride = row_bytes(values->dtype, values->width);
    }
    size_t bytes = (size_t)row_bytes(one.dtype, one.width);
    uint64_t blanked = 0;
    one.count = 1;
    for (int j = 0; j < values->count; j++, one.data += one.stride, copy += bytes) {
        if (ops->finite(&one)) {
            memcpy(copy, one.data, bytes);
        } else {
            memset(copy, 0, bytes);
            blanked |= UINT64_C(1) << j;
        }
    }
    return blanked;
}

/* Whether some query tile sees the key tile, and it is to be read in full. */
static bool is_wanted(const struct walk *walk, int64_t first)
{
    if (selected_keys(walk->selection, walk->panel->kv_head, first / KEY_TILE) != ALL_KEYS)
        return false;
    for (const struct query_tile *tile = walk->tiles; tile < walk->tiles_end; tile++)
        if (visibility_survey(&tile->visibility, first) & SOME_VISIBLE)
            return true;
    return false;
}

/* Finds the next key tile from `first` on that is wanted, and has it prefetched.
 * Returns its first key, or -1. */
static int64_t look_ahead(struct walk *walk, int64_t first, int direction)
{
    const struct panel *panel = walk->panel;
    struct step *step = &walk->step;
    for (int hidden = 1;
         first >= panel->item->keys.first && first < panel->item->keys.end &&
         (hidden % HIDDEN_TILES_PER_CHECK || control_proceed(walk->run->control, now_ns()));
         first += direction, hidden++)
        if (is_wanted(walk, first)) {
            struct rows keys, values;
            problem_fetch(walk->problem, panel->segments->batch, panel->kv_head,
                          (struct span){first, panel->item->keys.end}, NULL, &keys, &values);
            walk->ahead[KEYS] = keys;
            walk->ahead[VALUES] = values;
            step->next_keys = prefetch_of(&keys);
            step->next_values = prefetch_of(&values);
            for (int j = 0; keys.scales && j < KEY_TILE; j += CACHE_LINE / sizeof *keys.scales) {
                __builtin_prefetch(keys.scales + j);
                __builtin_prefetch(values.scales + j);
            }
            /* Centres seldom come and go, so those in use now say how much will be read. */
            size_t bytes = !keys.transforms.layout ? 0
                           : step->centred ? centre_bytes(keys.transforms.layout) + CACHE_LINE
                                           : CACHE_LINE;
            for (size_t at = 0; at < bytes; at += CACHE_LINE)
                __builtin_prefetch((const char *)keys.transforms.keys + at);
            if (keys.transforms.layout && walk->tiles->rebased.basis.gains)
                __builtin_prefetch(gains_at(keys.transforms, 0));
            return first;
        }
    step->next_keys.lines = step->next_values.lines = 0;
    walk->ahead[KEYS] = walk->ahead[VALUES] = (struct rows){0};
    return -1;
}

/* Steps these query tiles, which read this key head. */
static void visit_head(struct walk *walk, int64_t first, int64_t kv_head, struct query_tile *tiles,
                       const struct query_tile *tiles_end)
{
    const struct panel *panel = walk->panel;
    const struct row_ops *ops = walk->run->backend->ops;
    struct step *step = &walk->step;
    problem_fetch(walk->problem, panel->segments->batch, kv_head,
                  (struct span){first, panel->item->keys.end}, walk->room, &walk->keys,
                  &walk->values);
    if (walk->blanked_values)
        walk->blanked = blank_nonfinite(ops, &walk->values, walk->blanked_values);
    walk->kernels[MAIN].packed = walk->kernels[PARTNER].packed = false;
    step->dropped = false;
    for (uint64_t left = low_bits(walk->keys.count);
         key_group_next(walk->keys.transforms, &left, &walk->group);)
        for (struct query_tile *tile = tiles; tile < tiles_end; tile++)
            step_tile(walk, tile, first);
    walk->missed |= step->dropped && !ops->finite(&walk->values);
}

/* What one of several heads prefetches: some of the first head's rows, with all the others'. */
static struct prefetch share_of(struct rows rows, int head, int heads)
{
    int first = rows.count * head / heads;
    if (rows.count == 0)
        return (struct prefetch){0};
    rows.data += first * rows.stride;
    rows.count = rows.count * (head + 1) / heads - first;
    rows.width *= heads;
    return prefetch_of(&rows);
}

static void visit_key_tile(struct walk *walk, int64_t first)
{
    if (!walk->panel->item->interleaved) {
        visit_head(walk, first, walk->panel->kv_head, walk->tiles, walk->tiles_end);
        return;
    }
    for (int head = 0, heads = walk->panel->item->segments; head < heads; head++) {
        walk->step.next_keys = share_of(walk->ahead[KEYS], head, heads);
        walk->step.next_values = share_of(walk->ahead[VALUES], head, heads);
        visit_head(walk, first, walk->panel->kv_head + head, walk->tiles + head,
                   walk->tiles + head + 1);
    }
}

/* Every row sees these keys, and they and their values are finite. */
static void visit_chosen_keys(struct walk *walk)
{
    const struct panel *panel = walk->panel;
    struct step *step = &walk->step;
    struct gather *gather = gather_open(walk->run, panel->segments->batch, panel->kv_head,
                                        panel->item->keys, walk->worker);
    step->masked = step->biased = false;
    step->first_key = panel->item->keys.end;
    for (int steps = 1; (steps % STEPS_PER_CHECK || worker_proceed(walk->worker)) &&
                        gather_next(gather, &walk->keys, &walk->values, &walk->group);
         steps++) {
        walk->kernels[MAIN].packed = walk->kernels[PARTNER].packed = false;
        for (struct query_tile *tile = walk->tiles; tile < walk->tiles_end; tile++) {
            step->count = walk->keys.count;
            tile->seeing = low_bits(tile->state.rows);
            run_step(walk, tile, MAIN, (int64_t)tile->state.rows * step->count);
        }
    }
    worker_release(walk->worker, gather);
}

/* False if the request has stopped. */
static bool walk_keys(struct walk *walk)
{
    struct span keys = walk->panel->item->keys;
    bool backwards = walk->step.fast && walk->panel->item->kernel->drops_keys;
    int direction = backwards ? -KEY_TILE : KEY_TILE;
    for (struct query_tile *tile = walk->tiles; tile < walk->tiles_end; tile++)
        begin_tile(walk, tile);
    int64_t next = look_ahead(
        walk, backwards ? round_up(keys.end, KEY_TILE) - KEY_TILE : keys.first, direction);
    int64_t unchecked = 0;
    walk->kernels[MAIN].pairs = walk->kernels[PARTNER].pairs = 0;
    bool proceed = true;
    while (proceed && next >= 0) {
        int64_t first = next;
        next = look_ahead(walk, first + direction, direction);
        visit_key_tile(walk, first);
        unchecked += walk->tiles_end - walk->tiles;
        if (unchecked >= STEPS_PER_CHECK) {
            unchecked = 0;
            proceed = worker_proceed(walk->worker);
        }
    }
    if (proceed && walk->selection)
        visit_chosen_keys(walk);
    kernel_release(walk->panel->item->kernel);
    return walk->run->control->status == ATTN_OK;
}

/* Hands every row of the panel to `writer`. */
static void deliver(struct walk *walk, struct writer *writer)
{
    writer_reset(writer);
    for (struct query_tile *tile = walk->tiles; tile < walk->tiles_end; tile++) {
        const struct tile *state = &tile->state;
        const float *output = end_tile(walk, tile);
        for (int r = 0; r < state->rows; r++) {
            /* Weights that add up to nothing come from scores that overflowed to -inf. */
            bool lost = (tile->spoiled >> r & 1) || (state->sum[r] == 0 && (tile->seeing >> r & 1));
            writer_take(writer, (int)(tile->ids - walk->panel->ids) + r,
                        output + (ptrdiff_t)r * padded(state->value_dim), state->max[r],
                        lost ? NAN : state->sum[r]);
        }
    }
}

static void count_pairs(struct loop *loop, const struct kernel_state *own)
{
    int index = 0;
    while (loop->run->backend->kernels[index] != own->kernel)
        index++;
    loop->pairs[index] += own->pairs;
}

static void run_task(void *context, int64_t task, struct worker *worker)
{
    struct loop *loop = context;
    struct run *run = loop->run;
    const struct problem *problem = run->problem;
    struct panel *panel = worker_scratch(worker, sizeof *panel);
    schedule_panel(&loop->schedule, task, panel);
    if (panel->item->pads)
        output_padding(problem, panel->segments);
    if (panel->rows == 0)
        return;
    if (!panel->item->kernel) {
        run->tally.pairs +=
            output_exactly(run, panel->segments->batch, panel->ids, panel->rows, worker);
        return;
    }

    struct walk *walk = open_walk(run, panel, worker);
    struct writer *writer = worker_scratch(worker, sizeof *writer);
    writer_init(writer, run, panel, walk->step.adjusted ? 1 : problem->scale);
    if (!walk_keys(walk))
        return;
    deliver(walk, writer);
    if ((writer->failures && walk->masked) || walk->missed) {
        walk->blanked_values =
            worker_scratch(worker, sizeof(double) * KEY_TILE * (size_t)problem->value_dim);
        if (!walk_keys(walk))
            return;
        deliver(walk, writer);
    }
    for (int role = MAIN; role < walk->roles; role++)
        count_pairs(loop, &walk->kernels[role]);
    writer_close(writer, worker);
}

static void tally_kernels(const struct loop *loop, struct tally *tally)
{
    const struct kernel *const *kernels = loop->run->backend->kernels;
    bool exact = loop->run->problem->precision == ATTN_F64;
    int64_t most = 0;
    tally->precision = exact ? ATTN_F64 : ATTN_F32;
    tally->kernel = exact ? "reference_f64" : "none";
    for (int i = 0; kernels[i]; i++) {
        tally->pairs += loop->pairs[i];
        if (loop->pairs[i] &&
            precision_rank(kernels[i]->precision) < precision_rank(tally->precision))
            tally->precision = kernels[i]->precision;
        if (loop->pairs[i] > most) {
            most = loop->pairs[i];
            tally->kernel = kernels[i]->name;
        }
    }
}

attn_status loop_run(struct run *run)
{
    struct loop loop = {.run = run};
    attn_status status =
        schedule_init_in(&loop.schedule, run->problem, run->backend, run->threads, run->workspace);
    if (status == ATTN_OK) {
        struct job job = {run_task, &loop, loop.schedule.item_count, loop.schedule.cost_ns};
        status = pool_run(run->pool, &job, run->control);
        tally_kernels(&loop, &run->tally);
    }
    schedule_free(&loop.schedule);
    return status;
}
