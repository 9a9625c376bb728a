/* The error in a logit is about |row / gains| |query * gains| times a constant of the format.
 *
 * A rotated row shares its bits among its channels. If queries are of one size in all of them, the
 * best gain is then the square root of a channel's size. That also does well where queries are
 * small in the large channels, and no harm where they are large. A latent is not rotated, and each
 * channel is also a value, so there a gain is the channel's whole size. */
#include "channel_gains.h"

#include <math.h>
#include <string.h>

enum { LEAST_PART_SAMPLES = 16 };

static const double WIDEST_RANGE = 0x1p28; /* of spreads, which every layout's gains can span */

/* Within 0.09 of log2(x), plus 1023. */
static double rough_log2(double x)
{
    int64_t bits;
    memcpy(&bits, &x, sizeof bits);
    return (double)(bits >> 32) * 0x1p-20;
}

/* The mean spread of the channels that are not far above the geometric mean, which a few large
 * ones hardly move. */
static double ordinary_spread(const double *spread, int count, double floor)
{
    double logs = 0, sum = 0;
    int taken = 0;
    for (int d = 0; d < count; d++)
        logs += rough_log2(spread[d] + floor);
    double bar = 32 * exp2(logs / count - 1023);
    for (int d = 0; d < count; d++) {
        sum += spread[d] <= bar ? spread[d] : 0;
        taken += spread[d] <= bar;
    }
    return sum / taken + floor;
}

bool channel_excess(double *excess, const double *spread, int samples, struct channels channels)
{
    int width = channels.layout->width, split = channels.split;
    /* How far a channel may stand out by chance, and the ordinary spread be misjudged. */
    double largest = 0, chance = (1 + 20 / sqrt(samples)) * (1 + 32.0 / width / samples);
    for (int d = 0; d < width; d++) {
        largest = spread[d] > largest ? spread[d] : largest;
        excess[d] = 1;
    }
    if (largest == 0 || width * samples < LEAST_PART_SAMPLES)
        return false;
    if (min64(split, width - split) * samples < LEAST_PART_SAMPLES)
        split = width;
    double floor = largest / WIDEST_RANGE, first = ordinary_spread(spread, split, floor),
           second = split < width ? ordinary_spread(spread + split, width - split, floor) : first,
           least = fmin(first, second);
    bool any = false;
    for (int d = 0; d < width; d++) {
        double ordinary = d < split ? first : second,
               own = spread[d] > chance * ordinary ? spread[d] : ordinary;
        if (own > 3 * least) {
            excess[d] = own / least;
            any = true;
        }
    }
    return any;
}

void gains_fit(float *factors, const double *excess, struct channels channels)
{
    const struct transform_layout *layout = channels.layout;
    for (int d = 0; d < layout->width; d++) {
        /* A gain that is too small costs every channel, and one that is too large only its own. */
        double exponent = (rough_log2(excess[d]) - 1023) / (layout->rotated ? 4 : 2) + 0.7;
        factors[d] = (float)(1 << clamp64((int)exponent, 0, (1 << layout->gain_bits) - 1));
    }
}

double gain_excess(float factor, struct channels channels)
{
    double square = (double)factor * factor;
    return channels.layout->rotated ? square * square : square;
}

double gains_noise(const float *factors, const double *spread, const double *excess,
                   struct channels channels)
{
    bool rotated = channels.layout->rotated;
    double row = 0, query = 0;
    for (int d = 0; d < channels.layout->width; d++) {
        double square = (double)factors[d] * factors[d], stored = spread[d] / square;
        /* Without a rotation, the scale follows the largest channels. */
        row += rotated ? stored : stored * stored * stored;
        query += rotated ? square : square / excess[d];
    }
    return (rotated ? row : cbrt(row)) * query;
}
