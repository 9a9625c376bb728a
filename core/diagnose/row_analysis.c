#include "row_analysis.h"

#include "gains.h"

#include <inttypes.h>
#include <math.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

/* A hypothesis must leave at most this part of a row's error. With so few numbers fitted, chance
 * does not. */
enum { LEAST_CUT = 12 };
enum { MOST_EDGES = 6, MOST_ORIGINS = 16 };

enum hypothesis_kind {
    NO_HYPOTHESIS,
    WRONG_KEYS,
    ROW_GAIN,
    RUN_GAINS,
    KEYS_REPLACED,
    WRONG_DATA,
    ROW_SCALE,
    ROW_SLOPE,
    KINDS
};

static const struct {
    const char *name;
    enum family family;
    const char *fix;
} kinds[KINDS] = {
    [WRONG_KEYS] =
        {"wrong_keys", VISIBILITY,
         "Check the bounds of the loop over keys, and which tiles are skipped or left unmasked."},
    [ROW_GAIN] = {"wrong_denominator", NORMALISATION,
                  "Sum just the weights that multiply the values, and rescale the sum with them."},
    [RUN_GAINS] =
        {"parts_misweighted", NORMALISATION,
         "Check the rescale between tiles, and the log-sum-exps by which parts are merged."},
    [KEYS_REPLACED] = {"keys_replaced", INDEXING, "Check the offset of each tile or page."},
    [WRONG_DATA] = {"wrong_data", INDEXING, "Check that tensor's batch and head offsets."},
    [ROW_SCALE] = {"uneven_scale", SCALE, "Check which scale each head or row gets."},
    [ROW_SLOPE] = {"uneven_slopes", BIAS, "Check which slope each head gets."},
};

struct hypothesis {
    enum hypothesis_kind kind;
    double error, left,
        floor;   /* squared: before the hypothesis, after it, and of a correct kernel */
    double gain; /* of ROW_GAIN */
    char detail[ATTN_DETAIL_LENGTH];
};

enum method { BY_GAINS, BY_ORIGINS, BY_PARAMETERS, METHODS };

struct analyser {
    bool wanted[METHODS];
    const struct flaws *flaws;
    struct hypothesis hypotheses[MOST_PROBES];
};

static bool is_wrong(const struct hypothesis *hypothesis)
{
    return hypothesis->error > squared(FLOOR_FACTOR) * hypothesis->floor;
}

static bool is_settled(const struct hypothesis *hypothesis)
{
    return hypothesis->kind && hypothesis->left <= squared(REPLAY_FACTOR) * hypothesis->floor;
}

/* Hypotheses come simplest first, so a later one must do clearly better. */
static bool improves(const struct hypothesis *hypothesis, double left)
{
    return left <= hypothesis->error / LEAST_CUT &&
           (!hypothesis->kind || left < hypothesis->left / 4);
}

__attribute__((format(printf, 5, 6))) static void offer(struct hypothesis *hypothesis,
                                                        const struct trial *trial,
                                                        enum hypothesis_kind kind, double left,
                                                        const char *format, ...)
{
    if (!improves(hypothesis, left))
        return;
    const struct row_report *row = &trial->probe->row;
    int used = snprintf(hypothesis->detail, sizeof hypothesis->detail,
                        "In batch %" PRId64 ", head %" PRId64 ", row %" PRId64 ", ", row->batch,
                        row->id.head, row->id.index);
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(hypothesis->detail + used, sizeof hypothesis->detail - (size_t)used, format,
              arguments);
    va_end(arguments);
    hypothesis->kind = kind;
    hypothesis->left = left;
}

/* ---- Gains ---- */

/* Runs against the heaviest one. Each member is the heaviest run of its kind, or -1. */
struct gain_summary {
    double unit, total; /* that run's gain; and all weight, which a softmax keeps at 1 */
    int dropped, doubled, skewed;
};

static int heavier(const struct key_sums *sums, const struct gains *gains, int a, int b)
{
    return a < 0 || run_weight(sums, gains, b) > run_weight(sums, gains, a) ? b : a;
}

