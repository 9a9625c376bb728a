#include "verdict.h"

#include "faults.h"

#include <math.h>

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
struct flaws allowed_flaws(const struct problem *problem, const struct survey *survey,
                           const struct widening *widening)
{
    attn_dtype original = dtype_before_saving(problem, survey);
    attn_dtype output = original ? original : problem->output.dtype, given = problem->q.dtype;
    attn_dtype working = problem->precision == ATTN_I8    ? ATTN_BF16
                         : problem->precision == ATTN_I16 ? ATTN_F16
                                                          : problem->precision;
    if (attn_dtype_size(given) == 2 && working != ATTN_F64)
        working = given;
    if (attn_dtype_size(output) < attn_dtype_size(working))
        working = output;
    bool narrow = working != ATTN_F64;
    bool fp8 =
        is_fp8(widening->queries); /* such inputs are exact, but the weights share the dtype */
    output = is_fp8(widening->candidate) ? widening->candidate : output;
    return (struct flaws){.inputs = fp8 ? ATTN_F32 : working,
                          .f32_dots = narrow,
                          .biased = narrow ? ATTN_F32 : 0,
                          .weights = fp8 ? widening->queries : working,
                          .weights_scaled = fp8,
                          .output = output};
}

static double relative(double error, double signal)
{
    return error ? sqrt(error / signal) : 0;
}

/* A row's own floor is one draw of the noise, so it is never taken below that of the rows like it.
 */
static bool has_damaged_row(const struct probing *probing, double relative_floor)
{
    struct energies worst = probing_total(probing, WORST),
                    worst_relative = probing_total(probing, WORST_RELATIVE);
    int rows = __builtin_popcountll(probing_set(probing, WORST));
    for (const struct probe *probe = probing->probes; probe < probing->probes + probing->count;
         probe++) {
        const struct energies *row = &probe->energies;
        double alike = probe->picks & WORST_RELATIVE && probing->run->problem->value_dim >= 8
                           ? worst_relative.floor / fmin(rows, WORST_RELATIVE_PROBES)
                           : worst.floor / rows;
        alike = fmax(alike, squared(relative_floor) * row->signal);
        if (row->error > squared(WORST_FACTOR) * fmax(row->floor, alike))
            return true;
    }
    return false;
}

/* A long sequence has small outputs, so its fault could hide beneath a short one's rounding. */
static bool has_damaged_sequence(const struct probing *probing, const struct survey *survey,
                                 double relative_floor)
{
    enum { LEAST_NUMBERS = 64 };
    uint64_t set = probing_set(probing, SUSPECT);
    struct energies suspect = probing_total(probing, SUSPECT);
    double error = 0, energy = 0, numbers = 0;
    for (int64_t i = 0; set && i < survey->count; i++)
        if (survey->rows[i].batch == probing->probes[__builtin_ctzll(set)].row.batch) {
            error += survey->rows[i].error;
            energy += survey->rows[i].energy;
            numbers += probing->run->problem->value_dim;
        }
    return numbers >= LEAST_NUMBERS &&
           relative(error, energy) >
               (FLOOR_FACTOR + 1) * fmax(relative(suspect.floor, suspect.signal), relative_floor);
}

static void judge_output(const struct probing *probing, const struct survey *survey,
                         const struct options *options, attn_diagnosis *diagnosis)
{
    struct energies spread = probing_total(probing, SPREAD),
                    both = probing_total(probing, SPREAD | WORST);
    const attn_comparison *accuracy = &diagnosis->accuracy;
    double floor = diagnosis->noise_floor = relative(spread.floor, spread.signal);
    double shortfall = isnan(accuracy->pcc) ? squared(accuracy->rel_l2) / 2 : 1 - accuracy->pcc;
    /* The spread rows stand for all, but a few rows with far larger outputs may outweigh them. */
    double allowed = FLOOR_FACTOR * fmax(floor, relative(both.floor, both.signal));
    diagnosis->passed =
        isfinite(accuracy->rel_l2) && accuracy->rel_l2 <= allowed &&
        !(shortfall > 1 - options->min_pcc) && !(accuracy->rel_l2 > options->max_rel_l2) &&
        !has_damaged_row(probing, floor) && !has_damaged_sequence(probing, survey, floor);
    diagnosis->noise_dtype = probing->allowed.weights;

    for (const struct probe *probe = probing->probes; probe < probing->probes + probing->count;
         probe++)
        if (probe->picks & WORST && probe->row.error > 0 &&
            diagnosis->worst_count < ATTN_MAX_WORST_ROWS)
            diagnosis->worst_rows[diagnosis->worst_count++] =
                (attn_row_report){probe->row.batch, probe->row.id.head, probe->row.id.index,
                                  relative(probe->row.error, probe->row.energy)};
}

static void judge_stages(const struct probing *probing, attn_diagnosis *diagnosis)
{
    struct energies all = probing_total(probing, ANY_PICK);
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

void judge(const struct probing *probing, const struct survey *survey,
           const struct options *options, attn_diagnosis *diagnosis)
{
    judge_output(probing, survey, options, diagnosis);
    judge_stages(probing, diagnosis);
}
