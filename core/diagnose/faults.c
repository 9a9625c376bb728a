#include "faults.h"

#include <assert.h>
#include <math.h>
#include <stdarg.h>
#include <stdio.h>

__attribute__((format(printf, 3, 4))) static struct variant *
add(struct proposal *proposal, struct flaws flaws, const char *format, ...)
{
    assert(proposal->count < MOST_VARIANTS - 1);
    struct variant *variant = &proposal->variants[proposal->count++];
    *variant = (struct variant){proposal->fault, proposal->fault->family, .flaws = flaws};
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(variant->detail, sizeof variant->detail, format, arguments);
    va_end(arguments);
    return variant;
}

static void scores_rounded(struct proposal *p)
{
    static const char *const places[] = {NULL, "before the scale", "after the scale",
                                         "both before and after the scale"};
    bool biased = attn_dtype_is_float(p->problem->mask.dtype) || p->problem->slopes.data ||
                  p->problem->softcap;
    FOR_HALVES (dtype)
        for (int place = 1; place < (biased ? 8 : 4); place++)
            add(p,
                (struct flaws){.products = place & 1 ? dtype : 0,
                               .scaled = place & 2 ? dtype : 0,
                               .biased = place & 4 ? dtype : 0},
                "The scores are rounded to %s %s%s%s.", attn_dtype_name(dtype),
                place & 3 ? places[place & 3] : "", place > 4 ? ", and " : "",
                place & 4 ? "as they enter the softmax" : "");
}

static void q_prescaled(struct proposal *p)
{
    double scale = p->problem->scale, root = sqrt(fabs(scale));
    FOR_HALVES (dtype) {
        const char *name = attn_dtype_name(dtype);
        if (scale == 0)
            return;
        add(p, (struct flaws){.prescaled = dtype, .q_factor = scale},
            "q is multiplied by the scale and rounded to %s before the product.", name);
        add(p, (struct flaws){.prescaled = dtype, .q_factor = scale * M_LOG2E},
            "q is multiplied by the scale times log2(e) and rounded to %s before the product.",
            name);
        add(p, (struct flaws){.prescaled = dtype, .q_factor = root, .k_factor = root},
            "q and k are each multiplied by the scale's square root and rounded to %s before the "
            "product.",
            name);
    }
}

static void sum_rounded(struct proposal *p)
{
    static const int tiles[] = {1, 4, 8, 16, 32, 64, 128, 256, 512};
    FOR_HALVES (dtype)
        for (size_t i = 0; i < 2 * COUNT(tiles); i++)
            add(p, (struct flaws){.sum = dtype, .sum_tile = tiles[i / 2], .online = i % 2},
                "The softmax's %s is kept in %s, and rounded every %d key%s.",
                i % 2 ? "running sum" : "denominator", attn_dtype_name(dtype), tiles[i / 2],
                i < 2 ? "" : "s");
    FOR_HALVES (dtype)
        add(p, (struct flaws){.lse = dtype}, "The softmax's log-sum-exp is rounded to %s.",
            attn_dtype_name(dtype));
}

static void no_max_subtraction(struct proposal *p)
{
    static const attn_dtype ranges[][2] = {
        {ATTN_F32, ATTN_F32}, {ATTN_F16, ATTN_F16}, {ATTN_F16, ATTN_F32}};
    for (size_t i = 0; i < COUNT(ranges); i++)
        add(p, (struct flaws){.unshifted = ranges[i][0], .sum = ranges[i][1]},
            "exp is taken of the raw logits, which leaves the range of %s.",
            i ? "f16" : "f32 and bf16");
}

static void approximate_exp(struct proposal *p)
{
    static const double offsets[] = {0, 0.0430,
                                     0.0579}; /* none, and the usual minimax and RMS choices */
    for (size_t i = 0; i < COUNT(offsets); i++)
        add(p, (struct flaws){.exp = EXP_LINEAR, .exp_parameter = offsets[i]},
            "exp is a straight line between powers of two (Schraudolph's method, offset %g).",
            offsets[i]);
    for (int i = 2; i < 8; i++)
        add(p,
            (struct flaws){.exp = i % 2 ? EXP_CENTRED_TAYLOR : EXP_TAYLOR, .exp_parameter = i >> 1},
            "exp is a Taylor polynomial of degree %d, after reduction to the %s power of two.",
            i / 2, i % 2 ? "nearest" : "next lower");
    for (int n = 8; n <= 1024; n *= 2)
        add(p, (struct flaws){.exp = EXP_LIMIT, .exp_parameter = n},
            "exp(x) is computed as (1 + x/%d)^%d.", n, n);
}