static struct gain_summary summarise_gains(const struct key_sums *sums, const struct gains *gains,
                                           double noise)
{
    struct gain_summary summary = {.dropped = -1, .doubled = -1, .skewed = -1};
    double most = 0, output[ATTN_MAX_HEAD_DIM];
    for (int r = 0; r < gains->runs; r++) {
        double weight = gains->of[r] * run_weight(sums, gains, r);
        summary.total += weight;
        if (gains->edges[r] >= sums->seen.end || gains->edges[r + 1] <= sums->seen.first)
            weight *= 1e-6; /* a hidden run is the measure only if no other has weight */
        summary.unit = weight > most ? gains->of[r] : summary.unit;
        most = fmax(weight, most);
    }
    summary.total += summary.unit * sums->idle;
    for (int r = 0; r < gains->runs; r++) {
        double size = run_output(sums, gains->edges[r], gains->edges[r + 1], output);
        double ratio = gains->of[r] / summary.unit,
               doubt = 0.02 + 5 * sqrt(noise / sums->width / size) / summary.unit;
        if (!(fabs(ratio - 1) > doubt))
            continue;
        int *kind = fabs(ratio) < doubt       ? &summary.dropped
                    : fabs(ratio - 2) < doubt ? &summary.doubled
                                              : &summary.skewed;
        *kind = heavier(sums, gains, *kind, r);
    }
    return summary;
}

/* The run to speak of, or -1. */
static int oddest_run(const struct gain_summary *summary)
{
    return summary->skewed >= 0    ? summary->skewed
           : summary->doubled >= 0 ? summary->doubled
                                   : summary->dropped;
}

static void describe_gains(struct hypothesis *hypothesis, const struct trial *trial,
                           const struct key_sums *sums, const struct gains *gains,
                           struct gain_summary summary, double left)
{
    const int64_t *edges = gains->edges;
    int64_t first = edges[0], end = edges[gains->runs];
    int run = oddest_run(&summary);
    long long from = run < 0 ? 0 : edges[run], to = run < 0 ? 0 : edges[run + 1] - 1;
    bool moved = first != sums->seen.first || end != sums->seen.end;
    bool lacks = summary.dropped >= 0 || first > sums->seen.first || end < sums->seen.end;
    bool whole = fabs(summary.total - 1) <
                     fabs(summary.unit - 1) +
                         5 * sqrt(hypothesis->floor / trial->probe->row.energy / sums->width) &&
                 fabs(summary.total - 1) < 0.05;
    if (run != summary.dropped && (from >= sums->seen.end || to < sums->seen.first))
        offer(hypothesis, trial, WRONG_KEYS, left,
              "keys %lld to %lld should be hidden, but keep %.3g of their weight.", from, to,
              gains->of[run] / summary.unit);
    else if (summary.skewed < 0 && summary.doubled >= 0 && summary.dropped >= 0)
        offer(hypothesis, trial, KEYS_REPLACED, left,
              "keys %lld to %lld are read twice, and keys %" PRId64 " to %" PRId64 " not at all.",
              from, to, edges[summary.dropped], edges[summary.dropped + 1] - 1);
    else if (run != summary.dropped && lacks && fabs(summary.unit - 1) < 0.02 && whole)
        offer(hypothesis, trial, KEYS_REPLACED, left,
              "the values of keys %lld to %lld stand in for those of other keys.", from, to);
    else if (summary.skewed >= 0 || summary.doubled >= 0)
        offer(hypothesis, trial, RUN_GAINS, left,
              "keys %lld to %lld count %.3g times their right weight, as when parts are merged "
              "with a wrong log-sum-exp.",
              from, to, gains->of[run] / summary.unit);
    else if (run >= 0)
        offer(hypothesis, trial, whole ? WRONG_KEYS : RUN_GAINS, left,
              "keys %lld to %lld are left out%s.", from, to,
              whole ? "" : " of the output, but not of the denominator");
    else if (moved)
        offer(hypothesis, trial, whole ? WRONG_KEYS : RUN_GAINS, left,
              "the %s sees keys %" PRId64 " to %" PRId64 ", but should see %" PRId64 " to %" PRId64
              ".",
              whole ? "query" : "sum of values, unlike the denominator,", first, end - 1,
              sums->seen.first, sums->seen.end - 1);
    else if (gains->runs == 1)
        offer(hypothesis, trial, ROW_GAIN, left,
              "the keys are weighed rightly, but the output is %.4g times the right one.",
              hypothesis->gain = summary.unit);
}

