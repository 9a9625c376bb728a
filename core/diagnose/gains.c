#include "gains.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

struct basis {
    double units[MOST_RUNS][ATTN_MAX_HEAD_DIM]; /* zero for a run that adds nothing new */
    double upper[MOST_RUNS][MOST_RUNS];         /* each run in terms of those */
    double rest[ATTN_MAX_HEAD_DIM];             /* of the candidate */
};

bool key_sums_init(struct key_sums *sums, struct trial *trial, const struct flaws *flaws)
{
    enum { MOST_LIFT = 12 }; /* of a hidden logit, or it would drown the sums after it */
    struct row_replay *replay = &trial->replay;
    const struct problem *problem = replay->problem;
    size_t places = (size_t)replay->count + 1, width = (size_t)problem->value_dim;
    *sums = (struct key_sums){replay->count,
                              problem->value_dim,
                              {replay->count, 0},
                              1,
                              calloc(places * (width + 1), sizeof(double)),
                              .candidate = trial->candidate,
                              .basis = worker_scratch(trial->worker, sizeof(struct basis))};
    if (!sums->outputs)
        return false;
    sums->weights = sums->outputs + places * width;

    trial_replay(trial, ATTN_STAGE_SCORES, flaws);
    double lse = INFINITY, most = 0;
    for (int64_t j = 0; j < replay->count; j++) {
        if (replay->logits[j] != -INFINITY)
            sums->seen = (struct span){min64(sums->seen.first, j), j + 1};
        if (replay->probs[j] > most)
            lse = replay->logits[j] - log(most = replay->probs[j]);
        sums->idle -= replay->probs[j];
    }
    struct flaws unbounded = *flaws;
    unbounded.causal_ignored = unbounded.lengths_ignored = true;
    unbounded.left = UNLIMITED;
    stage_scores(replay, &unbounded);
    for (size_t j = 0; j + 1 < places; j++) {
        double weight = exp(replay->logits[j] - lse), *next = sums->outputs + (j + 1) * width;
        weight = weight < exp(MOST_LIFT) ? weight : 0;
        sums->weights[j + 1] = sums->weights[j] + weight;
        for (size_t d = 0; d < width; d++) {
            double term = weight * replay->values[j * width + d];
            next[d] = (next - width)[d] + (isfinite(term) ? term : 0);
        }
    }
    return true;
}

void key_sums_free(struct key_sums *sums)
{
    free(sums->outputs);
}

double gains_leave_by_chance(const struct key_sums *sums, const struct gains *gains)
{
    double all = 0, absorbed = 0;
    for (int r = 0; r < gains->runs; r++) {
        double squares = 0, fourths = 0;
        for (int64_t j = gains->edges[r]; j < gains->edges[r + 1]; j++) {
            double square = squared(sums->weights[j + 1] - sums->weights[j]);
            squares += square;
            fourths += squared(square);
        }
        all += squares;
        absorbed += squares > 0 ? fourths / squares : 0;
    }
    return all > 0 ? 1 - absorbed / all : 0;
}

static double dot(const double *a, const double *b, int count)
{
    double sums[4] = {0};
    int d = 0;
    for (; d + 4 <= count; d += 4)
        for (int i = 0; i < 4; i++)
            sums[i] += a[d + i] * b[d + i];
    for (; d < count; d++)
        sums[0] += a[d] * b[d];
    return sums[0] + sums[1] + sums[2] + sums[3];
}

double run_output(const struct key_sums *sums, int64_t first, int64_t end, double *output)
{
    for (int d = 0; d < sums->width; d++)
        output[d] = sums->outputs[end * sums->width + d] - sums->outputs[first * sums->width + d];
    return dot(output, output, sums->width);
}

/* Takes a unit vector's part out of `vector`, and gives that part's size. */
static double take_out(double *vector, const double *unit, int count)
{
    double part = dot(vector, unit, count);
    for (int d = 0; d < count; d++)
        vector[d] -= part * unit[d];
    return part;
}

