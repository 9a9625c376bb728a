#include "localise.h"

#include "gains.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

struct list_text {
    char text[64];
};

/* Says which are hit, as "all", "3", "0 to 63, 128 to 191" or "63 + 64 n". */
static struct list_text list_hits(const bool *hit, int64_t count)
{
    enum { MOST_RUNS_NAMED = 3 };
    struct list_text out = {"all"};
    int64_t first = -1, last = 0, hits = 0, period = 0, runs = 0;
    bool regular = true;
    for (int64_t i = 0; i < count; i++) {
        if (!hit[i])
            continue;
        regular &= hits < 2 || i - last == period;
        period = i - last;
        first = hits++ ? first : i;
        last = i;
    }
    if (hits == count)
        return out;
    if (regular && hits > 2 && period > 1 && last + period >= count) {
        snprintf(out.text, sizeof out.text, "%" PRId64 " + %" PRId64 " n", first, period);
        return out;
    }
    FILE *text = fmemopen(out.text, sizeof out.text - 1, "w");
    for (int64_t i = 0, end; text && i < count && runs <= MOST_RUNS_NAMED; i = end + 1) {
        for (end = i; end < count && hit[end];)
            end++;
        if (end > i && runs++ == MOST_RUNS_NAMED)
            fprintf(text, " and more up to %" PRId64, last);
        else if (end > i)
            fprintf(text, end > i + 1 ? "%s%" PRId64 " to %" PRId64 : "%s%" PRId64,
                    runs > 1 ? ", " : "", i, end - 1);
    }
    if (text)
        fclose(text);
    return out;
}

/* Also marks the channels that are wrong within the wrong rows. */
static void view_channels(const struct run *run, const struct survey *survey, double floor,
                          struct analysis *analysis, struct error_pattern *pattern, bool *hit)
{
    int width = analysis->channels = run->problem->value_dim;
    double errors[ATTN_MAX_HEAD_DIM] = {0}, energies[ATTN_MAX_HEAD_DIM] = {0},
           within[ATTN_MAX_HEAD_DIM] = {0}, candidate[ATTN_MAX_HEAD_DIM], wrong_energy = 0,
           sum_gap = 0, square_gap = 0;
    for (const struct row_report *row = survey->rows; row < survey->rows + survey->count; row++) {
        const float *right = survey->outputs + row->number * width;
        bool wrong = row_is_wrong(row, floor);
        survey_candidate(run, row, candidate);
        for (int d = 0; d < width; d++) {
            double error = squared(candidate[d] - right[d]);
            error = !isfinite(right[d]) ? 0 : isnan(error) ? INFINITY : error;
            errors[d] += error;
            sum_gap += wrong ? candidate[d] - right[d] : 0;
            square_gap += wrong ? squared(candidate[d]) - squared(right[d]) : 0;
            within[d] += wrong ? error : 0;
            energies[d] += isfinite(right[d]) ? squared(right[d]) : 0;
        }
        wrong_energy += wrong ? row->energy : 0;
    }
    double noise = FLOOR_FACTOR * fmax(floor, 0x1p-24);
    pattern->shuffled =
        fabs(sum_gap) < 2 * noise * sqrt(wrong_energy) && fabs(square_gap) < noise * wrong_energy;
    for (int d = 0; d < width; d++) {
        analysis->channel_errors[d] = errors[d] ? (float)sqrt(errors[d] / energies[d]) : 0;
        hit[d] = within[d] > squared(noise) * wrong_energy / width;
    }
}

/* The normal equations for one gain for each bin of keys, from each wrong probe. */
struct key_view {
    int64_t keys_per_bin;
    double products[MOST_PROBES][KEY_BINS][KEY_BINS + 1];
};

