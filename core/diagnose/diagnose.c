#include "diagnose.h"

#include "probe.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>

/* An error is of the order of the floor up to this factor. The worst rows were picked for their bad
 * luck, so they get more room. */
enum { FLOOR_FACTOR = 3, WORST_FACTOR = 8, FITTING_ROUNDS = 5 };

/* Shares of the error: to be listed, and to be named the cause. */
static const double LISTED = 0.25, CONVINCING = 0.7;

static bool all_values_fit(const struct survey *survey, const struct view *view, int width,
                           attn_dtype dtype)
{
    for (const struct row_report *row = survey->rows; row < survey->rows + survey->count; row++)
        for (size_t d = 0; d < (size_t)width; d++) {
            double value =
                attn_load(view_row(view, row->batch, row->id.head, row->id.index), view->dtype, d);
            if (isfinite(value) && round_to(dtype, value) != value)
                return false;
        }
    return true;
}

/* The 16-bit dtype of both q and the candidate, if either or both were widened only to be saved. */
static attn_dtype dtype_before_saving(const struct problem *problem, const struct survey *survey)
{
    FOR_HALVES (dtype)
        if ((problem->q.dtype == dtype || attn_dtype_size(problem->q.dtype) > 2) &&
            attn_dtype_size(problem->output.dtype) > 2 &&
            all_values_fit(survey, &problem->output, problem->value_dim, dtype) &&
            all_values_fit(survey, &problem->q, problem->head_dim, dtype))
            return dtype;
    return ATTN_NO_DTYPE;
}

/* A correct kernel rounds its inputs and weights to its working dtype, keeps scores and sums in
 * f32, and rounds its output. */
static struct flaws honest_flaws(const struct problem *problem, const struct survey *survey)
{
    attn_dtype original = dtype_before_saving(problem, survey);
    attn_dtype output = original ? original : problem->output.dtype, given = problem->q.dtype;
    attn_dtype working = problem->precision;
    if (attn_dtype_size(given) == 2 && working != ATTN_F64)
        working = given;
    if (attn_dtype_size(output) < attn_dtype_size(working))
        working = output;
    bool narrow = working != ATTN_F64;
    return (struct flaws){.inputs = working,
                          .f32_dots = narrow,
                          .biased = narrow ? ATTN_F32 : 0,
                          .weights = working,
                          .output = output};
}

static double relative(double error, double signal)
{
    return error ? sqrt(error / signal) : 0;
}

/* A row's own floor is one draw of the noise, so it is never taken below its connections'. */
static bool has_damaged_row(const struct probing *probing, double worst_floor,
                            double relative_floor)
{
    for (const struct probe *probe = probing->probes; probe < probing->probes + probing->count;
         probe++) {
        const struct energies *row = &probe->energies;
        double connections = fmax(worst_floor / fmin(WORST_PROBES, probing->count / 2.0),
                                  relative_floor * relative_floor * row->signal);
        if (row->error > WORST_FACTOR * WORST_FACTOR * fmax(row->floor, connections))
            return true;
    }
    return false;
}

static void judge(const struct probing *probing, const struct options *options,
                  attn_diagnosis *diagnosis)
{
    struct energies spread = probing_total(probing, true, false),
                    worst = probing_total(probing, false, true);
    const attn_comparison *accuracy = &diagnosis->accuracy;
    double floor = diagnosis->noise_floor = relative(spread.floor, spread.signal);
    double shortfall =
        isnan(accuracy->pcc) ? accuracy->rel_l2 * accuracy->rel_l2 / 2 : 1 - accuracy->pcc;
    /* The spread rows stand for all, but a few rows with far larger outputs may outweigh them. */
    double allowed = FLOOR_FACTOR * fmax(floor, relative(spread.floor + worst.floor,
                                                         spread.signal + worst.signal));
    diagnosis->passed = isfinite(accuracy->rel_l2) && accuracy->rel_l2 <= allowed &&
                        !(shortfall > 1 - options->min_pcc) &&
                        !(accuracy->rel_l2 > options->max_rel_l2) &&
                        !has_damaged_row(probing, worst.floor, floor);
    diagnosis->noise_dtype = probing->honest.weights;

    for (const struct probe *probe = probing->probes; probe < probing->probes + probing->count;
         probe++)
        if (!probe->spread && probe->row.error > 0 && diagnosis->worst_count < ATTN_MAX_WORST_ROWS)
            diagnosis->worst_rows[diagnosis->worst_count++] =
                (attn_row_report){probe->row.batch, probe->row.id.head, probe->row.id.index,
                                  relative(probe->row.error, probe->row.energy)};
}

static void judge_stages(const struct probing *probing, attn_diagnosis *diagnosis)
{
    struct energies all = probing_total(probing, true, true);
    bool any = probing->given[ATTN_STAGE_SCORES].data || probing->given[ATTN_STAGE_SOFTMAX].data;
    for (attn_stage stage = 0; any && stage < ATTN_STAGES; stage++) {
        if (stage < ATTN_STAGE_OUTPUT && !probing->given[stage].data)
            continue;
        struct error_stats stats = {0};
        for (int i = 0; i < probing->count; i++)
            error_stats_merge(&stats, &probing->probes[i].stages[stage]);
        diagnosis->stages[stage] = (attn_stage_report){
            .judged = true,
            .passed = all.effect[stage] <= FLOOR_FACTOR * FLOOR_FACTOR * all.floor,
            .accuracy = comparison_of(&stats),
            .output_rel_l2 = relative(all.effect[stage], all.signal)};
    }
}

