#include "symptoms.h"

#include "gains.h"

#include <inttypes.h>
#include <math.h>
#include <stdarg.h>
#include <stdio.h>

enum { SLOPPY_KERNELS = 3 };

/* What a look at one probed row shows. */
struct signs {
    double sloppy[SLOPPY_KERNELS]; /* the squared error of each of the kernels below */
    double largest_value, largest_output;
    double blocks_leave; /* the part of the error that a few gains leave, over what chance would */
    struct span missing; /* keys that have no part in the row, though others have */
    double alignment;    /* the cosine between the candidate and the right output */
    bool short_row;      /* it has far fewer keys than the longest could have */
    bool poisoned;       /* its head's memory holds a number that is not finite */
    bool late;           /* it does not see its first keys */
};

/* Correct kernels that round whatever they can. */
static struct flaws sloppy_kernel(const struct problem *problem, int number)
{
    attn_dtype dtype = number ? ATTN_BF16 : ATTN_F16;
    return (struct flaws){.inputs = number == 2 ? ATTN_F8_E4M3 : dtype,
                          .prescaled = problem->scale ? dtype : 0,
                          .q_factor = problem->scale * M_LOG2E,
                          .products = ATTN_BF16 == dtype ? dtype : 0,
                          .biased = dtype,
                          .weights = number == 2 ? ATTN_F8_E4M3 : dtype,
                          .weights_scaled = true,
                          .sum = dtype,
                          .sum_tile = 32,
                          .accumulator = ATTN_BF16 == dtype ? dtype : 0,
                          .output = dtype};
}

/* The first run whose gain is clearly zero, if another's is clearly near 1. */
static struct span find_missing(const struct key_sums *sums, const struct gains *gains)
{
    struct span missing = {0, 0};
    bool present = false;
    double output[ATTN_MAX_HEAD_DIM], noise = gains->left / (sums->width - gains->runs);
    for (int r = gains->runs - 1; r >= 0; r--) {
        double doubt = sqrt(noise / run_output(sums, gains->edges[r], gains->edges[r + 1], output));
        double gain = gains->of[r];
        present |= gain > 4 * doubt && gain > 0.5;
        if (fabs(gain) < 2.5 * doubt && gain + 4 * doubt < 1 && gain < 0.3)
            missing = (struct span){gains->edges[r], missing.first == gains->edges[r + 1]
                                                         ? missing.end
                                                         : gains->edges[r + 1]};
    }
    return present ? missing : (struct span){0, 0};
}

static bool look_at_row(void *all, struct trial *trial)
{
    struct signs *signs = (struct signs *)all + trial->number;
    struct row_replay *replay = &trial->replay;
    int width = replay->problem->value_dim;
    double right[ATTN_MAX_HEAD_DIM];
    struct key_sums sums;
    bool made = key_sums_init(&sums, trial, &(struct flaws){0});
    int64_t tile = 16, runs = min64(width / 4, MOST_RUNS - 2);
    signs->blocks_leave = 1;
    if (made && sums.seen.end - sums.seen.first > 2 * tile && runs > 1) {
        struct gains gains;
        while ((sums.seen.end - sums.seen.first) / tile > runs)
            tile *= 2;
        gains_on_grid(&sums, sums.seen, tile, &gains);
        signs->missing = find_missing(&sums, &gains);
        signs->blocks_leave =
            gains.left / (1 - (double)gains.runs / width) / trial->probe->energies.error;
    }
    signs->late = sums.seen.first > 0;
    signs->short_row = sums.seen.end + 64 <= replay->problem->kv_rows;
    key_sums_free(&sums);
    for (int64_t i = 0; i < replay->count * width; i++) {
        signs->poisoned |= !isfinite(replay->values[i]) || !isfinite(replay->dots[i / width]);
        signs->largest_value = fmax(signs->largest_value, fabs(replay->values[i]));
    }
    for (int d = 0; d < width; d++) {
        signs->largest_output = fmax(signs->largest_output, fabs(trial->candidate[d]));
        right[d] = replay->output[d];
    }
    const struct energies *energies = &trial->probe->energies;
    signs->alignment = (energies->size + energies->signal - energies->error) /
                       (2 * sqrt(energies->size * energies->signal));
    for (int i = 0; i < SLOPPY_KERNELS; i++) {
        struct flaws flaws = sloppy_kernel(replay->problem, i);
        trial_replay(trial, ATTN_STAGE_SCORES, &flaws);
        bool finite = true;
        for (int d = 0; d < width; d++)
            finite &= isfinite(replay->output[d]) || !isfinite(right[d]);
        signs->sloppy[i] = finite ? trial_distance(trial, right, replay->output) : 0;
    }
    return made;
}

