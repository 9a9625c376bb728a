#include "probe.h"

#include "core/reference/verify.h"

#include <math.h>
#include <string.h>

_Static_assert(MOST_PROBES <= 64, "a set of probes is one word");

double trial_distance(const struct trial *trial, const double *a, const double *b)
{
    double sum = 0, penalty = trial->probing->penalty;
    for (int d = 0; d < trial->replay.problem->value_dim; d++)
        if (isfinite(a[d]) && isfinite(b[d]))
            sum += fmin(squared(a[d] - b[d]), 1e6 * penalty);
        else if (isfinite(a[d]) || isfinite(b[d]))
            sum += penalty;
    return sum;
}

/* Of the device's scores or probs. The keys that they do not cover get `otherwise`. */
static void load_row(const struct row_replay *replay, const struct view *view, double otherwise,
                     double *to)
{
    const char *row = view_row(view, replay->batch, replay->id.head, replay->id.index);
    int64_t count = min64(replay->count, replay->problem->kv_rows);
    for (int64_t at = 0; at < count; at += ATTN_MAX_HEAD_DIM) {
        struct rows part = plain_rows(row + at * view->stride[COLUMN], 0, view->dtype, 1,
                                      (int)min64(count - at, ATTN_MAX_HEAD_DIM));
        replay->ops->to_f64(to + at, &part);
    }
    for (int64_t j = count; j < replay->count; j++)
        to[j] = otherwise;
}

double trial_replay(struct trial *trial, attn_stage from, const struct flaws *flaws)
{
    const struct view *given = trial->probing->given;
    struct row_replay *replay = &trial->replay;
    if (from > ATTN_STAGE_SOFTMAX && given[ATTN_STAGE_SOFTMAX].data) {
        load_row(replay, &given[ATTN_STAGE_SOFTMAX], 0, replay->probs);
        replay->empty = false;
        replay->sum = 1;
    } else {
        if (from > ATTN_STAGE_SCORES && given[ATTN_STAGE_SCORES].data)
            load_row(replay, &given[ATTN_STAGE_SCORES], -INFINITY, replay->logits);
        else
            stage_scores(replay, flaws);
        stage_softmax(replay, flaws);
    }
    stage_output(replay, flaws);
    return trial_distance(trial, trial->candidate, replay->output);
}

/* A coarse grid, and then parabolas through ever closer points. */
double trial_fit(struct trial *trial, attn_stage from, struct flaws *flaws,
                 const struct parameter *parameter)
{
    enum { GRID = 16, ROUNDS = 6 };
    double *value = parameter_of(flaws, parameter),
           step = (parameter->high - parameter->low) / GRID;
    double best = parameter->low, least = INFINITY;
    for (int i = 0; i <= GRID; i++) {
        *value = parameter->low + i * step;
        double left = trial_replay(trial, from, flaws);
        best = left < least ? *value : best;
        least = fmin(left, least);
    }
    for (int round = 0; round < ROUNDS && worker_proceed(trial->worker); round++) {
        step /= round ? 4 : 2;
        double centre = best, middle = least, left[3];
        for (int i = 0; i < 3; i++) {
            double bend = i < 2 ? 0 : left[0] - 2 * middle + left[1];
            *value = centre + step * (i < 2      ? 2 * i - 1
                                      : bend > 0 ? (left[0] - left[1]) / (2 * bend)
                                                 : 0);
            left[i] = trial_replay(trial, from, flaws);
            best = left[i] < least ? *value : best;
            least = fmin(left[i], least);
        }
    }
    *value = best;
    return least;
}

/* Compares the device's scores or probs with `exact`, at the keys that are not hidden. */
static void compare_stage(const struct row_replay *replay, const struct view *given,
                          const double *exact, struct error_stats *stats)
{
    const char *row = view_row(given, replay->batch, replay->id.head, replay->id.index);
    for (int64_t j = 0; j < min64(replay->count, replay->problem->kv_rows); j++)
        if (!(exact[j] < -1e30))
            error_stats_add(stats, &(double){attn_load(row, given->dtype, (size_t)j)}, &exact[j],
                            1);
}

double roundoff(attn_dtype dtype)
{
    switch (dtype) {
    case ATTN_F8_E5M2: return 0x1p-3;
    case ATTN_F8_E4M3: return 0x1p-4;
    case ATTN_BF16: return 0x1p-8;
    case ATTN_F16: return 0x1p-11;
    case ATTN_F32: return 0x1p-24;
    default: return 0x1p-53;
    }
}

