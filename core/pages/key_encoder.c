/* A page starts with the mean and the gains of the page before it, if they are worth having, and
 * keeps that page's own while they serve. Keys can also change within a page: at the start, behind
 * a sink, or where padding ends. A key that then fits badly gets new gains if the keys before it
 * explain it, and else becomes a centre itself, so that even the first of its kind is accurate. */
#include "key_encoder.h"

#include <math.h>
#include <string.h>

enum { SAMPLES = 32, LEAST_SAMPLES = 4 }; /* earlier keys that a choice looks at */

/* These are ratios of squares. */
static const double SAME_CENTRE = 1.06, SAME_GAINS = 1.5; /* the noise that keeping them may cost */
static const double MISFIT = 4;         /* the saving for which a page changes midway */
static const double STRANGER = 32;      /* a key this much further off is padding, or a sink */
static const double ROUNDING = 0x1p-16; /* what a key's own centre, in bf16, may leave of it */
/* What gains may add to a key's error. A latent's small channels lose all without them. */
static const double MOST_HARM = 2, MOST_LATENT_HARM = 16;
/* With a mean square above this, the noise in a lone key's logit shows in the output. */
static const double LONG_KEY = 16;

static int width_of(const struct key_encoder *encoder)
{
    return encoder->channels.layout->width;
}

static const float ZEROS[ATTN_MAX_HEAD_DIM];

/* The squared distance. `factors` may be NULL. The sums go in parts, so that they vectorise. */
static double distance(const float *a, const float *b, const float *factors, int width)
{
    double parts[4] = {0};
    for (int d = 0; d < width; d++) {
        double difference = (double)a[d] - b[d];
        if (factors)
            difference /= factors[d];
        parts[d % 4] += difference * difference;
    }
    return (parts[0] + parts[1]) + (parts[2] + parts[3]);
}

static const float *present_factors(const struct key_encoder *encoder)
{
    return encoder->gains_count ? encoder->factors : NULL;
}

static const float *centre_channels(const struct key_encoder *encoder, int number)
{
    return number == NONE ? ZEROS : encoder->centres[number];
}

static void to_channels(const struct key_encoder *encoder, float *row)
{
    if (encoder->channels.layout->rotated)
        unrotate(row, width_of(encoder));
}

static void load_centre(const struct key_encoder *encoder, float *to, const uint16_t *centre)
{
    encoder->ops->to_f32(to, (const char *)centre, ATTN_BF16, width_of(encoder));
    to_channels(encoder, to);
}

/* ---- Adding to the page ---- */

static void add_centre(struct key_encoder *encoder, const uint16_t *centre)
{
    int number = encoder->centre_count++;
    memcpy(centre_at(encoder->page.transforms, number), centre,
           centre_bytes(encoder->channels.layout));
    load_centre(encoder, encoder->centres[number], centre);
}

/* False if bf16 cannot hold it. */
static bool round_centre(const struct key_encoder *encoder, uint16_t *centre, const float *rotated)
{
    memset(centre, 0, centre_bytes(encoder->channels.layout));
    return encoder->ops->store((char *)centre, ATTN_BF16, rotated, 1, width_of(encoder));
}

static void add_gains(struct key_encoder *encoder, const float *factors)
{
    gains_pack(gains_at(encoder->page.transforms, encoder->gains_count++), factors,
               encoder->channels.layout);
    memcpy(encoder->factors, factors, sizeof *factors * (size_t)width_of(encoder));
}

void transforms_truncate(void *transforms, const struct transform_layout *layout, int tokens)
{
    int count = layout->centres + layout->gains;
    char *set = transforms, *transform = set + (size_t)count * sizeof(uint64_t);
    for (int i = 0; i < count; i++, set += sizeof(uint64_t)) {
        size_t bytes = i < layout->centres ? centre_bytes(layout) : gains_bytes(layout);
        uint64_t keys;
        memcpy(&keys, set, sizeof keys);
        /* A single centre comes with the page's first key, whichever use it. So does one that no
         * key ever used, which is from an export. */
        if (layout->gains && keys && !(keys & low_bits(tokens)))
            memset(transform, 0, bytes);
        keys &= low_bits(tokens);
        memcpy(set, &keys, sizeof keys);
        transform += bytes;
    }
}