struct look {
    const struct symptoms *symptoms;
    const struct problem *problem;
    const struct probe *worst;
    struct signs signs[MOST_PROBES]; /* the worst probe's come first */
    struct finding *finding;
};

/* Returns true, so that a test can end with it. */
__attribute__((format(printf, 4, 5))) static bool say(const struct look *look, enum family family,
                                                      const char *fix, const char *format, ...)
{
    *look->finding = (struct finding){{"unexplained", .fix = fix}, .family = family};
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(look->finding->cause.detail, ATTN_DETAIL_LENGTH, format, arguments);
    va_end(arguments);
    return true;
}

static const char CHECK_RANGE[] =
    "Start the maximum at -inf, subtract it before exp, and keep scores and sums in f32.";
static const char CHECK_WRITES[] = "Check that every row and channel is written, and that buffers "
                                   "are cleared before they are summed.";
static const char CHECK_OFFSETS[] = "Check the strides and offsets of each tensor, tile and page.";

/* Whether exp or f16 could leave their range somewhere in the worst row. */
static bool is_extreme(const struct look *look)
{
    const struct logit_range *logits = &look->worst->row.logits;
    return (isfinite(logits->max) && fabs(logits->max) > 60) || logits->largest_product > 3e4 ||
           (look->problem->softcap &&
            logits->largest_product * fabs(look->problem->scale) > 5 * look->problem->softcap);
}

static bool see_nonfinite(const struct look *look)
{
    const struct signs *signs = look->signs;
    const struct problem *problem = look->problem;
    long long rows = look->symptoms->pattern->nonfinite;
    if (!rows)
        return false;
    if (signs->poisoned)
        return say(
            look, GARBAGE,
            "Never read keys or values that are hidden or unused, even to multiply them by 0.",
            "%lld rows are not finite, and neither is some hidden or unused memory of their k or "
            "v.",
            rows);
    bool large = is_extreme(look) || look->worst->row.logits.max > log(65504) ||
                 signs->largest_value * (double)problem->kv_rows > 3e4;
    if (large || signs->late || attn_dtype_is_float(problem->mask.dtype))
        return say(look, RANGE, CHECK_RANGE, "%lld rows are not finite, and the worst %s.", rows,
                   large ? "has logits or values large enough to overflow"
                         : "has hidden keys, so a tile's maximum may be -inf");
    return say(look, GARBAGE, CHECK_WRITES,
               "%lld rows are not finite, though their inputs are moderate, as when memory is read "
               "before it is written.",
               rows);
}

static bool see_zeros(const struct look *look)
{
    long long rows = look->symptoms->pattern->zero;
    if (2 * rows <= look->symptoms->pattern->rows && !look->worst->row.zero)
        return false;
    return is_extreme(look)
               ? say(look, RANGE, CHECK_RANGE,
                     "%lld rows are zero, with logits near %.3g, as when every exp underflows.",
                     rows, look->worst->row.logits.max)
               : say(look, GARBAGE, CHECK_WRITES,
                     "%lld rows are zero, as when they are never written.", rows);
}

/* A row with one heavy key is left out, since many faults give just that key's value. */
static const struct row_report *owner_of(const struct look *look, const struct probe *probe)
{
    const struct survey *survey = look->symptoms->survey;
    int width = look->problem->value_dim;
    double candidate[ATTN_MAX_HEAD_DIM];
    survey_candidate(look->symptoms->probing->run, &probe->row, candidate);
    double near =
        fmin(probe->row.error / 100,
             squared(WORST_FACTOR) * probe->energies.replay_floor + 1e-12 * probe->energies.size);
    for (const struct row_report *row = survey->rows; row < survey->rows + survey->count; row++) {
        double error = 0;
        for (int d = 0; d < width && error <= near; d++)
            error += squared(candidate[d] - survey->outputs[row->number * width + d]);
        if (error <= near && row->energy > 0 && row->lse - row->logits.max > 0.2)
            return row;
    }
    return NULL;
}