static void measure_floor(struct trial *trial, const double *exact, struct energies *energies)
{
    const struct flaws *allowed = &trial->probing->allowed;
    struct row_replay *replay = &trial->replay;
    int width = replay->problem->value_dim;
    /* One replay of allowed rounding may be lucky, and the pipeline's sums are too good. So the
     * floor is at least the typical rounding of the output, and that of a long running sum. */
    trial_replay(trial, ATTN_STAGE_SCORES, allowed);
    double summing =
        roundoff(allowed->f32_dots ? ATTN_F32 : ATTN_F64) * (3 + sqrt((double)replay->count) / 4);
    double least = 0.4 * roundoff(allowed->output) + summing;
    energies->floor =
        fmax(trial_distance(trial, exact, replay->output), squared(least) * energies->signal);
    /* Where the terms cancel, their own rounding remains. */
    double terms = 0, per_term = 0.4 * roundoff(allowed->weights) + summing, size = 0;
    for (int64_t j = 0; j < replay->count; j++)
        for (int d = 0; replay->probs[j] > 0 && d < width; d++)
            terms += squared(replay->probs[j] * replay->values[j * width + d]);
    energies->floor = fmax(energies->floor, isfinite(terms) ? squared(per_term) * terms : 0);
    for (int d = 0; d < width; d++)
        size += isfinite(trial->candidate[d]) ? squared(trial->candidate[d]) : 0;
    energies->size = size;
    energies->replay_floor = fmax(energies->floor, (squared(least) + squared(per_term)) * size);
}

static bool measure(void *probes, struct trial *trial)
{
    struct probe *probe = (struct probe *)probes + trial->number;
    struct energies *energies = &probe->energies;
    const struct row_replay *replay = &trial->replay;
    const struct view *given = trial->probing->given;
    /* The exact output from the device's input to each stage, and then the candidate. */
    double outputs[ATTN_STAGES + 1][ATTN_MAX_HEAD_DIM];
    memcpy(outputs[ATTN_STAGES], trial->candidate, sizeof trial->candidate);
    for (attn_stage stage = 0; stage < ATTN_STAGES; stage++) {
        bool repeats = stage > 0 && !given[stage - 1].data;
        energies->open[stage] = repeats && !given[ATTN_STAGE_SOFTMAX].data
                                    ? energies->open[stage - 1]
                                    : trial_replay(trial, stage, &(struct flaws){0});
        memcpy(outputs[stage], replay->output, sizeof replay->output);
        if (stage == ATTN_STAGE_OUTPUT)
            error_stats_add(&probe->stages[stage], trial->candidate, replay->output,
                            replay->problem->value_dim);
        else if (given[stage].data)
            compare_stage(replay, &given[stage],
                          stage == ATTN_STAGE_SCORES ? replay->logits : replay->probs,
                          &probe->stages[stage]);
    }
    for (attn_stage stage = 0; stage < ATTN_STAGES; stage++)
        energies->effect[stage] = trial_distance(trial, outputs[stage], outputs[stage + 1]);
    energies->signal = probe->row.energy;
    energies->error = energies->open[ATTN_STAGE_SCORES];
    measure_floor(trial, outputs[0], energies);
    return true;
}

struct visiting {
    const struct probing *probing;
    int numbers[MOST_PROBES];
    trial_visitor *visit;
    void *context;
    atomic_bool starved;
};

static void visit_probe(void *context, int64_t task, struct worker *worker)
{
    struct visiting *visiting = context;
    const struct run *run = visiting->probing->run;
    struct trial *trial = worker_scratch(worker, sizeof *trial);
    int number = visiting->numbers[task];
    *trial = (struct trial){visiting->probing, &visiting->probing->probes[number], number,
                            .worker = worker};
    const struct row_report *row = &trial->probe->row;
    survey_candidate(run, row, trial->candidate);
    if (!replay_open(&trial->replay, run->problem, run->backend->ops, row->batch, row->id) ||
        !visiting->visit(visiting->context, trial))
        visiting->starved = true;
    replay_close(&trial->replay);
}

attn_status probing_visit(const struct probing *probing, uint64_t set, int replays,
                          trial_visitor *visit, void *context)
{
    const struct run *run = probing->run;
    struct visiting visiting = {probing, .visit = visit, .context = context};
    int count = 0;
    for (; set; set &= set - 1)
        visiting.numbers[count++] = __builtin_ctzll(set);
    double pairs = (double)count * (double)run->problem->kv_rows * (replays + 8);
    control_spend(run->control, pairs * pair_flops(run->problem, true));
    struct job job = {visit_probe, &visiting, count,
                      pairs * (run->problem->head_dim + run->problem->value_dim)};
    TRY(pool_run(run->pool, &job, run->control));
    return visiting.starved ? ATTN_NO_MEMORY : ATTN_OK;
}

/* Rows that are wrongly not finite tie at infinity. Taking some from all over says more about them
 * than taking the first. */
static bool is_worse(const struct row_report *a, const struct row_report *b, enum pick pick)
{
    double x = pick == WORST_RELATIVE ? a->error * b->energy : a->error,
           y = pick == WORST_RELATIVE ? b->error * a->energy : b->error;
    if (x > y || x < y)
        return x > y;
    return (uint32_t)(a->id.index + 31 * a->id.head) * UINT32_C(0x9e3779b1) <
           (uint32_t)(b->id.index + 31 * b->id.head) * UINT32_C(0x9e3779b1);
}

static void add_probe(struct probing *probing, const struct row_report *row, enum pick pick,
                      bool screen)
{
    probing->probes[probing->count++] = (struct probe){*row, .picks = pick | (screen ? SCREEN : 0)};
}

