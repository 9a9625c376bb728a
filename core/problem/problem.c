#include "problem.h"

#include <math.h>
#include <stdlib.h>

attn_tensor problem_blocks(const struct problem *problem)
{
    return (attn_tensor){NULL,
                         ATTN_BOOL,
                         4,
                         {problem->batch, problem->q_heads,
                          ceil_div(problem->q_rows, problem->block_size),
                          ceil_div(problem->kv_rows, problem->block_size)}};
}

attn_tensor problem_lse(const struct problem *problem)
{
    if (problem->q_starts)
        return (attn_tensor){NULL, ATTN_F32, 2, {problem->q_heads, problem->q_tokens}};
    return (attn_tensor){NULL, ATTN_F32, 3, {problem->batch, problem->q_heads, problem->q_rows}};
}

struct view problem_view_like_lse(const struct problem *problem, const attn_tensor *tensor)
{
    attn_tensor rows = problem_lse(problem);
    rows.data = tensor->data;
    rows.dtype = tensor->dtype;
    rows.shape[rows.rank++] = 1;
    struct view view = view_of(&rows, ATTN_BHLD);
    view.starts = problem->q_starts;
    return view;
}

void problem_free(struct problem *problem)
{
    free(problem->sequences);
    free(problem->q_starts);
    free(problem->kv_starts);
    free(problem->pages.entries);
}

/* The sum of clamp(i + offset, 0, most) for i from 0 to count - 1. */
static double ramp_sum(int64_t count, int64_t offset, int64_t most)
{
    int64_t first = clamp64(-offset, 0, count), end = clamp64(most - offset, first, count);
    double rising =
        end > first ? (double)(end - first) * ((double)(first + end - 1) / 2 + (double)offset) : 0;
    return rising + (double)(count - end) * (double)most;
}

double problem_mean_keys(const struct problem *problem, int64_t batch)
{
    const struct sequence *s = &problem->sequences[batch];
    return (ramp_sum(s->q_len, s->shift + problem->reach_right + 1, s->kv_len) -
            ramp_sum(s->q_len, s->shift - problem->reach_left, s->kv_len)) /
           (double)max64(s->q_len, 1);
}