bool symptoms_find_misplaced(const struct symptoms *symptoms, struct finding *finding)
{
    const struct probing *probing = symptoms->probing;
    const struct look look = {symptoms, probing->run->problem, .finding = finding};
    for (uint64_t set = probing_set(probing, SCREEN); set && look.problem->value_dim >= 8;
         set &= set - 1) {
        const struct probe *probe = &probing->probes[__builtin_ctzll(set)];
        const struct row_report *own = &probe->row;
        const struct row_report *owner =
            row_is_wrong(own, 10 * symptoms->floor) ? owner_of(&look, probe) : NULL;
        if (owner)
            return say(&look, INDEXING, CHECK_OFFSETS,
                       "Batch %" PRId64 ", head %" PRId64 ", row %" PRId64
                       " holds the right answer for batch %" PRId64 ", head %" PRId64
                       ", row %" PRId64 ".",
                       own->batch, own->id.head, own->id.index, owner->batch, owner->id.head,
                       owner->id.index);
    }
    return false;
}

static bool see_shuffle(const struct look *look)
{
    const struct row_report *worst = &look->worst->row;
    return look->symptoms->pattern->shuffled &&
           worst->error > squared(100 * look->symptoms->floor) * worst->energy &&
           worst->error > worst->energy / 10 &&
           say(look, INDEXING, CHECK_OFFSETS,
               "The wrong rows hold the right numbers in another order, as when the output is "
               "transposed.");
}

/* No weights give an output beyond the values. */
static bool see_foreign_numbers(const struct look *look)
{
    const struct signs *signs = look->signs;
    return signs->largest_output > 2 * signs->largest_value &&
           say(look, is_extreme(look) ? RANGE : GARBAGE, CHECK_WRITES,
               "The output reaches %.3g, though no value of that head exceeds %.3g.",
               signs->largest_output, signs->largest_value);
}

static bool see_channels(const struct look *look)
{
    const struct error_pattern *pattern = look->symptoms->pattern;
    const struct row_report *worst = &look->worst->row;
    bool large = look->signs->largest_value * (double)look->problem->kv_rows > 1e6;
    return pattern->channels && 8 * pattern->channels <= 7 * look->problem->value_dim &&
           worst->error > squared(30 * look->symptoms->floor) * worst->energy &&
           say(look, large ? RANGE : INDEXING, large ? CHECK_RANGE : CHECK_OFFSETS,
               "Only channels %s are wrong, so the weights are right, and v or the output is not.",
               pattern->channel_list);
}

/* Rounding touches most rows, and none much more than a sloppy kernel's would. */
static bool see_rounding(const struct look *look)
{
    static const char *const dtypes[SLOPPY_KERNELS] = {"f16", "bf16", "8 bits"};
    const struct probing *probing = look->symptoms->probing;
    struct energies all = probing_weighed(probing, ANY_PICK),
                    spread = probing_weighed(probing, SPREAD);
    bool marginal = all.error < squared(2 * WORST_FACTOR) * all.floor;
    if (!marginal && spread.error < squared(FLOOR_FACTOR) * spread.floor)
        return false;
    for (int kernel = 0; kernel < SLOPPY_KERNELS; kernel++) {
        double total = 0, allowed = squared(kernel == 2 ? 1.5 : FLOOR_FACTOR);
        for (int i = 0; i < probing->count; i++)
            total += probing->probes[i].weight * look->signs[i].sloppy[kernel];
        bool fits = all.error <= allowed * total;
        if (kernel == 2) /* so large an error must also be as even as noise */
            fits &= spread.error / spread.signal > all.error / all.signal / 9 &&
                    !look->symptoms->biased && !look->problem->slopes.data;
        for (int i = 0; i < probing->count; i++) {
            const struct energies *row = &probing->probes[i].energies;
            double typical = total * fmax(row->signal / all.signal,
                                          1 / (probing->count * probing->probes[i].weight));
            fits &=
                row->error <= squared(WORST_FACTOR) * fmax(look->signs[i].sloppy[kernel], typical);
        }
        if (!fits)
            continue;
        say(look, ROUNDING, "If that is too much, keep scores, sums and accumulators in f32.",
            "The error shows no structure, and is no larger than that of a correct kernel "
            "which keeps its steps in %s.",
            dtypes[kernel]);
        look->finding->implausible = kernel == 2 && !look->symptoms->quantised;
        return true;
    }
    return false;
}

/* Had they only been left out, the gains would have explained the row. */
static bool see_keys_replaced(const struct look *look)
{
    const struct row_report *worst = &look->worst->row;
    struct span keys = look->signs->missing;
    return keys.end && !look->problem->mask.data && !look->problem->slopes.data &&
           look->signs->blocks_leave > 0.05 &&
           say(look, INDEXING, CHECK_OFFSETS,
               "In batch %" PRId64 ", head %" PRId64 ", row %" PRId64 ", keys %" PRId64
               " to %" PRId64 " have no part in the output, and other data stands in their place.",
               worst->batch, worst->id.head, worst->id.index, keys.first, keys.end - 1);
}