/* A stage that was not given is judged along with the next that was. */
static bool is_cleared(const attn_diagnosis *diagnosis, attn_stage stage)
{
    while (stage < ATTN_STAGE_OUTPUT && !diagnosis->stages[stage].judged)
        stage++;
    return diagnosis->stages[stage].judged && diagnosis->stages[stage].passed;
}

static const struct variant *best_of(const struct proposal *proposal, const struct fault *fault)
{
    const struct variant *best = NULL;
    for (const struct variant *variant = proposal->variants;
         variant < proposal->variants + proposal->count; variant++)
        if (variant->fault == fault && (!best || variant->residual < best->residual))
            best = variant;
    return best;
}

static attn_status replay_faults(struct probing *probing, const attn_diagnosis *diagnosis,
                                 struct proposal *proposal)
{
    for (int round = 0; round <= FITTING_ROUNDS; round++) {
        int first = proposal->count;
        proposal->spacing = 0.5 / pow(3.5, round);
        for (const struct fault *fault = faults; fault->name; fault++) {
            if ((round && !fault->fitted) || is_cleared(diagnosis, fault->stage))
                continue;
            proposal->fault = fault;
            proposal->centre = round ? best_of(proposal, fault)->flaws.scale_error : 0;
            fault->propose(proposal);
        }
        TRY(probing_replay(probing, proposal->variants + first, proposal->count - first));
    }
    return ATTN_OK;
}

/* The share of the error that goes when the variant is replayed. It is none if the variant would
 * also spoil typical rows that are in fact right: then it fits the worst rows by chance. */
static double explained(const struct probing *probing, const struct variant *variant)
{
    struct energies all = probing_total(probing, true, true),
                    spread = probing_total(probing, true, false);
    attn_stage stage = variant->fault->stage;
    if (variant->spread_residual > spread.open[stage] + 4 * spread.floor)
        return 0;
    double share = (all.open[stage] - variant->residual) / all.error;
    return share > 0 ? fmin(share, 1) : 0; /* not NaN */
}

static void insert_cause(attn_diagnosis *diagnosis, int at, const char *name, double share,
                         const char *detail, const char *fix)
{
    for (int i = diagnosis->cause_count++; i > at; i--)
        diagnosis->causes[i] = diagnosis->causes[i - 1];
    diagnosis->causes[at] = (attn_cause){.name = name, .explains = share, .fix = fix};
    snprintf(diagnosis->causes[at].detail, ATTN_DETAIL_LENGTH, "%s", detail);
}

static void admit_ignorance(attn_diagnosis *diagnosis)
{
    int64_t damaged = 0;
    const attn_head_report *worst = diagnosis->heads;
    for (const attn_head_report *head = worst; head < diagnosis->heads + diagnosis->head_count;
         head++) {
        damaged += head->accuracy.rel_l2 > FLOOR_FACTOR * diagnosis->noise_floor;
        worst = head->accuracy.rel_l2 > worst->accuracy.rel_l2 ? head : worst;
    }
    char detail[ATTN_DETAIL_LENGTH];
    snprintf(detail, sizeof detail,
             "No known fault fits; %lld of %lld heads are above the noise floor, and the worst is "
             "head %lld of batch %lld.",
             (long long)damaged, (long long)diagnosis->head_count, (long long)worst->head,
             (long long)worst->batch);
    insert_cause(diagnosis, 0, "unexplained", 0, detail,
                 "Check that the request has the model's options, and the candidate the device's "
                 "dtype. Then look at the worst rows for an indexing fault, and send scores and "
                 "probs to find the stage.");
}

static attn_status find_causes(struct probing *probing, attn_diagnosis *diagnosis)
{
    struct proposal proposal = {probing->run->problem, .gain = diagnosis->accuracy.gain,
                                .variants = malloc(MOST_VARIANTS * sizeof(struct variant))};
    attn_status status =
        proposal.variants ? replay_faults(probing, diagnosis, &proposal) : ATTN_NO_MEMORY;
    for (const struct fault *fault = faults; status == ATTN_OK && fault->name; fault++) {
        const struct variant *best = best_of(&proposal, fault);
        double share = best ? explained(probing, best) : 0;
        int at = 0;
        while (at < diagnosis->cause_count && diagnosis->causes[at].explains >= share)
            at++;
        if (best && share >= LISTED)
            insert_cause(diagnosis, at, fault->name, share, best->detail, fault->fix);
    }
    if (diagnosis->cause_count == 0 || diagnosis->causes->explains < CONVINCING)
        admit_ignorance(diagnosis);
    free(proposal.variants);
    return status;
}

static attn_status run_steps(struct probing *probing, struct survey *survey,
                             const struct options *options, attn_diagnosis *diagnosis)
{
    TRY(survey_run(probing->run, survey, diagnosis));
    probing->honest = honest_flaws(probing->run->problem, survey);
    TRY(probing_begin(probing, survey));
    judge(probing, options, diagnosis);
    judge_stages(probing, diagnosis);
    return diagnosis->passed ? ATTN_OK : find_causes(probing, diagnosis);
}

attn_status diagnose_run(const struct run *run, const struct view *scores, const struct view *probs,
                         const struct options *options, attn_diagnosis *diagnosis)
{
    struct survey survey = {0};
    struct probing *probing = calloc(1, sizeof *probing);
    if (!probing)
        return ATTN_NO_MEMORY;
    probing->run = run;
    probing->given[ATTN_STAGE_SCORES] = *scores;
    probing->given[ATTN_STAGE_SOFTMAX] = *probs;
    attn_status status = run_steps(probing, &survey, options, diagnosis);
    free(survey.rows);
    free(probing);
    return status;
}

void attn_diagnosis_free(attn_diagnosis *diagnosis)
{
    free(diagnosis->heads);
    diagnosis->heads = NULL;
}