static void offer_gains(struct hypothesis *hypothesis, const struct trial *trial,
                        const struct key_sums *sums, const struct gains *gains)
{
    double left = gains->left / (1 - (double)gains->runs / sums->width);
    struct gain_summary summary = summarise_gains(sums, gains, fmax(left, hypothesis->floor));
    bool by_chance =
        summary.skewed >= 0 &&
        left > hypothesis->error * gains_leave_by_chance(sums, gains) / (2 * LEAST_CUT);
    if (improves(hypothesis, left) && summary.unit > 0 && !by_chance)
        describe_gains(hypothesis, trial, sums, gains, summary, left);
}

static void try_gains(struct hypothesis *hypothesis, const struct trial *trial,
                      const struct key_sums *sums)
{
    struct gains gains;
    int64_t length = sums->seen.end - sums->seen.first,
            most_runs = min64(sums->width / 2, MOST_RUNS - 1);
    if (length <= 0 || sums->width < 4)
        return;
    gains_on_grid(sums, sums->seen, UNLIMITED, &gains);
    offer_gains(hypothesis, trial, sums, &gains);
    for (int edges = 2; edges <= min64(MOST_EDGES, 2 + sums->width / 16) && sums->width >= 8 &&
                        !is_settled(hypothesis) && worker_proceed(trial->worker);
         edges++) {
        if (edges > 2)
            gains_add_edge(sums, &gains);
        gains_settle(sums, hypothesis->floor / 8, &gains);
        gains_snap(sums, hypothesis->floor / 8, &gains);
        offer_gains(hypothesis, trial, sums, &gains);
    }
    for (int64_t tile = 1 << 14; tile >= 1 && !is_settled(hypothesis); tile /= 2)
        if (tile < length && (sums->seen.end - 1) / tile - sums->seen.first / tile < most_runs) {
            gains_on_grid(sums, sums->seen, tile, &gains);
            offer_gains(hypothesis, trial, sums, &gains);
        }
}

/* ---- Other data, and other settings ---- */

static const struct tensor_set {
    const char *name;
    bool q, k, v, mask;
} tensor_sets[] = {{"k and v", .k = true, .v = true},
                   {"k", .k = true},
                   {"v", .v = true},
                   {"q", .q = true},
                   {"mask", .mask = true}};

static void try_origin(struct hypothesis *hypothesis, struct trial *trial, struct flaws flaws,
                       const struct tensor_set *set, struct origin origin, int64_t head)
{
    const struct row_replay *replay = &trial->replay;
    int64_t batch = replay->batch + origin.batch;
    if (set->q && replay->id.index >= replay->problem->sequences[batch].q_len)
        return;
    const struct origin own = {0};
    flaws.q_origin = set->q ? origin : own;
    flaws.k_origin = set->k ? origin : own;
    flaws.v_origin = set->v ? origin : own;
    flaws.mask_origin = set->mask ? origin : own;
    offer(hypothesis, trial, WRONG_DATA, trial_replay(trial, ATTN_STAGE_SCORES, &flaws),
          "the kernel used the %s of batch %" PRId64 ", head %" PRId64 ".", set->name, batch,
          head + origin.head);
}

