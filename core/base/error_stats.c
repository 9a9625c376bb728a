#include "error_stats.h"

#include <math.h>

void error_stats_add(struct error_stats *stats, const double *candidate, const double *reference,
                     int count)
{
    /* Sums are taken about the first pair, which keeps those of a constant side exactly zero. */
    struct error_stats row = {0};
    long double x0 = 0, y0 = 0, sum_x = 0, sum_y = 0;
    for (int i = 0; i < count; i++) {
        double x = candidate[i], y = reference[i];
        if (!isfinite(x) || !isfinite(y)) {
            row.nonfinite++;
            row.candidate_nonfinite += !isfinite(x);
            row.mismatched += x != y && !(isnan(x) && isnan(y));
            continue;
        }
        if (row.count++ == 0) {
            x0 = x;
            y0 = y;
        }
        long double dx = x - x0, dy = y - y0, difference = (long double)x - y;
        sum_x += dx;
        sum_y += dy;
        row.xx += dx * dx;
        row.yy += dy * dy;
        row.xy += dx * dy;
        row.error += difference * difference;
        row.max_abs = fabs(x - y) > row.max_abs ? fabs(x - y) : row.max_abs;
    }
    if (row.count) {
        row.mean_x = x0 + sum_x / row.count;
        row.mean_y = y0 + sum_y / row.count;
        row.xx -= sum_x * sum_x / row.count;
        row.yy -= sum_y * sum_y / row.count;
        row.xy -= sum_x * sum_y / row.count;
    }
    error_stats_merge(stats, &row);
}

void error_stats_merge(struct error_stats *into, const struct error_stats *other)
{
    into->nonfinite += other->nonfinite;
    into->candidate_nonfinite += other->candidate_nonfinite;
    into->mismatched += other->mismatched;
    if (other->count == 0)
        return;
    long double share = (long double)other->count / (into->count + other->count);
    long double weight = share * into->count;
    long double dx = other->mean_x - into->mean_x, dy = other->mean_y - into->mean_y;
    into->count += other->count;
    into->mean_x += dx * share;
    into->mean_y += dy * share;
    into->xx += other->xx + dx * dx * weight;
    into->yy += other->yy + dy * dy * weight;
    into->xy += other->xy + dx * dy * weight;
    into->error += other->error;
    into->max_abs = fmax(into->max_abs, other->max_abs);
}

long double error_stats_energy(const struct error_stats *stats)
{
    return stats->yy + stats->count * stats->mean_y * stats->mean_y;
}

double error_stats_pcc(const struct error_stats *stats)
{
    /* An f64 reference that is constant in truth still wavers in its last few bits. */
    long double waver = 0x1p-96L * stats->count * stats->mean_y * stats->mean_y;
    if (stats->nonfinite || stats->xx <= 0 || stats->yy <= waver)
        return NAN;
    return fmax(-1, fmin(1, (double)(stats->xy / sqrtl(stats->xx * stats->yy))));
}

double error_stats_rel_l2(const struct error_stats *stats)
{
    if (stats->mismatched)
        return INFINITY;
    return stats->error == 0 ? 0 : (double)sqrtl(stats->error / error_stats_energy(stats));
}

double error_stats_max_abs(const struct error_stats *stats)
{
    return stats->mismatched ? INFINITY : stats->max_abs;
}