static int sets_in_use(const uint64_t sets[], int count)
{
    while (count && !sets[count - 1])
        count--;
    return count;
}

void key_encoder_open(struct key_encoder *encoder, const struct page_layout *layout,
                      const struct row_ops *ops, struct rows page)
{
    const struct transform_layout *shape = &layout->transform_layout;
    struct key_transforms transforms = page.transforms;
    if (page.count)
        transforms_truncate(transforms.keys, shape, page.count);
    else
        memset(transforms.keys, 0, transforms_bytes(shape));
    encoder->ops = ops;
    encoder->channels = (struct channels){shape, layout->width[shape->of_values ? VALUES : KEYS]};
    encoder->least_saving = layout->format->least_saving;
    encoder->page = page;
    encoder->explained = false;
    encoder->centre_count = sets_in_use(transforms.keys, shape->centres);
    encoder->gains_count = sets_in_use(keys_with_gains(transforms), shape->gains);
    for (int i = 0; i < encoder->centre_count; i++)
        load_centre(encoder, encoder->centres[i], centre_at(transforms, i));
    gains_unpack(encoder->factors, gains_at(transforms, encoder->gains_count - 1), shape);
}

/* ---- Earlier keys ---- */

struct history {
    int count;
    double mean[ATTN_MAX_HEAD_DIM], variance[ATTN_MAX_HEAD_DIM];
};

/* Of the keys in `rows` that are within `reach` of this one. A channel that drifts will be further
 * from its mean on the next page, so that counts as variance. */
static void recall(const struct key_encoder *encoder, const struct rows *rows, const float *key,
                   double reach, struct history *history)
{
    _Alignas(CACHE_LINE) float row[ATTN_MAX_HEAD_DIM];
    double sums[2][ATTN_MAX_HEAD_DIM], *squares = history->variance;
    int width = width_of(encoder), counts[2] = {0};
    for (int d = 0; d < width; d++)
        sums[0][d] = sums[1][d] = squares[d] = 0;
    for (int j = rows->count - 1; j >= 0; j -= (int)ceil_div(rows->count, SAMPLES)) {
        encoder->ops->decode(row, rows, j);
        to_channels(encoder, row);
        if (!(distance(row, key, NULL, width) <= reach))
            continue;
        int half = 2 * j >= rows->count;
        counts[half]++;
        for (int d = 0; d < width; d++) {
            double difference = (double)row[d] - key[d];
            sums[half][d] += difference;
            squares[d] += difference * difference;
        }
    }
    int count = history->count = counts[0] + counts[1];
    bool halved = min64(counts[0], counts[1]) >= SAMPLES / 4;
    double floor = ROUNDING / 16 * distance(key, ZEROS, NULL, width) / width;
    for (int d = 0; count && d < width; d++) {
        double mean = (sums[0][d] + sums[1][d]) / count,
               variance = squares[d] / count - mean * mean,
               drift = halved ? sums[1][d] / counts[1] - sums[0][d] / counts[0] : 0;
        history->mean[d] = key[d] + mean;
        history->variance[d] = (variance > floor ? variance : floor) +
                               (drift * drift > 2 * variance ? 4 * drift * drift : 0);
    }
}

static void spread_about(const struct key_encoder *encoder, const struct history *history,
                         const float *centre, double *spread)
{
    for (int d = 0; d < width_of(encoder); d++) {
        // NOLINTNEXTLINE(clang-analyzer-core.Undefined*): callers check that there are samples
        double bias = history->mean[d] - centre[d];
        spread[d] = history->variance[d] + bias * bias;
    }
}