/* Tries the first sequences or heads, and the row's neighbours. */
static void try_along(struct hypothesis *hypothesis, struct trial *trial, const struct flaws *flaws,
                      const struct tensor_set *set, enum axis axis)
{
    const struct problem *problem = trial->replay.problem;
    int64_t group = set->k || set->v ? problem->group : 1, head = trial->replay.id.head / group;
    int64_t own = axis == BATCH ? trial->replay.batch : head,
            size = axis == BATCH ? problem->batch : problem->q_heads / group;
    for (int64_t other = 0; other < size && !is_settled(hypothesis); other++) {
        int step = (int)(other - own);
        bool near = other < MOST_ORIGINS / 2 || abs(step) <= MOST_ORIGINS / 4;
        if (step && near && worker_proceed(trial->worker))
            try_origin(hypothesis, trial, *flaws, set,
                       axis == BATCH ? (struct origin){step, 0} : (struct origin){0, step}, head);
    }
}

static void try_origins(struct hypothesis *hypothesis, struct trial *trial,
                        const struct flaws *flaws)
{
    for (const struct tensor_set *set = tensor_sets; set < tensor_sets + COUNT(tensor_sets);
         set++) {
        if (set->mask ? !trial->replay.problem->mask.data : flaws->interleaved_heads)
            continue;
        try_along(hypothesis, trial, flaws, set, BATCH);
        try_along(hypothesis, trial, flaws, set, HEAD);
    }
}

static void try_parameters(struct hypothesis *hypothesis, struct trial *trial,
                           const struct flaws *given)
{
    static const struct parameter scale = {offsetof(struct flaws, scale_error), -6, 6},
                                  slope = {offsetof(struct flaws, slope_error), -2, 14};
    struct flaws flaws = *given;
    double left = trial_fit(trial, ATTN_STAGE_SCORES, &flaws, &scale);
    offer(hypothesis, trial, ROW_SCALE, left, "the logits are %.4g times the right ones.",
          exp2(flaws.scale_error));
    if (!trial->replay.problem->slopes.data)
        return;
    flaws = *given;
    left = trial_fit(trial, ATTN_STAGE_SCORES, &flaws, &slope);
    offer(hypothesis, trial, ROW_SLOPE, left, "the ALiBi slope is %.4g times the right one.",
          1 + flaws.slope_error);
}

static bool analyse_row(void *context, struct trial *trial)
{
    struct analyser *analyser = context;
    struct hypothesis *hypothesis = &analyser->hypotheses[trial->number];
    double error = trial_replay(trial, ATTN_STAGE_SCORES, analyser->flaws);
    *hypothesis = (struct hypothesis){NO_HYPOTHESIS, error, error,
                                      .floor = trial->probe->energies.replay_floor};
    if (!is_wrong(hypothesis) || isinf(trial->probe->row.error) || trial->probe->row.zero)
        return true;
    struct key_sums sums;
    bool made = key_sums_init(&sums, trial, analyser->flaws);
    if (made) {
        struct gains all = {1, .edges = {sums.seen.first, sums.seen.end}};
        if (analyser->wanted[BY_PARAMETERS] && gains_leave_by_chance(&sums, &all) > 0.2)
            try_parameters(hypothesis, trial, analyser->flaws);
        if (analyser->wanted[BY_GAINS] && !is_settled(hypothesis))
            try_gains(hypothesis, trial, &sums);
        if (analyser->wanted[BY_ORIGINS] && !is_settled(hypothesis) &&
            error > trial->probe->row.energy / 100)
            try_origins(hypothesis, trial, analyser->flaws);
    }
    key_sums_free(&sums);
    return made;
}

/* ---- All rows together ---- */

/* Whether rows of one head have one gain, which a scale gives and a denominator does not. */
static bool gains_go_by_head(const struct probing *probing, const struct hypothesis *hypotheses)
{
    int pairs = 0;
    for (int a = 0; a < probing->count; a++)
        for (int b = 0; hypotheses[a].kind == ROW_GAIN && b < a; b++) {
            const struct row_report *x = &probing->probes[a].row, *y = &probing->probes[b].row;
            if (x->batch != y->batch || x->id.head != y->id.head || x->id.index == y->id.index)
                continue;
            if (hypotheses[b].kind != ROW_GAIN ||
                fabs(hypotheses[a].gain - hypotheses[b].gain) > fabs(hypotheses[a].gain - 1) / 50)
                return false;
            pairs++;
        }
    return pairs > 1;
}

