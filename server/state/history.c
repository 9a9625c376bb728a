#include "history.h"

enum { BINS = OCTAVES * BINS_PER_OCTAVE, LOWEST_OCTAVE = -34 }; /* from 6e-11 to 16384 */

static void observe(struct log_histogram *histogram, double value)
{
    value = isnan(value) ? INFINITY : value;
    double bin = (log2(value) - LOWEST_OCTAVE) * BINS_PER_OCTAVE;
    histogram->counts[(int)fmin(fmax(bin, 0), BINS - 1)]++;
    histogram->max = fmax(histogram->max, value);
}

/* The middle of the bin that holds the rank-th smallest value, counting from 1. */
static float value_of_rank(const struct log_histogram *histogram, int64_t rank)
{
    int bin = 0;
    while (bin < BINS - 1 && (rank -= histogram->counts[bin]) > 0)
        bin++;
    if (bin == 0)
        return 0;
    double middle = bin < BINS - 1 ? exp2((bin + 0.5) / BINS_PER_OCTAVE + LOWEST_OCTAVE) : INFINITY;
    return (float)fmin(middle, histogram->max);
}

static struct quantiles quantiles_of(const struct log_histogram *histogram, int64_t count)
{
    return (struct quantiles){value_of_rank(histogram, (count + 1) / 2),
                              value_of_rank(histogram, (99 * count + 99) / 100),
                              (float)histogram->max};
}

static struct interval *present_interval(struct history *history)
{
    return &history->ring[history->present % INTERVALS];
}

static void reduce(struct history *history)
{
    struct interval *present = present_interval(history);
    present->latency_s = quantiles_of(&history->latency_s, present->calls);
    present->rel_l2 = quantiles_of(&history->rel_l2, present->verified);
}

/* A time that was taken just before the lock counts towards the present interval. */
static void advance(struct history *history, int64_t number)
{
    if (number <= history->present)
        return;
    reduce(history);
    history->latency_s = history->rel_l2 = (struct log_histogram){0};
    history->present = number;
    *present_interval(history) = (struct interval){.number = number};
}

void history_add(struct history *history, int64_t at_ns, bool failed, const struct metrics *call,
                 double latency_s)
{
    advance(history, interval_at(at_ns));
    struct interval *present = present_interval(history);
    present->requests++;
    present->failures += failed;
    if (!call)
        return;
    present->calls++;
    present->tokens += call->tokens;
    present->flops += call->flops;
    observe(&history->latency_s, latency_s);
    if (call->verified) {
        present->verified++;
        observe(&history->rel_l2, call->accuracy.rel_l2);
    }
}

void history_read(struct history *history, int64_t at_ns, struct interval intervals[INTERVALS])
{
    advance(history, interval_at(at_ns));
    reduce(history);
    for (int i = 0; i < INTERVALS; i++) {
        int64_t number = interval_at(at_ns) - (INTERVALS - 1) + i;
        const struct interval *kept = &history->ring[(number + INTERVALS) % INTERVALS];
        intervals[i] = kept->number == number ? *kept : (struct interval){.number = number};
    }
}
