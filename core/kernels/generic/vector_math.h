/* Exponentials, reductions and the arithmetic on scores that every kernel shares.
 * Include an instruction set's header first. */
#ifndef ATTN_VECTOR_MATH_H
#define ATTN_VECTOR_MATH_H

#define LOG2_E 1.44269504f

enum { COARSE_DEGREE = 2, FAST_DEGREE = 3, ACCURATE_DEGREE = 5, MAX_BATCH = 8 };

/* Turns each of `count` scores into exp(unit (score - max)). Subtracting first keeps that exact
 * however large the scores are. The chains advance together, since one alone is bound by latency.
 *
 * The polynomials are minimax for 2^x on [0, 1), and exactly 1 at 0. Their largest relative error
 * is 2.1e-3 at degree 2, 8.6e-5 at 3, 2.9e-6 at 4 and 8.3e-8 at 5. */
INLINE void vec_weights(vec scores[], int count, vec max, float unit, int degree)
{
    static const float coefficients[][6] = {
        [2] = {1, 0.665960f, 0.329933f},
        [3] = {1, 0.695116818f, 0.227644816f, 0.0770671964f},
        [4] = {1, 0.693044841f, 0.241280213f, 0.0522424467f, 0.0134267015f},
        [5] = {1, 0.693151295f, 0.240164444f, 0.0557999164f, 0.00901702698f, 0.00186713168f},
    };
    vec fractions[MAX_BATCH], sums[MAX_BATCH];
    UNROLL
    for (int i = 0; i < count; i++) {
        scores[i] = (scores[i] - max) * (unit * LOG2_E);
        fractions[i] = vec_exp2_split(&scores[i]);
        sums[i] = vec_splat(coefficients[degree][degree]);
    }
    UNROLL
    for (int power = degree - 1; power >= 0; power--) {
        UNROLL
        for (int i = 0; i < count; i++)
            sums[i] = vec_fma(sums[i], fractions[i], vec_splat(coefficients[degree][power]));
    }
    UNROLL
    for (int i = 0; i < count; i++)
        scores[i] = vec_exp2_join(sums[i], scores[i]);
}

/* What earlier weights are multiplied by when the maximum rises from `old`. */
INLINE vec vec_decay(vec old, vec max, float unit)
{
    vec_weights(&old, 1, max, unit, ACCURATE_DEGREE);
    return old;
}

/* tanh(x) = e / (e + 2) with e = exp(2x) - 1, which is computed without cancellation. */
INLINE vec vec_tanh(vec x)
{
    static const float coefficients[] = {0.693147182f,   0.240226492f,   0.0555035733f,
                                         0.00961823761f, 0.00133907364f, 0.000154035137f};
    vec t = vec_min(vec_splat(32), vec_max(vec_splat(-32), x * (2 * LOG2_E)));
    vec whole = t + 0x1.8p23f - 0x1.8p23f, fraction = t - whole, sum = vec_splat(coefficients[5]);
    UNROLL
    for (int i = 4; i >= 0; i--)
        sum = vec_fma(sum, fraction, vec_splat(coefficients[i]));
    vec power = vec_exp2_join(vec_splat(1), whole), e = vec_fma(sum * fraction, power, power - 1);
    return e / (e + 2);
}

INLINE vec vec_abs(vec x)
{
    return (vec)((uvec)x & 0x7fffffff);
}

/* The options of a step that apply to each score, held where stores cannot change them. */
struct adjustment {
    float scale, softcap;
    bool alibi;
};

INLINE struct adjustment adjustment_of(const struct step *step)
{
    return (struct adjustment){step->softcap ? step->scale / step->softcap : step->scale,
                               step->softcap, step->alibi};
}

/* From a dot product to a logit, but for the float mask. */
INLINE vec vec_adjust(struct adjustment by, vec score, vec slope, vec distance)
{
    score *= by.scale;
    if (by.softcap)
        score = vec_tanh(score) * by.softcap;
    return by.alibi ? vec_fma(-slope, vec_abs(distance), score) : score;
}

/* Exchanges lanes that lie `distance` apart: one shuffle, for a constant power of two. */
INLINE vec vec_exchange(vec x, int distance)
{
    vec to = x;
    UNROLL
    for (int lane = 0; lane < LANES; lane++)
        to[lane] = x[lane ^ distance];
    return to;
}

/* Each of these leaves its result in every lane. */
INLINE vec vec_largest(vec x)
{
    UNROLL
    for (int distance = LANES / 2; distance > 0; distance /= 2)
        x = vec_max(x, vec_exchange(x, distance));
    return x;
}

INLINE vec vec_total(vec x)
{
    UNROLL
    for (int distance = LANES / 2; distance > 0; distance /= 2)
        x += vec_exchange(x, distance);
    return x;
}

INLINE uvec lane_numbers(void)
{
    uvec numbers = {0};
    UNROLL
    for (uint32_t lane = 0; lane < LANES; lane++)
        numbers[lane] = lane;
    return numbers;
}

#endif