static bool add_row_to_key_view(void *context, struct trial *trial)
{
    struct key_view *view = context;
    struct key_sums sums;
    bool made = key_sums_init(&sums, trial, &(struct flaws){0});
    double(*bins)[ATTN_MAX_HEAD_DIM] = worker_scratch(trial->worker, (KEY_BINS + 1) * sizeof *bins);
    for (int64_t b = 0; made && b < KEY_BINS; b++) {
        int64_t first = min64(max64(b * view->keys_per_bin, sums.seen.first), sums.seen.end);
        run_output(&sums, first, clamp64((b + 1) * view->keys_per_bin, first, sums.seen.end),
                   bins[b]);
    }
    for (int d = 0; d < sums.width; d++)
        bins[KEY_BINS][d] = trial->candidate[d] - trial->replay.output[d];
    for (int a = 0; made && a < KEY_BINS; a++)
        for (int b = 0; b <= KEY_BINS; b++)
            for (int d = 0; d < sums.width; d++)
                view->products[trial->number][a][b] +=
                    bins[a][d] * bins[b][d] / trial->probe->row.energy;
    key_sums_free(&sums);
    return made;
}

static attn_status view_keys(const struct probing *probing, double floor, struct analysis *analysis)
{
    enum { MOST_ROWS = 12, SWEEPS = 200 };
    struct key_view *view = calloc(1, sizeof *view);
    if (!view)
        return ATTN_NO_MEMORY;
    for (view->keys_per_bin = 1; view->keys_per_bin * KEY_BINS < probing->run->problem->kv_rows;)
        view->keys_per_bin *= 2;
    uint64_t set = 0;
    for (int i = probing->count - 1; i >= 0 && __builtin_popcountll(set) < MOST_ROWS; i--) {
        const struct row_report *row = &probing->probes[i].row;
        set |= (uint64_t)(row_is_wrong(row, floor) && isfinite(row->error) && row->energy > 0) << i;
    }
    attn_status status = probing_visit(probing, set, 2, add_row_to_key_view, view);
    double(*total)[KEY_BINS + 1] = view->products[0], excess[KEY_BINS] = {0};
    for (int i = 1; i < probing->count; i++)
        for (int a = 0; a < KEY_BINS; a++)
            for (int b = 0; b <= KEY_BINS; b++)
                total[a][b] += view->products[i][a][b];
    for (int step = 0; step < SWEEPS * KEY_BINS; step++) { /* Gauss-Seidel */
        int a = step % KEY_BINS;
        double rest = total[a][KEY_BINS];
        for (int b = 0; b < KEY_BINS; b++)
            rest -= total[a][b] * excess[b];
        excess[a] += total[a][a] > 1e-9 ? rest / total[a][a] : 0;
        analysis->key_gains[a] = total[a][a] > 1e-9 ? (float)(1 + excess[a]) : NAN;
    }
    analysis->keys_per_bin = view->keys_per_bin;
    free(view);
    return status;
}

attn_status localise_error(const struct probing *probing, const struct survey *survey, double floor,
                           struct analysis *analysis, struct error_pattern *pattern)
{
    const struct problem *problem = probing->run->problem;
    int width = problem->value_dim;
    bool *batches =
        calloc((size_t)(problem->batch + problem->q_heads + problem->q_rows + width), 1);
    if (!batches)
        return ATTN_NO_MEMORY;
    bool *heads = batches + problem->batch, *rows = heads + problem->q_heads,
         *channels = rows + problem->q_rows;
    *pattern = (struct error_pattern){0};
    for (const struct row_report *row = survey->rows; row < survey->rows + survey->count; row++) {
        if (!row_is_wrong(row, floor))
            continue;
        batches[row->batch] = heads[row->id.head] = rows[row->id.index] = true;
        pattern->rows++;
        pattern->nonfinite += isinf(row->error) != 0;
        pattern->zero += row->zero;
    }
    view_channels(probing->run, survey, floor, analysis, pattern, channels);
    for (int d = 0; d < width; d++)
        pattern->channels += channels[d];
    memcpy(pattern->channel_list, list_hits(channels, width).text, sizeof pattern->channel_list);
    if (pattern->rows)
        snprintf(analysis->where, sizeof analysis->where,
                 "%" PRId64 " of %" PRId64
                 " rows are wrong. Sequences: %s. Heads: %s. Positions: %s. "
                 "Channels: %s.",
                 pattern->rows, survey->count, list_hits(batches, problem->batch).text,
                 list_hits(heads, problem->q_heads).text, list_hits(rows, problem->q_rows).text,
                 pattern->channels ? pattern->channel_list : "all");
    free(batches);
    return view_keys(probing, floor, analysis);
}