static void wrong_scale(struct proposal *p)
{
    add(p, (struct flaws){.scale_error = p->setting},
        "The scores are scaled by %.4g, which is %.4g times the right %.4g.",
        p->problem->scale * exp2(p->setting), exp2(p->setting), p->problem->scale);
}

static void mask_ignored(struct proposal *p)
{
    if (p->problem->mask.data)
        add(p, (struct flaws){.mask = MASK_IGNORED}, "The mask has no effect.")->family =
            p->biased ? BIAS : VISIBILITY;
    add(p, (struct flaws){.lengths_ignored = true}, "Keys past kv_lens are attended.");
}

static void mask_inverted(struct proposal *p)
{
    if (p->problem->mask.data)
        add(p, (struct flaws){.mask = MASK_INVERTED},
            "The mask hides what it should show, and shows what it should hide.");
}

static void mask_scaled(struct proposal *p)
{
    if (attn_dtype_is_float(p->problem->mask.dtype))
        add(p, (struct flaws){.mask = MASK_SCALED},
            "The mask is added before the scale, and so is scaled too.");
}

static void causal_ignored(struct proposal *p)
{
    if (p->problem->reach_right == 0)
        add(p, (struct flaws){.causal_ignored = true}, "Queries attend to later keys.");
}

static void causal_alignment(struct proposal *p)
{
    const struct problem *problem = p->problem;
    const struct sequence *sequence = problem->sequences;
    while (sequence->kv_len == sequence->q_len &&
           sequence + 1 < problem->sequences + problem->batch)
        sequence++;
    bool only_alibi = problem->reach_left == UNLIMITED && problem->reach_right == UNLIMITED;
    if (sequence->kv_len != sequence->q_len)
        add(p, (struct flaws){.realigned = true}, "The queries are aligned %s.",
            sequence->shift ? "top_left, not bottom_right" : "bottom_right, not top_left")
            ->family = only_alibi ? BIAS : VISIBILITY;
    for (int side = -1; problem->reach_right == 0 && side <= 1; side += 2)
        add(p, (struct flaws){.right = side}, "The causal boundary is off by one: %s.",
            side < 0 ? "a query does not see its own position" : "a query sees the next position");
}

static void window_off_by_one(struct proposal *p)
{
    bool has_left = p->problem->reach_left < UNLIMITED;
    bool has_right = p->problem->reach_right > 0 && p->problem->reach_right < UNLIMITED;
    for (int change = -1; change <= 1; change += 2) {
        const char *how = change < 0 ? "narrow" : "wide";
        if (has_left)
            add(p, (struct flaws){.left = change}, "The window is one key too %s on the left.",
                how);
        if (has_right)
            add(p, (struct flaws){.right = change}, "The window is one key too %s on the right.",
                how);
        if (has_left && has_right)
            add(p, (struct flaws){.left = change, .right = change},
                "The window is one key too %s on each side.", how);
    }
}

static void window_ignored(struct proposal *p)
{
    int64_t left = p->problem->reach_left, right = p->problem->reach_right;
    struct flaws flaws = {.left = UNLIMITED - left, .right = right ? UNLIMITED - right : 0};
    if (flaws.left > 0 || flaws.right > 0)
        add(p, flaws, "Keys outside the window are attended.");
}

static void causal_unrequested(struct proposal *p)
{
    const struct sequence *sequence = p->problem->sequences;
    int64_t excess = sequence->kv_len - sequence->q_len;
    for (int side = 0; p->problem->reach_right > 0 && side <= (excess != 0); side++)
        add(p,
            (struct flaws){.right =
                               (side ? excess : 0) - sequence->shift - p->problem->reach_right},
            "The candidate is causal%s, but the request is not.",
            !excess ? ""
            : side  ? ", aligned bottom_right"
                    : ", aligned top_left");
}

static void softcap_ignored(struct proposal *p)
{
    if (p->problem->softcap)
        add(p, (struct flaws){.softcap_ignored = true}, "The scores are not capped.");
}

static void alibi_ignored(struct proposal *p)
{
    if (p->problem->slopes.data)
        add(p, (struct flaws){.alibi_ignored = true}, "The ALiBi slopes have no effect.");
}

static void sinks_ignored(struct proposal *p)
{
    if (p->problem->sinks.data)
        add(p, (struct flaws){.sinks_ignored = true},
            "The sinks are missing from the denominator.");
}