/* Least squares, by Gram-Schmidt. */
static void solve(const struct key_sums *sums, struct gains *gains, struct basis *basis)
{
    double(*upper)[MOST_RUNS] = basis->upper;
    int width = sums->width;
    memcpy(basis->rest, sums->candidate, sizeof *basis->rest * (size_t)width);
    for (int r = 0; r < gains->runs; r++) {
        double *unit = basis->units[r];
        double before = run_output(sums, gains->edges[r], gains->edges[r + 1], unit);
        for (int i = 0; i < r; i++)
            upper[i][r] = take_out(unit, basis->units[i], width);
        double size = dot(unit, unit, width);
        upper[r][r] = size > 1e-18 * before ? sqrt(size) : INFINITY;
        for (int d = 0; d < width; d++)
            unit[d] /= upper[r][r];
        gains->of[r] = take_out(basis->rest, unit, width);
    }
    for (int r = gains->runs - 1; r >= 0; r--) {
        for (int i = r + 1; i < gains->runs; i++)
            gains->of[r] -= upper[r][i] * gains->of[i];
        gains->of[r] /= upper[r][r];
    }
    gains->left = dot(basis->rest, basis->rest, width);
}

void gains_on_grid(const struct key_sums *sums, struct span keys, int64_t tile, struct gains *gains)
{
    *gains = (struct gains){.edges = {keys.first}};
    for (int64_t edge = keys.first; edge < keys.end; gains->edges[++gains->runs] = edge)
        edge = gains->runs == MOST_RUNS - 1 ? keys.end : min64((edge / tile + 1) * tile, keys.end);
    solve(sums, gains, sums->basis);
}

void gains_add_edge(const struct key_sums *sums, struct gains *gains)
{
    struct basis *basis = sums->basis;
    solve(sums, gains, basis);
    int64_t best = gains->edges[0];
    double most = 0, vector[ATTN_MAX_HEAD_DIM];
    for (int64_t j = 0; j <= sums->keys; j++) {
        double size = run_output(sums, gains->edges[0], j, vector), fresh = size;
        for (int r = 0; r < gains->runs; r++)
            fresh -= squared(dot(vector, basis->units[r], sums->width));
        double removed = squared(dot(vector, basis->rest, sums->width)) / fresh;
        if (fresh > 1e-12 * size && removed > most) {
            most = removed;
            best = j;
        }
    }
    int place = ++gains->runs;
    for (; place > 0 && gains->edges[place - 1] > best; place--)
        gains->edges[place] = gains->edges[place - 1];
    gains->edges[place] = best;
    solve(sums, gains, basis);
}

void gains_settle(const struct key_sums *sums, double slack, struct gains *gains)
{
    for (int edge = 0, still = 0, tries = 0; still <= gains->runs && tries < 4 * (gains->runs + 1);
         edge = (edge + 1) % (gains->runs + 1), tries++) {
        struct gains moved = *gains;
        for (int i = edge; i < moved.runs; i++)
            moved.edges[i] = moved.edges[i + 1];
        moved.runs--;
        gains_add_edge(sums, &moved);
        bool better = moved.left < gains->left - slack;
        still = better ? 1 : still + 1;
        *gains = better ? moved : *gains;
    }
}

void gains_snap(const struct key_sums *sums, double slack, struct gains *gains)
{
    for (int edge = 0; edge <= gains->runs; edge++) {
        int64_t at = gains->edges[edge];
        const int64_t places[] = {sums->seen.first, sums->seen.end, (at + 32) / 64 * 64,
                                  (at + 8) / 16 * 16};
        int64_t low = edge ? gains->edges[edge - 1] + 1 : 0,
                high = edge < gains->runs ? gains->edges[edge + 1] - 1 : sums->keys;
        for (size_t i = 0; i < COUNT(places) && places[i] != at; i++) {
            if (places[i] < low || places[i] > high)
                continue;
            struct gains moved = *gains;
            moved.edges[edge] = places[i];
            solve(sums, &moved, sums->basis);
            if (moved.left <= gains->left + slack) {
                *gains = moved;
                break;
            }
        }
    }
}
