/* Fits gains to the sizes of keys' channels, and predicts the noise that quantising then leaves.
 *
 * A `spread` is each channel's mean square, over some keys less their centre. */
#ifndef ATTN_CHANNEL_GAINS_H
#define ATTN_CHANNEL_GAINS_H

#include "core/kernels/key_transform.h"

/* A key's channels, of which the first `split` may differ in size from the rest as a whole. */
struct channels {
    const struct transform_layout *layout;
    int split;
};

/* Gives each channel's spread over that of the ordinary ones, where `samples` keys suffice to show
 * a difference, and else 1. False if all are 1. */
bool channel_excess(double *excess, const double *spread, int samples, struct channels channels);

/* The factors that suit that excess. */
void gains_fit(float *factors, const double *excess, struct channels channels);

/* The excess that these factors suit. */
double gain_excess(float factor, struct channels channels);

/* Proportional to the variance of a logit's error. */
double gains_noise(const float *factors, const double *spread, const double *excess,
                   struct channels channels);

#endif