/* How far off a key of the same kind as this one may lie. */
static double reach_of(const struct key_encoder *encoder, struct arriving_key key,
                       struct key_transforms page)
{
    _Alignas(CACHE_LINE) float centre[ATTN_MAX_HEAD_DIM];
    int width = width_of(encoder);
    double length = distance(key.rotated, ZEROS, NULL, width), nearest = length;
    for (int i = 0; i < sets_in_use(page.keys, page.layout->centres); i++) {
        encoder->ops->to_f32(centre, (const char *)centre_at(page, i), ATTN_BF16, width);
        nearest = fmin(nearest, distance(key.rotated, centre, NULL, width));
    }
    return isfinite(length) ? STRANGER * (nearest + ROUNDING * length) : -1;
}

/* ---- The start of a page ---- */

static double noise_about(const struct key_encoder *encoder, const struct history *history,
                          const float *centre, const float *factors, const double *excess)
{
    double spread[ATTN_MAX_HEAD_DIM];
    spread_about(encoder, history, centre, spread);
    return gains_noise(factors, spread, excess, encoder->channels);
}

/* Takes no centre, the old one, or the history's mean. Each is judged under the gains that the mean
 * would get. */
static void follow_centre(struct key_encoder *encoder, const struct history *history,
                          const uint16_t *old)
{
    _Alignas(CACHE_LINE) float centre[ATTN_MAX_HEAD_DIM], factors[ATTN_MAX_HEAD_DIM];
    uint16_t rounded[ATTN_MAX_HEAD_DIM];
    double excess[ATTN_MAX_HEAD_DIM];
    int width = width_of(encoder);
    channel_excess(excess, history->variance, history->count, encoder->channels);
    gains_fit(factors, excess, encoder->channels);
    /* A mean fits its own samples better than it will fit the next keys. */
    double best = gains_noise(factors, history->variance, excess, encoder->channels) *
                  (history->count + 1) / (history->count - 1);
    double chance = 1 + 8.0 / width; /* a few channels give a rough measure */
    if (noise_about(encoder, history, ZEROS, factors, excess) <=
        best * (old ? SAME_CENTRE : 1 + (encoder->least_saving - 1) * chance))
        return;
    if (old)
        load_centre(encoder, centre, old);
    if (old && noise_about(encoder, history, centre, factors, excess) <= best * SAME_CENTRE) {
        add_centre(encoder, old);
        return;
    }
    for (int d = 0; d < width; d++)
        centre[d] = (float)history->mean[d];
    if (encoder->channels.layout->rotated)
        rotate(centre, width);
    if (round_centre(encoder, rounded, centre))
        add_centre(encoder, rounded);
}

/* Takes no gains, the old ones, or the history's own. */
static void follow_gains(struct key_encoder *encoder, const struct history *history,
                         const uint32_t *old)
{
    float fitted[ATTN_MAX_HEAD_DIM], kept[ATTN_MAX_HEAD_DIM];
    double spread[ATTN_MAX_HEAD_DIM], excess[ATTN_MAX_HEAD_DIM];
    struct channels channels = encoder->channels;
    spread_about(encoder, history, centre_channels(encoder, encoder->centre_count - 1), spread);
    if (!channel_excess(excess, spread, history->count, channels))
        return;
    gains_fit(fitted, excess, channels);
    gains_unpack(kept, old, channels.layout);
    double best = gains_noise(fitted, spread, excess, channels);
    /* Real queries are often large where keys are, and a rotated key then gains nothing. */
    if (gains_noise(encoder->factors, spread, excess, channels) <=
        best * (old                        ? SAME_GAINS
                : channels.layout->rotated ? MISFIT
                                           : SAME_GAINS))
        return;
    add_gains(encoder, old && gains_noise(kept, spread, excess, channels) <= best * SAME_GAINS
                           ? kept
                           : fitted);
}