static void pick_worst(struct probing *probing, const struct survey *survey, enum pick pick,
                       int most)
{
    const struct row_report *worst[WORST_PROBES + 1];
    int count = 0;
    for (const struct row_report *row = survey->rows; row < survey->rows + survey->count; row++) {
        int at = count;
        for (; at > 0 && is_worse(row, worst[at - 1], pick); at--)
            worst[at] = worst[at - 1];
        worst[at] = row;
        count += count < most;
    }
    for (int i = 0; i < count; i++)
        add_probe(probing, worst[i], pick, i % 8 == 0);
}

static void pick_evenly(struct probing *probing, const struct row_report *rows, int64_t count,
                        enum pick pick, int most)
{
    for (int64_t i = 0, picked = min64(most, count); i < picked; i++)
        add_probe(probing, &rows[stratified_row(count, picked, i, 0)], pick, i % 12 == 6);
}

/* The rows of one sequence. */
struct stretch {
    const struct row_report *first, *end;
    double error, energy;
};

static struct stretch stretch_at(const struct survey *survey, const struct row_report *first)
{
    struct stretch stretch = {first, .end = first};
    for (; stretch.end < survey->rows + survey->count && stretch.end->batch == first->batch;
         stretch.end++) {
        stretch.error += stretch.end->error;
        stretch.energy += stretch.end->energy;
    }
    return stretch;
}

static void pick_suspect(struct probing *probing, const struct survey *survey)
{
    struct stretch suspect = {.energy = 1};
    for (struct stretch each = stretch_at(survey, survey->rows); each.first < each.end;
         each = stretch_at(survey, each.end))
        suspect = each.error / each.energy > suspect.error / suspect.energy ? each : suspect;
    if (suspect.first && suspect.end - suspect.first < survey->count)
        pick_evenly(probing, suspect.first, suspect.end - suspect.first, SUSPECT, SUSPECT_PROBES);
}

static void weigh_probes(struct probing *probing, const struct survey *survey, double mean_energy)
{
    for (struct stretch each = stretch_at(survey, survey->rows); each.first < each.end;
         each = stretch_at(survey, each.end)) {
        double weight = mean_energy * (double)(each.end - each.first) / each.energy;
        for (int i = 0; i < probing->count; i++)
            if (probing->probes[i].row.batch == each.first->batch)
                probing->probes[i].weight = isnormal(weight) ? weight : 1;
    }
}

/* Where there are two faults, the least wrong rows may have only one. */
static void screen_mildest(struct probing *probing)
{
    struct probe *mildest = NULL;
    double least = INFINITY;
    for (struct probe *probe = probing->probes; probe < probing->probes + probing->count; probe++) {
        double excess = probe->energies.error / probe->energies.floor;
        if (!(probe->picks & SCREEN) && excess > squared(4 * WORST_FACTOR) && excess < least) {
            mildest = probe;
            least = excess;
        }
    }
    if (mildest)
        mildest->picks |= SCREEN;
}

attn_status probing_begin(struct probing *probing, const struct survey *survey)
{
    pick_worst(probing, survey, WORST, WORST_PROBES);
    pick_worst(probing, survey, WORST_RELATIVE, WORST_RELATIVE_PROBES);
    pick_evenly(probing, survey->rows, survey->count, SPREAD, SPREAD_PROBES);
    pick_suspect(probing, survey);
    double energy = 0;
    for (int64_t i = 0; i < survey->count; i++)
        energy += survey->rows[i].energy;
    weigh_probes(probing, survey, energy / (double)survey->count);
    probing->penalty =
        energy > 0 ? 4 * energy / (double)(survey->count * probing->run->problem->value_dim) : 1;
    TRY(probing_visit(probing, probing_set(probing, ANY_PICK), 0, measure, probing->probes));
    screen_mildest(probing);
    screen_mildest(probing);
    return ATTN_OK;
}

uint64_t probing_set(const struct probing *probing, unsigned picks)
{
    uint64_t set = 0;
    for (int i = 0; i < probing->count; i++)
        set |= (uint64_t)((probing->probes[i].picks & picks) != 0) << i;
    return set;
}

static struct energies add_up(const struct probing *probing, unsigned picks, bool weighed)
{
    struct energies total = {0};
    for (const struct probe *probe = probing->probes; probe < probing->probes + probing->count;
         probe++) {
        if (!(probe->picks & picks))
            continue;
        const struct energies *own = &probe->energies;
        double weight = weighed ? probe->weight : 1;
        total.signal += weight * own->signal;
        total.error += weight * own->error;
        total.size += weight * own->size;
        total.floor += weight * own->floor;
        total.replay_floor += weight * own->replay_floor;
        for (attn_stage stage = 0; stage < ATTN_STAGES; stage++) {
            total.effect[stage] += weight * own->effect[stage];
            total.open[stage] += weight * own->open[stage];
        }
    }
    return total;
}

struct energies probing_total(const struct probing *probing, unsigned picks)
{
    return add_up(probing, picks, false);
}

struct energies probing_weighed(const struct probing *probing, unsigned picks)
{
    return add_up(probing, picks, true);
}
