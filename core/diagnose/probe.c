#include "probe.h"

#include "core/reference/verify.h"

#include <math.h>
#include <string.h>

struct replaying {
    struct probing *probing;
    const struct variant *variants; /* NULL: measure the floor and the stages */
    int count;
    atomic_bool starved;
};

/* Squared, with NaN and infinity alike: all that matters is whether a value is finite. */
static double distance(const struct probing *probing, const double *a, const double *b)
{
    double sum = 0;
    for (int d = 0; d < probing->run->problem->value_dim; d++)
        if (isfinite(a[d]) && isfinite(b[d]))
            sum += fmin((a[d] - b[d]) * (a[d] - b[d]), 1e6 * probing->penalty);
        else if (isfinite(a[d]) || isfinite(b[d]))
            sum += probing->penalty;
    return sum;
}

static void load_row(const struct bench *bench, const struct view *view, int64_t width, double *to)
{
    for (int64_t at = 0; at < width; at += ATTN_MAX_HEAD_DIM) {
        struct rows row =
            view_one_row(view, bench->batch, bench->id, (int)min64(width - at, ATTN_MAX_HEAD_DIM));
        row.data += at * view->stride[3];
        bench->ops->to_f64(to + at, &row);
    }
}

/* Runs the pipeline, starting from the device's latest result that comes before stage `from`. */
static void run_from(const struct probing *probing, struct bench *bench, attn_stage from,
                     const struct flaws *flaws)
{
    int64_t keys = bench->problem->kv_rows;
    if (from > ATTN_STAGE_SOFTMAX && probing->given[ATTN_STAGE_SOFTMAX].data) {
        load_row(bench, &probing->given[ATTN_STAGE_SOFTMAX], keys, bench->probs);
        bench->empty = false;
    } else {
        if (from > ATTN_STAGE_SCORES && probing->given[ATTN_STAGE_SCORES].data)
            load_row(bench, &probing->given[ATTN_STAGE_SCORES], keys, bench->logits);
        else
            stage_scores(bench, flaws);
        stage_softmax(bench, flaws);
    }
    stage_output(bench, flaws);
}

/* Compares the device's scores or probs with `exact`, at the keys that are not hidden. */
static void compare_stage(const struct bench *bench, const struct view *given, const double *exact,
                          struct error_stats *stats)
{
    const char *row = view_row(given, bench->batch, bench->id.head, bench->id.index);
    for (int64_t j = 0; j < bench->problem->kv_rows; j++)
        if (!(exact[j] < -1e30))
            error_stats_add(stats, &(double){attn_load(row, given->dtype, (size_t)j)}, &exact[j],
                            1);
}

static double roundoff(attn_dtype dtype)
{
    return dtype == ATTN_BF16  ? 0x1p-8
           : dtype == ATTN_F16 ? 0x1p-11
           : dtype == ATTN_F32 ? 0x1p-24
                               : 0x1p-53;
}

static void measure(const struct probing *probing, struct probe *probe, struct bench *bench,
                    const double *candidate)
{
    const struct flaws none = {0}, *honest = &probing->honest;
    struct energies *energies = &probe->energies;
    int width = bench->problem->value_dim;
    double outputs[ATTN_STAGES + 1]
                  [ATTN_MAX_HEAD_DIM]; /* exact, from the device's input to each stage */
    memcpy(outputs[ATTN_STAGES], candidate, sizeof *candidate * (size_t)width);
    for (attn_stage stage = 0; stage < ATTN_STAGES; stage++) {
        run_from(probing, bench, stage, &none);
        memcpy(outputs[stage], bench->output, sizeof bench->output);
        energies->open[stage] = distance(probing, candidate, bench->output);
        if (stage == ATTN_STAGE_OUTPUT)
            error_stats_add(&probe->stages[stage], candidate, bench->output, width);
        else if (probing->given[stage].data)
            compare_stage(bench, &probing->given[stage],
                          stage == ATTN_STAGE_SCORES ? bench->logits : bench->probs,
                          &probe->stages[stage]);
    }
    for (attn_stage stage = 0; stage < ATTN_STAGES; stage++)
        energies->effect[stage] = distance(probing, outputs[stage], outputs[stage + 1]);
    energies->signal = probe->row.energy;
    energies->error = energies->open[ATTN_STAGE_SCORES];

    /* One replay of honest rounding may be lucky, and the pipeline's sums are too good. So the
     * floor is at least the typical rounding of the output, and that of a long running sum. */
    run_from(probing, bench, ATTN_STAGE_SCORES, honest);
    double summing = roundoff(honest->f32_dots ? ATTN_F32 : ATTN_F64) *
                     (3 + sqrt((double)bench->problem->kv_rows) / 4);
    double least = 0.4 * roundoff(honest->output) + summing;
    energies->floor =
        fmax(distance(probing, outputs[0], bench->output), least * least * energies->signal);
    /* Where the terms cancel, their own rounding remains. */
    double terms = 0, per_term = 0.4 * roundoff(honest->weights) + summing;
    for (int64_t j = 0; j < bench->problem->kv_rows; j++)
        for (int d = 0; bench->probs[j] > 0 && d < width; d++)
            terms += pow(bench->probs[j] * bench->values[j * width + d], 2);
    energies->floor = fmax(energies->floor, isfinite(terms) ? per_term * per_term * terms : 0);
}