void key_encoder_follow(struct key_encoder *encoder, const struct rows *before,
                        struct arriving_key key)
{
    struct key_transforms old = before->transforms;
    struct history history;
    recall(encoder, before, key.channels, reach_of(encoder, key, old), &history);
    if (history.count < LEAST_SAMPLES) { /* the key is a stray, or the first of a new kind */
        if (centre_of(old, KEY_TILE - 1))
            add_centre(encoder, centre_of(old, KEY_TILE - 1));
        gains_unpack(encoder->factors, gains_of(old, KEY_TILE - 1), old.layout);
        if (gains_of(old, KEY_TILE - 1))
            gains_pack(gains_at(encoder->page.transforms, encoder->gains_count++), encoder->factors,
                       old.layout);
        return;
    }
    follow_centre(encoder, &history, centre_of(old, KEY_TILE - 1));
    follow_gains(encoder, &history, gains_of(old, KEY_TILE - 1));
    double deviations = 0;
    for (int d = 0; d < width_of(encoder); d++) {
        double deviation = key.channels[d] - history.mean[d];
        deviations += deviation * deviation / history.variance[d];
    }
    encoder->explained = deviations <= MISFIT * width_of(encoder);
}

/* ---- Within a page ---- */

/* Each centre of a latent costs its page a step, so there a key prefers that of its neighbour. */
static int nearest_centre(const struct key_encoder *encoder, const float *key, double *length)
{
    struct key_transforms page = encoder->page.transforms;
    int slot = encoder->page.count, nearest = NONE;
    int usual =
        slot ? set_of(page.keys, encoder->centre_count, slot - 1) : encoder->centre_count - 1;
    double least = INFINITY;
    for (int i = NONE; i < encoder->centre_count; i++) {
        double own = distance(key, centre_channels(encoder, i), present_factors(encoder),
                              width_of(encoder)),
               cost = i == usual && (page.layout->of_values || !slot) ? own / 2 : own;
        if (i == NONE || cost < least) {
            least = cost;
            nearest = i;
            *length = own;
        }
    }
    return nearest;
}

/* How many times less noise the key would have under gains of its own than under these. */
static double misfit(const struct key_encoder *encoder, const float *key, const float *centre,
                     const float *factors, float *fitted)
{
    double spread[ATTN_MAX_HEAD_DIM], excess[ATTN_MAX_HEAD_DIM];
    struct channels channels = encoder->channels;
    int width = width_of(encoder);
    if (width < 2)
        return 1;
    for (int d = 0; d < width; d++) {
        double rest = (double)key[d] - centre[d];
        spread[d] = rest * rest / (factors[d] > 1 ? gain_excess(factors[d], channels) : 1);
    }
    if (!channel_excess(excess, spread, 1, channels))
        return 1;
    double least = INFINITY;
    for (int d = 0; d < width; d++) {
        excess[d] *= gain_excess(factors[d], channels);
        least = fmin(least, excess[d]);
    }
    for (int d = 0; d < width; d++)
        excess[d] /= least;
    gains_fit(fitted, excess, channels);
    return gains_noise(factors, excess, excess, channels) /
           gains_noise(fitted, excess, excess, channels);
}

/* A channel that stands out after a few keys may be turning, and so go on growing for the rest of
 * the page. A rotated key loses little if it does not. */
static void expect_drift(const struct key_encoder *encoder, double *excess, int samples)
{
    double growth = (double)(KEY_TILE - encoder->page.count) / samples, largest = 1;
    for (int d = 0; d < width_of(encoder); d++)
        largest = fmax(largest, excess[d]);
    for (int d = 0; growth > 1 && d < width_of(encoder); d++)
        excess[d] = excess[d] > 1 ? fmin(excess[d] * growth * growth, largest) : 1;
}

