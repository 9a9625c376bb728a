#include "faults.h"

#include <assert.h>
#include <math.h>
#include <stdarg.h>
#include <stdio.h>

__attribute__((format(printf, 3, 4))) static void add(struct proposal *proposal, struct flaws flaws,
                                                      const char *format, ...)
{
    assert(proposal->count < MOST_VARIANTS);
    struct variant *variant = &proposal->variants[proposal->count++];
    *variant = (struct variant){.fault = proposal->fault, .flaws = flaws};
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(variant->detail, sizeof variant->detail, format, arguments);
    va_end(arguments);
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
    int reach = p->spacing >= 0.5 ? 12 : 3;
    for (int i = -reach; i <= reach; i++) {
        double error = p->centre + i * p->spacing;
        add(p, (struct flaws){.scale_error = error},
            "The scores are scaled by %.4g, which is %.4g times the right %.4g.",
            p->problem->scale * exp2(error), exp2(error), p->problem->scale);
    }
}

static void mask_ignored(struct proposal *p)
{
    if (p->problem->mask.data)
        add(p, (struct flaws){.mask = MASK_IGNORED}, "The mask has no effect.");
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
    int64_t excess = sequence->kv_len - sequence->q_len;
    if (excess)
        add(p, (struct flaws){.shift = sequence->shift ? -excess : excess},
            "The queries are aligned %s.",
            sequence->shift ? "top_left, not bottom_right" : "bottom_right, not top_left");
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
            add(p, (struct flaws){.zero_keys = last = padding},
                "The keys are padded with zeros to %lld, and the padding is attended.",
                (long long)round_up(keys, tile));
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
        "Skipped blocks' values are multiplied by 0, so a NaN or Inf there spreads.");
}

static void output_gain(struct proposal *p)
{
    if (isfinite(p->gain))
        add(p, (struct flaws){.gain_error = p->gain - 1},
            "The output is %.7g times what it should be.", p->gain);
}

#define FAULT(name, stage) #name, ATTN_STAGE_##stage, name

const struct fault faults[] = {
    {FAULT(scores_rounded, SCORES), "Keep the scores in f32 from the product to the softmax.",
     false},
    {FAULT(sum_rounded, SOFTMAX), "Accumulate the denominator in f32.", false},
    {FAULT(no_max_subtraction, SOFTMAX), "Subtract each row's maximum before exp.", false},
    {FAULT(approximate_exp, SOFTMAX),
     "Turn the fast exp off, or use a minimax polynomial of degree 3 or more.", false},
    {FAULT(wrong_scale, SCORES),
     "Scale once, by the model's scale, and add log2(e) only if the kernel uses exp2.", true},
    {FAULT(mask_ignored, SCORES),
     "Check that the mask and the lengths reach the kernel, and apply before the softmax.", false},
    {FAULT(mask_inverted, SCORES), "Negate the mask: here true means attend.", false},
    {FAULT(mask_scaled, SCORES), "Add the mask after the scale.", false},
    {FAULT(causal_alignment, SCORES),
     "Let query i see the keys up to and including its position, as align defines it.", false},
    {FAULT(causal_ignored, SCORES), "Pass the causal flag to the kernel, or give it a causal mask.",
     false},
    {FAULT(window_off_by_one, SCORES),
     "Include both ends: a window of W tokens has window_left = W - 1.", false},
    {FAULT(skipped_blocks_leak, SCORES),
     "Leave skipped blocks out of the maximum, the sum and the second product.", false},
    {FAULT(window_ignored, SCORES), "Pass the window to the kernel, or give it a mask.", false},
    {FAULT(causal_unrequested, SCORES),
     "If the model is causal, send causal=true. If not, clear the kernel's causal flag.", false},
    {FAULT(softcap_ignored, SCORES), "Apply the cap after the scale, and before the mask.", false},
    {FAULT(alibi_ignored, SCORES), "Pass the slopes to the kernel, or add them to its mask.",
     false},
    {FAULT(sinks_ignored, SOFTMAX), "Add exp of each head's sink to its denominator.", false},
    {FAULT(padding_attended, SOFTMAX), "Set the scores past the last key to -inf.", false},
    {FAULT(output_gain, OUTPUT),
     "Check what the denominator sums, the division by it, and any output or dequantisation scale.",
     false},
    {FAULT(q_prescaled, SCORES), "Apply the scale to the f32 scores, after the product.", false},
    {FAULT(gqa_interleaved, SCORES), "Expand key heads with repeat_interleave, not repeat or tile.",
     false},
    {0},
};
