/* Causes are looked for in three ways, each less sure than the one before: by replaying named
 * faults, by analysing what wrong rows hold, and by the look of the error. */
#include "diagnose.h"

#include "lse.h"
#include "row_analysis.h"
#include "search.h"
#include "symptoms.h"
#include "verdict.h"

#include <stdio.h>
#include <stdlib.h>

struct diagnoser {
    struct probing probing;
    struct survey survey;
    struct error_pattern pattern;
    struct explanation explanation;
    bool quantised;
};

/* Whether faults that do not reach the floor explain enough to be named first. Rounding is seldom
 * replayed exactly, and never fits by chance. A fitted fault fits a part of almost any error. */
static bool is_convincing(const struct explanation *explanation)
{
    bool rounding = explanation->together && explanation->findings.at->family == ROUNDING;
    return explanation->explains >= (rounding ? 0.7 : 0.95);
}

/* Reads the rows as they are, and failing that, what the named faults leave of them. */
static attn_status analyse_remainder(struct diagnoser *diagnoser, bool *explained)
{
    const struct probing *probing = &diagnoser->probing;
    struct explanation *explanation = &diagnoser->explanation;
    struct finding_list *list = &explanation->findings;
    struct finding alone, beside = {0};
    TRY(analyse_rows(probing, &(struct flaws){.inputs = probing->allowed.inputs}, &alone));
    if (explanation->together && !alone.confirmed)
        TRY(analyse_rows(probing, &explanation->flaws, &beside));
    /* Rounding weighs rows and runs wrongly too, and what its replay misses does so again. */
    bool rounds = is_convincing(explanation) && list->at->family == ROUNDING;
    alone = rounds && alone.family == NORMALISATION ? (struct finding){0} : alone;
    beside = rounds && beside.family == NORMALISATION ? (struct finding){0} : beside;
    beside.confirmed &= !explanation->loose;
    double left = (1 - explanation->explains) * (1 - beside.cause.explains);
    bool joined =
        beside.confirmed || (beside.cause.name && alone.cause.explains < 0.9 && left < 0.05);
    *explained = is_convincing(explanation);
    if (joined) {
        beside.cause.explains *= 1 - explanation->explains;
        int place = 0;
        for (int i = 0; i < explanation->together; i++) {
            list->at[i].confirmed = beside.confirmed;
            place += list->at[i].cause.explains >= beside.cause.explains;
        }
        findings_insert(list, place, beside);
        explanation->together++;
        *explained = true;
    } else if (alone.cause.name &&
               (alone.confirmed ||
                alone.cause.explains > (*explained ? explanation->explains : 0.85))) {
        findings_insert(list, 0, alone);
        explanation->together = 1;
        *explained = true;
    }
    return ATTN_OK;
}

static attn_status find_causes(struct diagnoser *diagnoser, const attn_diagnosis *diagnosis,
                               const struct analysis *analysis)
{
    struct explanation *explanation = &diagnoser->explanation;
    TRY(search_faults(&diagnoser->probing, diagnosis, explanation));
    if (explanation->complete)
        return ATTN_OK;
    struct symptoms symptoms = {&diagnoser->probing,    &diagnoser->survey,  &diagnoser->pattern,
                                diagnosis->noise_floor, explanation->biased, analysis->lse_passed,
                                diagnoser->quantised};
    struct finding finding;
    if (!symptoms_find_misplaced(&symptoms, &finding)) {
        bool explained;
        TRY(analyse_remainder(diagnoser, &explained));
        if (explained)
            return ATTN_OK;
        TRY(symptoms_classify(&symptoms, &finding));
    }
    findings_insert(&explanation->findings, 0, finding);
    explanation->together = 1;
    return ATTN_OK;
}

/* The detail says so itself, since it is often printed without the flag beside it. */
static attn_cause cause_of(const struct finding *finding)
{
    static const char hedge[] = "A guess: ";
    attn_cause cause = finding->cause;
    if (!finding->confirmed)
        snprintf(cause.detail, sizeof cause.detail, "%s%.*s", hedge,
                 (int)(sizeof cause.detail - sizeof hedge), finding->cause.detail);
    return cause;
}

static void report(const struct explanation *explanation, attn_diagnosis *diagnosis,
                   struct analysis *analysis)
{
    const struct finding_list *list = &explanation->findings;
    analysis->made = true;
    analysis->severity = diagnosis->passed ? SEVERITY_NONE : SEVERITY_ROUNDING;
    int count = list->count && list->at->confirmed ? explanation->together : list->count;
    diagnosis->cause_count = analysis->cause_count = count;
    for (int i = 0; i < count; i++) {
        diagnosis->causes[i] = cause_of(&list->at[i]);
        analysis->families[i] = list->at[i].family;
        analysis->confirmed[i] = list->at[i].confirmed;
        if (i < explanation->together &&
            (list->at[i].family != ROUNDING || list->at[i].implausible))
            analysis->severity = SEVERITY_FAULT;
    }
}

static attn_status inquire(struct diagnoser *diagnoser, const struct evidence *evidence,
                           const struct options *options, attn_diagnosis *diagnosis,
                           struct analysis *analysis)
{
    struct probing *probing = &diagnoser->probing;
    struct survey *survey = &diagnoser->survey;
    struct explanation *explanation = &diagnoser->explanation;
    struct finding lse = {0};
    TRY(survey_run(probing->run, survey, diagnosis));
    probing->allowed = allowed_flaws(probing->run->problem, survey, evidence->widening);
    TRY(probing_begin(probing, survey));
    judge(probing, survey, options, diagnosis);
    if (evidence->lse.data)
        lse_judge(probing, survey, &evidence->lse, analysis, &lse);
    if (!diagnosis->passed && probing->count) {
        TRY(localise_error(probing, survey, diagnosis->noise_floor, analysis, &diagnoser->pattern));
        TRY(find_causes(diagnoser, diagnosis, analysis));
    } else if (lse.cause.name) { /* beside a wrong output, it has the same cause */
        diagnosis->passed = false;
        findings_insert(&explanation->findings, explanation->together++, lse);
    }
    report(explanation, diagnosis, analysis);
    return ATTN_OK;
}

attn_status diagnose_run(const struct run *run, const struct evidence *evidence,
                         const struct options *options, attn_diagnosis *diagnosis,
                         struct analysis *analysis)
{
    struct diagnoser *diagnoser = calloc(1, sizeof *diagnoser);
    if (!diagnoser)
        return ATTN_NO_MEMORY;
    diagnoser->quantised = evidence->widening->bytes > 0;
    diagnoser->probing.run = run;
    diagnoser->probing.given[ATTN_STAGE_SCORES] = evidence->scores;
    diagnoser->probing.given[ATTN_STAGE_SOFTMAX] = evidence->probs;
    attn_status status = inquire(diagnoser, evidence, options, diagnosis, analysis);
    survey_free(&diagnoser->survey);
    free(diagnoser);
    return status;
}

void attn_diagnosis_free(attn_diagnosis *diagnosis)
{
    free(diagnosis->heads);
    diagnosis->heads = NULL;
}