/* Gains from the page's keys so far, if this key fits them. */
static bool gains_from_history(const struct key_encoder *encoder, struct arriving_key key,
                               const float *centre, float *factors)
{
    struct history history;
    double spread[ATTN_MAX_HEAD_DIM], excess[ATTN_MAX_HEAD_DIM];
    float unused[ATTN_MAX_HEAD_DIM];
    recall(encoder, &encoder->page, key.channels, reach_of(encoder, key, encoder->page.transforms),
           &history);
    bool has_room = encoder->centre_count < encoder->channels.layout->centres;
    if (!history.count || (history.count < LEAST_SAMPLES && has_room))
        return false;
    spread_about(encoder, &history, centre, spread);
    for (int d = 0; !has_room && d < width_of(encoder); d++) {
        double rest = (double)key.channels[d] - centre[d];
        spread[d] += (rest * rest - spread[d]) / (history.count + 1);
    }
    if (!channel_excess(excess, spread, history.count + !has_room, encoder->channels))
        return false;
    if (encoder->channels.layout->rotated)
        expect_drift(encoder, excess, history.count);
    gains_fit(factors, excess, encoder->channels);
    return misfit(encoder, key.channels, centre, factors, unused) < MISFIT;
}

/* Whether the key, which is `length` from its centre, looks like the start of keys with another
 * offset: it is long and unlike the key before it, or else much nearer to that key. */
static bool starts_an_offset(const struct key_encoder *encoder, struct arriving_key key, int centre,
                             double length)
{
    _Alignas(CACHE_LINE) float previous[ATTN_MAX_HEAD_DIM];
    int width = width_of(encoder);
    bool is_long = length > LONG_KEY * width;
    if (!key.previous)
        return is_long;
    const float *factors = present_factors(encoder), *own = key.rotated;
    memcpy(previous, key.previous, sizeof *previous * (size_t)width);
    if (factors || centre != NONE) {
        to_channels(encoder, previous);
        own = key.channels;
    }
    double before = distance(previous, centre_channels(encoder, centre), factors, width);
    if (is_long && !(before < 2 * MISFIT * length && length < 2 * MISFIT * before))
        return true;
    if (is_long && encoder->centre_count && centre == NONE && encoder->page.count &&
        centre_of(encoder->page.transforms, encoder->page.count - 1))
        return true;
    double chance = 1 + 40.0 / width; /* narrow keys often lie close for no reason */
    return length > 2 * MISFIT * chance * distance(own, previous, factors, width);
}

/* Adds a centre or gains if the key calls for them, and gives its centre. */
static int adapt(struct key_encoder *encoder, struct arriving_key key)
{
    const struct transform_layout *layout = encoder->channels.layout;
    float factors[ATTN_MAX_HEAD_DIM], fitted[ATTN_MAX_HEAD_DIM];
    uint16_t own[ATTN_MAX_HEAD_DIM];
    double length = 0;
    int number = nearest_centre(encoder, key.channels, &length);
    const float *centre = centre_channels(encoder, number);
    bool centre_room = encoder->centre_count < layout->centres,
         gains_room = encoder->gains_count < layout->gains;
    if (encoder->explained || !isfinite(length) || !(centre_room || gains_room) ||
        length <= ROUNDING * distance(centre, ZEROS, present_factors(encoder), layout->width))
        return number;

    bool fits = misfit(encoder, key.channels, centre, encoder->factors, fitted) < MISFIT;
    if (!fits && gains_room && gains_from_history(encoder, key, centre, factors)) {
        add_gains(encoder, factors);
    } else if (centre_room && (!fits || starts_an_offset(encoder, key, number, length)) &&
               round_centre(encoder, own, key.rotated)) {
        add_centre(encoder, own);
        return encoder->centre_count - 1;
    } else if (!fits && gains_room) {
        add_gains(encoder, fitted);
    }
    return number;
}

/* Proportional to the squared error that quantising leaves in the whole key. Its scale follows its
 * largest channel, or its length if it is rotated, and each gain magnifies that scale. */
static double rounding_error(const struct key_encoder *encoder, const float *key,
                             const float *centre, const float *factors)
{
    int width = width_of(encoder);
    double largest = 0, magnified = 0;
    for (int d = 0; d < width; d++) {
        double factor = factors ? factors[d] : 1,
               stored = fabs((double)key[d] - centre[d]) / factor;
        largest = stored > largest ? stored : largest;
        magnified += factor * factor;
    }
    bool rotated = encoder->channels.layout->rotated;
    return magnified * (rotated ? distance(key, centre, factors, width) : largest * largest);
}