/* Gains near 1 that lie on both sides of it are the noise of a narrow sum or lse. */
static bool gains_are_noise(const struct probing *probing, const struct hypothesis *hypotheses)
{
    bool above = false, below = false, large = false;
    for (const struct hypothesis *each = hypotheses; each < hypotheses + probing->count; each++) {
        double lse = probing->probes[each - hypotheses].row.lse;
        above |= each->kind == ROW_GAIN && each->gain > 1;
        below |= each->kind == ROW_GAIN && each->gain < 1;
        large |=
            each->kind == ROW_GAIN && fabs(each->gain - 1) > 0.05 + roundoff(ATTN_BF16) * fabs(lse);
    }
    return above && below && !large;
}

static void agree(const struct probing *probing, const struct hypothesis *hypotheses,
                  struct finding *finding)
{
    double votes[KINDS] = {0}, error = 0, left = 0, floor = 0;
    int wrong = 0, agreeing = 0;
    enum hypothesis_kind kind = NO_HYPOTHESIS;
    for (const struct hypothesis *each = hypotheses; each < hypotheses + probing->count; each++) {
        votes[each->kind] += each->kind != NO_HYPOTHESIS;
        kind = votes[each->kind] > votes[kind] ? each->kind : kind;
    }
    const struct hypothesis *example = NULL;
    for (const struct hypothesis *each = hypotheses; each < hypotheses + probing->count; each++) {
        bool agrees = each->kind && kinds[each->kind].family == kinds[kind].family;
        example = !example && each->kind == kind ? each : example;
        wrong += is_wrong(each);
        agreeing += agrees;
        double weight = probing->probes[each - hypotheses].weight;
        error += weight * each->error;
        left += weight * (agrees ? each->left : each->error);
        floor += weight * each->floor;
    }
    if (!kind || !example || (3 * agreeing < wrong && left > error / 2) ||
        (kind == ROW_GAIN && gains_are_noise(probing, hypotheses)))
        return;
    bool scaled = kind == ROW_GAIN && gains_go_by_head(probing, hypotheses);
    enum hypothesis_kind named = scaled ? ROW_SCALE : kind;
    *finding = (struct finding){{kinds[named].name, kinds[named].fix, .explains = 1 - left / error},
                                kinds[named].family,
                                .confirmed = left <= squared(REPLAY_FACTOR) * floor &&
                                             agreeing >= 0.9 * wrong};
    snprintf(finding->cause.detail, sizeof finding->cause.detail, "%s", example->detail);
}

attn_status analyse_rows(const struct probing *probing, const struct flaws *flaws,
                         struct finding *finding)
{
    enum { REPLAYS = 200 };
    struct analyser analyser = {{true, true, true}, .flaws = flaws};
    uint64_t screen = probing_set(probing, SCREEN);
    *finding = (struct finding){0};
    TRY(probing_visit(probing, screen, REPLAYS, analyse_row, &analyser));
    bool found[KINDS] = {0};
    for (int i = 0; i < probing->count; i++)
        found[analyser.hypotheses[i].kind] = true;
    analyser.wanted[BY_GAINS] =
        found[WRONG_KEYS] || found[ROW_GAIN] || found[RUN_GAINS] || found[KEYS_REPLACED];
    analyser.wanted[BY_ORIGINS] = found[WRONG_DATA];
    analyser.wanted[BY_PARAMETERS] = found[ROW_SCALE] || found[ROW_SLOPE];
    if (!analyser.wanted[BY_GAINS] && !analyser.wanted[BY_ORIGINS] &&
        !analyser.wanted[BY_PARAMETERS])
        return ATTN_OK;
    TRY(probing_visit(probing, probing_set(probing, ANY_PICK) & ~screen, REPLAYS, analyse_row,
                      &analyser));
    agree(probing, analyser.hypotheses, finding);
    return ATTN_OK;
}