static void padding_attended(struct proposal *p)
{
    int64_t keys = p->problem->kv_rows;
    for (int tile = 8, last = 0; tile <= 512; tile *= 2) {
        int padding = (int)(round_up(keys, tile) - keys);
        if (padding > last)
            add(p, (struct flaws){.zero_keys = log2(1 + (last = padding))},
                "The keys are padded with zeros to %lld, and the padding is attended.",
                (long long)round_up(keys, tile));
        if (p->problem->batch > 1 || p->problem->sequences->kv_len < keys)
            add(p, (struct flaws){.padded_to = tile},
                "Each sequence is padded with zeros to a multiple of %d keys, and the padding is "
                "attended.",
                tile);
    }
}

static void gqa_interleaved(struct proposal *p)
{
    if (p->problem->group > 1 && p->problem->kv_heads > 1)
        add(p, (struct flaws){.interleaved_heads = true},
            "Query head h reads key head h %% %d, not h / %d.", (int)p->problem->kv_heads,
            (int)p->problem->group);
}

static void skipped_blocks_leak(struct proposal *p)
{
    if (!p->problem->block_mask.data)
        return;
    add(p, (struct flaws){.blocks = BLOCKS_IGNORED}, "Blocks that should be skipped are attended.");
    add(p, (struct flaws){.blocks = BLOCKS_SCORE_ZERO},
        "Skipped blocks keep a score of 0 instead of -inf.");
    add(p, (struct flaws){.blocks = BLOCKS_SWELL_SUM},
        "Skipped blocks count in the softmax's denominator, with a score of 0.");
    add(p, (struct flaws){.blocks = BLOCKS_MULTIPLIED},
        "Skipped blocks' values are multiplied by 0, so a NaN or Inf there spreads.")
        ->family = GARBAGE;
}

static void output_gain(struct proposal *p)
{
    if (p->setting < 0 && p->setting > -2.5 * p->roundoff)
        add(p, (struct flaws){.gain_error = p->setting},
            "The output is %.7g times what it should be, as when numbers are truncated and not "
            "rounded.",
            1 + p->setting)
            ->family = ROUNDING;
    else if (fabs(1 + p->setting) > 1e-4)
        add(p, (struct flaws){.gain_error = p->setting},
            "The output is %.7g times what it should be.", 1 + p->setting);
}

static const attn_dtype narrow_dtypes[] = {ATTN_BF16, ATTN_F16, ATTN_F8_E4M3, ATTN_F8_E5M2};

static void inputs_rounded(struct proposal *p)
{
    for (const attn_dtype *dtype = narrow_dtypes; dtype < narrow_dtypes + COUNT(narrow_dtypes);
         dtype++) {
        if (roundoff(*dtype) <= roundoff(p->problem->k.dtype))
            continue;
        add(p, (struct flaws){.inputs = *dtype}, "q, k and v are rounded to %s.",
            attn_dtype_name(*dtype));
        for (int sides = 1; sides <= 3; sides++)
            add(p,
                (struct flaws){.stored_keys = sides & 1 ? *dtype : 0,
                               .stored_values = sides & 2 ? *dtype : 0},
                "%s rounded to %s.", (const char *[]){"k is", "v is", "k and v are"}[sides - 1],
                attn_dtype_name(*dtype));
    }
}

static void weights_rounded(struct proposal *p)
{
    for (size_t i = 0; i < 2 * COUNT(narrow_dtypes); i++) {
        attn_dtype dtype = narrow_dtypes[i / 2];
        bool lifted = i % 2 == 0;
        if (lifted || is_fp8(dtype))
            add(p, (struct flaws){.weights = dtype, .weights_scaled = lifted},
                "The softmax's weights are rounded to %s%s.", attn_dtype_name(dtype),
                lifted ? "" : " without a scale, so small ones become zero");
        if (lifted)
            add(p, (struct flaws){.probs = dtype},
                "The softmax's weights are rounded to %s after the division.",
                attn_dtype_name(dtype));
    }
}

static void output_rounded(struct proposal *p)
{
    FOR_HALVES (dtype) {
        add(p, (struct flaws){.output = dtype}, "The output is rounded to %s.",
            attn_dtype_name(dtype));
        add(p, (struct flaws){.accumulator = dtype}, "The sum of weighted values is kept in %s.",
            attn_dtype_name(dtype));
    }
}

static void logits_clamped(struct proposal *p)
{
    add(p, (struct flaws){.clamp = p->setting}, "The logits are clamped to %.4g either way.",
        exp2(p->setting));
}

