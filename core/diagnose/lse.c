#include "lse.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>

enum slip { RIGHT, BASE_TWO, NO_MAXIMUM, MIXED_BASES, NO_SINK, SLIPS };

static const char *const slips[SLIPS] = {
    [BASE_TWO] = "The lse is in base 2.",
    [NO_MAXIMUM] = "The lse lacks the row's maximum.",
    [MIXED_BASES] = "The lse adds a maximum in base 2 to a natural logarithm.",
    [NO_SINK] = "The lse lacks the sink.",
};

static double expected(const struct problem *problem, const struct row_report *row, enum slip slip)
{
    double sink = head_value(&problem->sinks, row->id.head, -INFINITY);
    switch (slip) {
    case BASE_TWO: return row->lse * M_LOG2E;
    case NO_MAXIMUM: return row->lse - row->logits.max;
    case MIXED_BASES: return row->lse + row->logits.max * (M_LOG2E - 1);
    case NO_SINK: return row->lse + log1p(-exp(sink - row->lse));
    default: return row->lse;
    }
}

/* A correct kernel may round q after scaling it, each weight before summing it, and the result. */
static double tolerance(const struct probing *probing, const struct row_report *row,
                        attn_dtype dtype)
{
    double largest = row->logits.largest_product * fabs(probing->run->problem->scale);
    double scores = fmin(roundoff(probing->allowed.inputs), roundoff(ATTN_BF16)) +
                    8 * roundoff(probing->allowed.f32_dots ? ATTN_F32 : ATTN_F64);
    return 2 * (scores * (4 + largest + fabs(row->lse)) + roundoff(probing->allowed.weights) +
                roundoff(dtype) * fabs(row->lse));
}

void lse_judge(const struct probing *probing, const struct survey *survey, const struct view *given,
               struct analysis *analysis, struct finding *finding)
{
    const struct row_report *worst = NULL;
    double worst_value = 0;
    bool missed[SLIPS] = {0};
    for (const struct row_report *row = survey->rows; row < survey->rows + survey->count; row++) {
        if (!isfinite(row->logits.max) || !isfinite(row->lse))
            continue; /* kernels differ on a row that sees nothing */
        double value =
            attn_load(view_row(given, row->batch, row->id.head, row->id.index), given->dtype, 0);
        double allowed = tolerance(probing, row, given->dtype),
               error = isnan(value) ? INFINITY : fabs(value - row->lse);
        for (enum slip slip = RIGHT; slip < SLIPS; slip++)
            missed[slip] |= !(fabs(value - expected(probing->run->problem, row, slip)) <=
                              allowed * (slip ? 2 : 1));
        if (error >= analysis->lse_max_abs) {
            analysis->lse_max_abs = error;
            worst = row;
            worst_value = value;
        }
    }
    analysis->lse_judged = true;
    analysis->lse_passed = !missed[RIGHT];
    if (!worst || analysis->lse_passed)
        return;
    enum slip slip = BASE_TWO;
    while (slip < SLIPS &&
           (missed[slip] || (slip == NO_SINK && !probing->run->problem->sinks.data)))
        slip++;
    *finding = (struct finding){
        {"wrong_lse",
         .fix = "Return the row's maximum plus the natural logarithm of its sum, with the sink."},
        NORMALISATION,
        .confirmed = slip < SLIPS};
    snprintf(finding->cause.detail, ATTN_DETAIL_LENGTH,
             "%s In batch %" PRId64 ", head %" PRId64 ", row %" PRId64 " it is %.6g, not %.6g.",
             slip < SLIPS ? slips[slip] : "The lse is wrong.", worst->batch, worst->id.head,
             worst->id.index, worst_value, worst->lse);
}