/* Whether the gains cost this key far more than they cost the one before it. */
static bool stands_out(const struct key_encoder *encoder, struct arriving_key key, double error)
{
    _Alignas(CACHE_LINE) float previous[ATTN_MAX_HEAD_DIM];
    struct key_transforms page = encoder->page.transforms;
    int slot = encoder->page.count;
    if (!slot || !key.previous ||
        !(keys_with_gains(page)[encoder->gains_count - 1] >> (slot - 1) & 1))
        return !encoder->explained;
    memcpy(previous, key.previous, sizeof *previous * (size_t)width_of(encoder));
    to_channels(encoder, previous);
    const float *centre =
        centre_channels(encoder, set_of(page.keys, encoder->centre_count, slot - 1));
    return error > MISFIT * rounding_error(encoder, previous, centre, encoder->factors);
}

/* A page may have no room left for a key that is large where the gains are small. That key does
 * without them. Gains that no key has used yet are then taken back. */
static bool takes_gains(struct key_encoder *encoder, struct arriving_key key, const float *centre)
{
    struct key_transforms page = encoder->page.transforms;
    if (!encoder->gains_count)
        return false;
    double error = rounding_error(encoder, key.channels, centre, encoder->factors),
           most = page.layout->rotated ? MOST_HARM : MOST_LATENT_HARM;
    if (!(error > most * rounding_error(encoder, key.channels, centre, NULL)) ||
        !stands_out(encoder, key, error))
        return true;
    while (encoder->gains_count && !keys_with_gains(page)[encoder->gains_count - 1])
        memset(gains_at(page, --encoder->gains_count), 0, gains_bytes(page.layout));
    gains_unpack(encoder->factors, gains_at(page, encoder->gains_count - 1), page.layout);
    return false;
}

/* A page's first key has been offered a centre and gains. Those that it has passed over go. */
static void drop_unused(struct key_encoder *encoder)
{
    struct key_transforms page = encoder->page.transforms;
    const struct transform_layout *layout = page.layout;
    if (encoder->centre_count && !page.keys[0]) {
        uint16_t *first = centre_at(page, 0), *last = centre_at(page, encoder->centre_count - 1);
        if (encoder->centre_count > 1) {
            memcpy(first, last, centre_bytes(layout));
            page.keys[0] = page.keys[1];
            page.keys[1] = 0;
            load_centre(encoder, encoder->centres[0], first);
        }
        memset(last, 0, centre_bytes(layout));
        encoder->centre_count--;
    }
    if (encoder->gains_count > 1) {
        memcpy(gains_at(page, 0), gains_at(page, 1), gains_bytes(layout));
        memset(gains_at(page, 1), 0, gains_bytes(layout));
        keys_with_gains(page)[0] = 1;
        keys_with_gains(page)[1] = 0;
        encoder->gains_count--;
    }
}

const float *key_encoder_next(struct key_encoder *encoder, struct arriving_key key, float *room)
{
    struct key_transforms page = encoder->page.transforms;
    int width = width_of(encoder), number = adapt(encoder, key);
    uint64_t bit = UINT64_C(1) << encoder->page.count;
    const float *centre = centre_channels(encoder, number);
    if (number != NONE)
        page.keys[number] |= bit;
    bool gained = takes_gains(encoder, key, centre), plain = number == NONE && !gained;
    if (gained)
        keys_with_gains(page)[encoder->gains_count - 1] |= bit;
    for (int d = 0; !plain && d < width; d++)
        room[d] = (key.channels[d] - centre[d]) / (gained ? encoder->factors[d] : 1);
    if (!plain && page.layout->rotated)
        rotate(room, width);
    encoder->explained = false;
    if (encoder->page.count++ == 0)
        drop_unused(encoder);
    return plain ? key.rotated : room;
}