static void mask_misread(struct proposal *p)
{
    const struct problem *problem = p->problem;
    if (problem->mask.stride[ROW] && problem->q_rows == problem->kv_rows)
        add(p, (struct flaws){.mask = MASK_TRANSPOSED}, "The mask is read transposed.");
    if (problem->mask.stride[ROW])
        add(p, (struct flaws){.mask = MASK_FIRST_ROW}, "Every query reads the mask's first row.");
}

static void hidden_keys_count(struct proposal *p)
{
    add(p, (struct flaws){.mask = MASK_SCORE_ZERO},
        "Hidden keys get a score of 0 instead of -inf.");
    if (p->problem->softcap)
        add(p, (struct flaws){.mask = MASK_CAPPED},
            "The softcap comes after the mask, so it caps the bias and lifts -inf.")
            ->family = BIAS;
}

static void wrong_mask_gain(struct proposal *p)
{
    if (p->biased)
        add(p, (struct flaws){.mask_error = p->setting}, "The mask is added %.4g times.",
            1 + p->setting);
}

static void wrong_slopes(struct proposal *p)
{
    if (p->problem->slopes.data)
        add(p, (struct flaws){.slope_error = p->setting},
            "The ALiBi bias is %.4g times what it should be.", 1 + p->setting);
}

static void wrong_softcap(struct proposal *p)
{
    if (p->problem->softcap)
        add(p, (struct flaws){.cap_error = p->setting},
            "The scores are capped at %.4g, not at %.4g.", p->problem->softcap * exp2(p->setting),
            p->problem->softcap);
}

static void sinks_miscounted(struct proposal *p)
{
    if (p->problem->sinks.data)
        add(p, (struct flaws){.sink_offset = p->setting},
            "Each sink counts %.4g times in the denominator.", exp(p->setting));
}

static void sinks_scaled(struct proposal *p)
{
    if (p->problem->sinks.data)
        add(p, (struct flaws){.sink_error = p->setting}, "Each sink's logit is multiplied by %.4g.",
            1 + p->setting);
}

static void zero_keys_attended(struct proposal *p)
{
    if (p->setting > 0.9)
        add(p, (struct flaws){.zero_keys = p->setting},
            "About %.0f keys that are zero take weight, as when tiles or pages are padded.",
            exp2(p->setting) - 1);
}

static void hidden_memory_leaks(struct proposal *p)
{
    static const int tiles[] = {16, 32, 64, 128, 256, 1 << 30};
    for (size_t i = 0; p->nonfinite && i < COUNT(tiles); i++) {
        add(p, (struct flaws){.values_multiplied = tiles[i]},
            "Values that are hidden or unused are multiplied by 0, so a NaN or Inf there spreads.");
        add(p, (struct flaws){.keys_added = tiles[i], .values_multiplied = tiles[i]},
            "Keys that are hidden or unused get -inf by addition, so a NaN or Inf there spreads.");
    }
}

static void empty_rows(struct proposal *p)
{
    add(p, (struct flaws){.empty = EMPTY_NAN}, "A row that sees no key gives NaN, from 0 / 0.");
    add(p, (struct flaws){.empty = EMPTY_UNIFORM},
        "A row that sees no key gives the mean of all values, as under a finite mask.")
        ->family = VISIBILITY;
}

static void channels_lost(struct proposal *p)
{
    int width = p->problem->head_dim;
    for (int tile = 8, last = 0; tile < width; tile *= 2) {
        int lost = 2 * tile >= width ? width - tile : width % tile;
        if (lost > last)
            add(p, (struct flaws){.channels_lost = last = lost},
                "The product of q and k uses only the first %d of %d channels.", width - lost,
                width);
    }
}

// clang-format off
#define FAULT(id, in, kin, advice) .name = #id, .stage = ATTN_STAGE_##in, .family = (kin), .propose = (id), .fix = (advice)
#define PARAMETER(member, low, high) .parameter = {offsetof(struct flaws, member), low, high}
// clang-format on

