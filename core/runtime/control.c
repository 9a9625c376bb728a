#include "control.h"

#include <math.h>

void control_start(struct control *control, double timeout_ms, bool (*cancelled)(void *context),
                   void *context)
{
    int64_t now = now_ns();
    *control = (struct control){
        .timeout_ms = timeout_ms,
        .deadline_ns = timeout_ms > 0 ? now + (int64_t)fmin(timeout_ms * 1e6, 0x1p62) : 0,
        .cancelled = cancelled,
        .context = context,
        .next_poll_ns = now + POLL_NS};
}

bool control_proceed(struct control *control, int64_t now)
{
    if (control->status != ATTN_OK)
        return false;
    if (control->deadline_ns && now >= control->deadline_ns) {
        control->status = ATTN_DEADLINE;
    } else if (control->cancelled && now >= control->next_poll_ns) {
        control->next_poll_ns = now + POLL_NS;
        if (control->cancelled(control->context))
            control->status = ATTN_CANCELLED;
    }
    return control->status == ATTN_OK;
}

bool control_confirm(struct control *control)
{
    control->next_poll_ns = 0;
    return control_proceed(control, now_ns());
}

bool control_spend(struct control *control, double flops)
{
    control->spent_mflop += (int64_t)fmin(flops * 1e-6, 0x1p56);
    if (control->most_flops && (double)control->spent_mflop * 1e6 > control->most_flops)
        control->status = ATTN_TOO_LARGE;
    return control->status == ATTN_OK;
}

attn_status control_explain(const struct control *control, attn_status status, attn_error *error)
{
    if (status == ATTN_NO_MEMORY)
        return out_of_memory(error);
    if (status == ATTN_OK || status != control->status)
        return status;
    if (status == ATTN_DEADLINE)
        return attn_fail(error, status, "timeout_ms", "the deadline of %g ms passed",
                         control->timeout_ms);
    if (status == ATTN_TOO_LARGE)
        return attn_fail(error, status, NULL,
                         "the request is worth at least %.0f GFLOP of work, but the limit is %.0f "
                         "(--max-gflop)",
                         ceil((double)control->spent_mflop * 1e-3), control->most_flops * 1e-9);
    return attn_fail(error, status, NULL, "the request was cancelled");
}
