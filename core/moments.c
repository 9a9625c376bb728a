#include "moments.h"

#include <math.h>

void moments_add(struct moments *moments, const double *candidate, const double *reference,
                 int count)
{
    /* Sums are taken about the first pair, which keeps those of a constant side exactly zero. */
    struct moments row = {0};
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
    moments_merge(moments, &row);
}

void moments_merge(struct moments *into, const struct moments *other)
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

long double moments_energy(const struct moments *moments)
{
    return moments->yy + moments->count * moments->mean_y * moments->mean_y;
}

double moments_pcc(const struct moments *moments)
{
    /* An f64 reference that is constant in truth still wavers in its last few bits. */
    long double waver = 0x1p-96L * moments->count * moments->mean_y * moments->mean_y;
    if (moments->nonfinite || moments->xx <= 0 || moments->yy <= waver)
        return NAN;
    return fmax(-1, fmin(1, (double)(moments->xy / sqrtl(moments->xx * moments->yy))));
}

double moments_rel_l2(const struct moments *moments)
{
    if (moments->mismatched)
        return INFINITY;
    return moments->error == 0 ? 0 : (double)sqrtl(moments->error / moments_energy(moments));
}

double moments_max_abs(const struct moments *moments)
{
    return moments->mismatched ? INFINITY : moments->max_abs;
}