static bool see_uneven_blocks(const struct look *look)
{
    const struct probing *probing = look->symptoms->probing;
    int wrong = 0, uneven = 0;
    for (int i = 0; i < probing->count; i++) {
        const struct energies *row = &probing->probes[i].energies;
        bool counts = row->error > squared(FLOOR_FACTOR) * row->floor;
        wrong += counts;
        uneven += counts && look->signs[i].blocks_leave < 0.25;
    }
    return 2 * uneven > wrong && !look->problem->slopes.data && !look->symptoms->biased &&
           say(look, NORMALISATION, "Check the rescale between tiles, and how parts are merged.",
               "Most of the error goes if each block of keys gets a gain of its own.");
}

/* Other data in place of the right data leaves the output's size as it was. An addition makes it
 * grow by the size of the error. */
static bool see_addition(const struct look *look)
{
    struct energies all = probing_weighed(look->symptoms->probing, WORST | SPREAD | SUSPECT);
    const struct problem *problem = look->problem;
    bool plain = !look->symptoms->biased && !problem->slopes.data && !problem->softcap &&
                 !problem->mask.data;
    return plain && !is_extreme(look) && all.error > all.signal / 25 &&
           fabs((all.size - all.signal) / all.error - 1) < 0.25 &&
           say(look, GARBAGE, CHECK_WRITES,
               "The wrong rows hold their right answer in full, with something else added to it.");
}

/* A sequence that is too short for some splits leaves their memory as an earlier call wrote it. */
static bool see_stale_splits(const struct look *look)
{
    const struct probing *probing = look->symptoms->probing;
    double alignment = 0;
    int wrong = 0;
    for (int i = 0; i < probing->count; i++) {
        const struct energies *row = &probing->probes[i].energies;
        if (row->error <= squared(WORST_FACTOR) * row->floor)
            continue;
        if (!look->signs[i].short_row)
            return false;
        alignment += look->signs[i].alignment;
        wrong++;
    }
    return wrong && !look->symptoms->biased && !look->problem->mask.data && !is_extreme(look) &&
           alignment > 3 * sqrt((double)wrong / look->problem->value_dim) &&
           say(look, GARBAGE, CHECK_WRITES,
               "Only short rows are wrong. They hold a part of their right answer and something "
               "else, as when a split that this call did not write is merged.");
}

/* Only what the request has is left to go by. */
static bool see_options(const struct look *look)
{
    const struct problem *problem = look->problem;
    const struct row_report *worst = &look->worst->row;
    double size = sqrt(worst->error / worst->energy);
    if (!look->symptoms->logits_right &&
        (look->symptoms->biased || problem->slopes.data || problem->softcap))
        return say(look, BIAS,
                   "Run it without the mask, ALiBi and softcap in turn, to see which is at fault.",
                   "No replay fits, and the logits get more than the product of q and k.");
    if (!look->symptoms->logits_right && is_extreme(look))
        return say(look, RANGE, CHECK_RANGE,
                   "No replay fits, and the worst row's logits reach %.3g.", worst->logits.max);
    if (!look->symptoms->logits_right && (problem->mask.data || problem->block_mask.data))
        return say(look, VISIBILITY, "Run it without the mask, and then check how that is indexed.",
                   "No replay fits, and the request has a mask.");
    return (size > 0.15 || look->symptoms->logits_right) &&
           say(look, INDEXING, CHECK_OFFSETS,
               "The worst row is off by %.2g of its size, and no gains on its own keys explain "
               "that, so it probably holds other data.",
               size);
}

attn_status symptoms_classify(const struct symptoms *symptoms, struct finding *finding)
{
    static bool (*const tests[])(const struct look *) = {
        see_nonfinite, see_zeros,        see_shuffle,       see_foreign_numbers,
        see_channels,  see_rounding,     see_keys_replaced, see_uneven_blocks,
        see_addition,  see_stale_splits, see_options};
    const struct probing *probing = symptoms->probing;
    struct look look = {symptoms, probing->run->problem, probing->probes, .finding = finding};
    TRY(probing_visit(probing, probing_set(probing, ANY_PICK), 8, look_at_row, look.signs));
    for (size_t i = 0; i < COUNT(tests); i++)
        if (tests[i](&look))
            return ATTN_OK;
    say(&look, NO_FAMILY,
        "Check that the request has the model's options, and the candidate the device's dtype. "
        "Then "
        "send scores and probs to find the stage.",
        "No known fault fits, and the error shows no structure.");
    return ATTN_OK;
}