static void replay_row(void *context, int64_t task, struct worker *worker)
{
    struct replaying *replaying = context;
    const struct probing *probing = replaying->probing;
    const struct problem *problem = probing->run->problem;
    struct probe *probe = &replaying->probing->probes[task];
    struct bench *bench = worker_scratch(worker, sizeof *bench);
    double candidate[ATTN_MAX_HEAD_DIM] = {0};
    if (!bench_open(bench, problem, probing->run->backend->ops, probe->row.batch, probe->row.id)) {
        replaying->starved = true;
        return;
    }
    load_row(bench, &problem->output, problem->value_dim, candidate);
    if (!replaying->variants)
        measure(probing, probe, bench, candidate);
    for (int i = 0; replaying->variants && i < replaying->count && worker_proceed(worker); i++) {
        struct flaws flaws = replaying->variants[i].flaws;
        flaws.inputs = probing->honest.inputs;
        run_from(probing, bench, replaying->variants[i].fault->stage, &flaws);
        /* A kernel may give either 0 or NaN where it sees no key. */
        probe->residuals[i] =
            bench->empty && isnan(candidate[0]) ? 0 : distance(probing, candidate, bench->output);
    }
    bench_close(bench);
}

static attn_status run_rows(struct replaying *replaying)
{
    const struct probing *probing = replaying->probing;
    const struct problem *problem = probing->run->problem;
    double row_ns = (double)(problem->kv_rows * (problem->head_dim + problem->value_dim) *
                             (replaying->count + 8));
    control_spend(probing->run->control, (double)probing->count * (double)problem->kv_rows *
                                             replaying->count * pair_flops(problem, true));
    TRY(pool_run(probing->run->pool,
                 &(struct job){replay_row, replaying, probing->count, probing->count * row_ns},
                 probing->run->control));
    return replaying->starved ? ATTN_NO_MEMORY : ATTN_OK;
}

/* Rows that are wrongly not finite tie at infinity. Taking some from all over says more about them
 * than taking the first. */
static bool is_worse(const struct row_report *a, const struct row_report *b)
{
    if (a->error != b->error)
        return a->error > b->error;
    return (uint32_t)(a->id.index + 31 * a->id.head) * UINT32_C(0x9e3779b1) <
           (uint32_t)(b->id.index + 31 * b->id.head) * UINT32_C(0x9e3779b1);
}

attn_status probing_begin(struct probing *probing, const struct survey *survey)
{
    struct row_report worst[WORST_PROBES + 1];
    int count = 0;
    double energy = 0;
    for (const struct row_report *row = survey->rows; row < survey->rows + survey->count; row++) {
        int at = count;
        for (; at > 0 && is_worse(row, &worst[at - 1]); at--)
            worst[at] = worst[at - 1];
        worst[at] = *row;
        count += count < WORST_PROBES;
        energy += row->energy;
    }
    for (int i = 0; i < count; i++)
        probing->probes[probing->count++].row = worst[i];
    for (int64_t i = 0, spread = min64(SPREAD_PROBES, survey->count); i < spread; i++) {
        probing->probes[probing->count].row =
            survey->rows[stratified_row(survey->count, spread, i, 0)];
        probing->probes[probing->count++].spread = true;
    }
    probing->penalty =
        energy > 0 ? 4 * energy / (double)(survey->count * probing->run->problem->value_dim) : 1;
    return run_rows(&(struct replaying){.probing = probing});
}

attn_status probing_replay(struct probing *probing, struct variant *variants, int count)
{
    TRY(run_rows(&(struct replaying){.probing = probing, .variants = variants, .count = count}));
    for (const struct probe *probe = probing->probes; probe < probing->probes + probing->count;
         probe++)
        for (int i = 0; i < count; i++) {
            variants[i].residual += probe->residuals[i];
            variants[i].spread_residual += probe->spread ? probe->residuals[i] : 0;
        }
    return ATTN_OK;
}

struct energies probing_total(const struct probing *probing, bool spread, bool worst)
{
    struct energies total = {0};
    for (const struct probe *probe = probing->probes; probe < probing->probes + probing->count;
         probe++) {
        if (!(probe->spread ? spread : worst))
            continue;
        total.signal += probe->energies.signal;
        total.error += probe->energies.error;
        total.floor += probe->energies.floor;
        for (attn_stage stage = 0; stage < ATTN_STAGES; stage++) {
            total.effect[stage] += probe->energies.effect[stage];
            total.open[stage] += probe->energies.open[stage];
        }
    }
    return total;
}