const struct fault faults[] = {
    {FAULT(scores_rounded, SCORES, ROUNDING,
           "Keep the scores in f32 from the product to the softmax.")},
    {FAULT(sum_rounded, SOFTMAX, ROUNDING, "Accumulate the denominator in f32.")},
    {FAULT(no_max_subtraction, SOFTMAX, RANGE, "Subtract each row's maximum before exp.")},
    {FAULT(approximate_exp, SOFTMAX, ROUNDING,
           "Turn the fast exp off, or use a minimax polynomial of degree 3 or more.")},
    {FAULT(wrong_scale, SCORES, SCALE,
           "Scale once, by the model's scale, and add log2(e) only if the kernel uses exp2."),
     PARAMETER(scale_error, -6, 6)},
    {FAULT(mask_ignored, SCORES, VISIBILITY,
           "Check that the mask and the lengths reach the kernel, and apply before the softmax.")},
    {FAULT(mask_inverted, SCORES, VISIBILITY, "Negate the mask: here true means attend.")},
    {FAULT(mask_scaled, SCORES, BIAS, "Add the mask after the scale.")},
    {FAULT(causal_alignment, SCORES, VISIBILITY,
           "Let query i see the keys up to and including its position, as align defines it.")},
    {FAULT(causal_ignored, SCORES, VISIBILITY,
           "Pass the causal flag to the kernel, or give it a causal mask.")},
    {FAULT(window_off_by_one, SCORES, VISIBILITY,
           "Include both ends: a window of W tokens has window_left = W - 1.")},
    {FAULT(skipped_blocks_leak, SCORES, VISIBILITY,
           "Leave skipped blocks out of the maximum, the sum and the second product.")},
    {FAULT(window_ignored, SCORES, VISIBILITY,
           "Pass the window to the kernel, or give it a mask.")},
    {FAULT(causal_unrequested, SCORES, VISIBILITY,
           "If the model is causal, send causal=true. If not, clear the kernel's causal flag.")},
    {FAULT(softcap_ignored, SCORES, BIAS, "Apply the cap after the scale, and before the mask.")},
    {FAULT(alibi_ignored, SCORES, BIAS, "Pass the slopes to the kernel, or add them to its mask.")},
    {FAULT(sinks_ignored, SOFTMAX, NORMALISATION,
           "Add exp of each head's sink to its denominator.")},
    {FAULT(padding_attended, SOFTMAX, VISIBILITY, "Set the scores past the last key to -inf.")},
    {FAULT(output_gain, OUTPUT, SCALE,
           "Check what the denominator sums, the division by it, and any output or dequantisation "
           "scale."),
     PARAMETER(gain_error, -1, 3)},
    {FAULT(q_prescaled, SCORES, ROUNDING, "Apply the scale to the f32 scores, after the product.")},
    {FAULT(gqa_interleaved, SCORES, INDEXING,
           "Expand key heads with repeat_interleave, not repeat or tile.")},
    {FAULT(inputs_rounded, SCORES, ROUNDING,
           "If that is meant, send the tensors as the kernel has them.")},
    {FAULT(weights_rounded, SOFTMAX, ROUNDING,
           "Keep the weights wider, or scale them up before the cast.")},
    {FAULT(output_rounded, OUTPUT, ROUNDING,
           "Accumulate in f32, and send the output in the dtype that the kernel wrote.")},
    {FAULT(hidden_memory_leaks, SCORES, GARBAGE,
           "Select -inf for hidden scores, and zero or skip the values that are not seen.")},
    {FAULT(empty_rows, SOFTMAX, NORMALISATION, "Give zeros where the denominator is zero.")},
    {FAULT(hidden_keys_count, SCORES, VISIBILITY,
           "Hide keys last, by setting their scores to -inf.")},
    {FAULT(mask_misread, SCORES, INDEXING, "Check the mask's strides.")},
    {FAULT(channels_lost, SCORES, INDEXING,
           "Loop over the whole head size, with its last partial tile.")},
    {FAULT(wrong_mask_gain, SCORES, BIAS,
           "Add the mask once. With exp2, multiply it by log2(e) too."),
     PARAMETER(mask_error, -3, 5)},
    {FAULT(wrong_slopes, SCORES, BIAS,
           "Subtract slope times distance after the scale. With exp2, multiply it by log2(e) too."),
     PARAMETER(slope_error, -3, 5)},
    {FAULT(wrong_softcap, SCORES, BIAS, "Cap the scaled scores, before any factor of log2(e)."),
     PARAMETER(cap_error, -6, 6)},
    {FAULT(sinks_miscounted, SOFTMAX, NORMALISATION,
           "Add the sink once, however the keys are split."),
     PARAMETER(sink_offset, -6, 6)},
    {FAULT(sinks_scaled, SOFTMAX, NORMALISATION,
           "Leave the sinks unscaled. With exp2, multiply them by log2(e)."),
     PARAMETER(sink_error, -2, 6)},
    {FAULT(zero_keys_attended, SOFTMAX, VISIBILITY, "Set the scores of padding to -inf."),
     PARAMETER(zero_keys, 0, 16)},
    {FAULT(logits_clamped, SCORES, RANGE, "Subtract each row's maximum instead of clamping."),
     PARAMETER(clamp, 3, 17)},
    {0},
};

_Static_assert(COUNT(faults) <= MOST_FAULTS, "a search keeps something for each");
