/* The real scheduler cuts the problem. Each task then goes to the thread that is free first, and
 * costs one unit for each step of a query tile against a key tile. Memory is taken to keep up. */
#include "scaling.h"

#include "core/attend/schedule.h"
#include "core/problem/validation.h"
#include "core/runtime/cpu.h"

#include <err.h>
#include <math.h>
#include <stdio.h>

/* Packing a tile's queries and writing its output cost about as much as this many steps. */
static const double TILE_STEPS = 2;

static double task_cost(const struct problem *problem, const struct panel *panel)
{
    double steps = 0;
    for (int r = 0; r < panel->rows; r += panel->item->kernel->tile_rows) {
        int last = (int)min64(r + panel->item->kernel->tile_rows, panel->rows) - 1;
        struct span keys = problem_union(problem, panel->batches[r], panel->ids[r].index,
                                         panel->ids[last].index + 1);
        int64_t seen =
            min64(keys.end, panel->item->keys.end) - max64(keys.first, panel->item->keys.first);
        steps += TILE_STEPS + (double)ceil_div(max64(seen, 0), KEY_TILE);
    }
    return steps;
}

/* Returns the time until the last thread is done. */
static double simulate(const struct problem *problem, int threads, int64_t *tasks)
{
    static struct panel panel;
    struct backend backend;
    struct schedule schedule;
    double busy[ATTN_MAX_THREADS] = {0}, end = 0;
    if (!backend_find(cpu_probe(), "auto", &backend) ||
        schedule_init(&schedule, problem, &backend, threads) != ATTN_OK)
        errx(1, "out of memory");
    for (int64_t task = 0; task < schedule.item_count; task++) {
        int first_free = 0;
        for (int i = 0; i < threads; i++)
            first_free = busy[i] < busy[first_free] ? i : first_free;
        schedule_panel(&schedule, task, &panel);
        end = fmax(end, busy[first_free] += task_cost(problem, &panel));
    }
    *tasks = schedule.item_count;
    schedule_free(&schedule);
    return end;
}

void scaling_print(const char *name, const struct shape *shape)
{
    static char unread;
    struct request request = {
        .q = {&unread, ATTN_F32, 4, {shape->batch, shape->q_heads, shape->q_len, shape->head_dim}},
        .k = {&unread,
              ATTN_F32,
              4,
              {shape->batch, shape->kv_heads, shape->kv_len, shape->head_dim}},
        .options = options_default()};
    request.v = request.k;
    request.options.causal = shape->causal;
    struct problem problem;
    attn_error error;
    if (problem_begin(&problem, &request, NULL, &error) != ATTN_OK ||
        problem_complete(&problem, &request, &(attn_outputs){0}, &error) != ATTN_OK)
        errx(1, "%s", error.message);
    int64_t tasks;
    double alone = simulate(&problem, 1, &tasks);
    for (int threads = 64; threads <= 192; threads += 128) {
        double speed = alone / simulate(&problem, threads, &tasks);
        printf("simulated/%-18s %3d threads: %5lld tasks, %5.1f times one thread (%.0f%%)\n", name,
               threads, (long long)tasks, speed, 100 * speed / threads);
    }
    problem_free(&problem);
}
