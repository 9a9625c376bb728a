#include "naive.h"

#include "tests/tensors.h"

static int64_t size_from_end(attn_tensor tensor, int place)
{
    return place <= tensor.rank ? tensor.shape[tensor.rank - place] : 1;
}

static double *doubles_of(attn_tensor tensor)
{
    double *values = calloc(tensor_count(tensor), sizeof *values);
    for (size_t i = 0, count = tensor_count(tensor); i < count; i++)
        values[i] = tensor_get(tensor, i);
    return values;
}

/* The largest magnitude in each row, NaN aside. */
static double *largest_of_rows(attn_tensor tensor)
{
    size_t width = (size_t)size_from_end(tensor, 1), count = tensor_count(tensor);
    double *largest = calloc(count / width, sizeof *largest);
    for (size_t i = 0; i < count; i++)
        largest[i / width] = fmax(largest[i / width], fabs(tensor_get(tensor, i)));
    return largest;
}

struct naive naive_of(const struct request *request)
{
    int head = request->options.layout == ATTN_BLHD ? 2 : 3, row = 5 - head;
    return (struct naive){.request = request,
                          .batch = size_from_end(request->q, 4),
                          .q_heads = size_from_end(request->q, head),
                          .kv_heads = size_from_end(request->k, head),
                          .q_rows = size_from_end(request->q, row),
                          .kv_rows = size_from_end(request->k, row),
                          .head_dim = size_from_end(request->q, 1),
                          .value_dim = size_from_end(request->v, 1),
                          .q = doubles_of(request->q),
                          .k = doubles_of(request->k),
                          .v = doubles_of(request->v),
                          .largest_values = largest_of_rows(request->v),
                          .logits = calloc((size_t)size_from_end(request->k, row), sizeof(double)),
                          .weights =
                              calloc((size_t)size_from_end(request->k, row), sizeof(double))};
}

void naive_free(struct naive *naive)
{
    free(naive->q);
    free(naive->k);
    free(naive->v);
    free(naive->largest_values);
    free(naive->logits);
    free(naive->weights);
}

static double entry(attn_tensor tensor, int64_t index, double otherwise)
{
    return tensor.dtype ? tensor_get(tensor, (size_t)index) : otherwise;
}

static double mask_entry(attn_tensor mask, int64_t batch, int64_t head, int64_t row, int64_t column)
{
    return mask.dtype ? tensor_get(mask, tensor_index(mask, ATTN_BHLD, batch, head, row, column))
                      : 1;
}

static int64_t position_of(const struct naive *naive, int64_t batch, int64_t index)
{
    const struct request *request = naive->request;
    if (request->options.align != ATTN_BOTTOM_RIGHT)
        return index;
    return index + (int64_t)(entry(request->kv_lens, batch, (double)naive->kv_rows) -
                             entry(request->q_lens, batch, (double)naive->q_rows));
}

bool naive_sees(const struct naive *naive, int64_t batch, int64_t head, int64_t index, int64_t key)
{
    const struct request *request = naive->request;
    const struct options *options = &request->options;
    int64_t ahead = key - position_of(naive, batch, index), size = options->block_size;
    double hiding = attn_dtype_is_float(request->mask.dtype) ? -INFINITY : 0;
    return (double)index < entry(request->q_lens, batch, INFINITY) &&
           (double)key < entry(request->kv_lens, batch, INFINITY) &&
           !(options->causal && ahead > 0) &&
           !(options->window_left >= 0 && -ahead > options->window_left) &&
           !(options->window_right >= 0 && ahead > options->window_right) &&
           mask_entry(request->block_mask, batch, head, index / size, key / size) != 0 &&
           mask_entry(request->mask, batch, head, index, key) != hiding;
}

static double logit_of(const struct naive *naive, struct naive_row *row, int64_t key)
{
    const struct request *request = naive->request;
    const struct options *options = &request->options;
    int64_t kv_head = row->head / (naive->q_heads / naive->kv_heads);
    const double *q =
        naive->q + tensor_index(request->q, options->layout, row->batch, row->head, row->index, 0);
    const double *k =
        naive->k + tensor_index(request->k, options->layout, row->batch, kv_head, key, 0);
    double scale = isnan(options->scale) ? 1 / sqrt((double)naive->head_dim) : options->scale;
    double logit = 0, size = 0;
    for (int64_t d = 0; d < naive->head_dim; d++) {
        logit += q[d] * k[d];
        size += fabs(q[d] * k[d]);
    }
    logit *= scale;
    if (options->softcap)
        logit = options->softcap * tanh(logit / options->softcap);
    double alibi = -entry(request->alibi_slopes, row->head, 0) *
                   fabs((double)(position_of(naive, row->batch, row->index) - key));
    double bias = attn_dtype_is_float(request->mask.dtype)
                      ? mask_entry(request->mask, row->batch, row->head, row->index, key)
                      : 0;
    row->logit_size = fmax(row->logit_size, size * fabs(scale) + fabs(alibi) + fabs(bias));
    return logit + alibi + bias;
}

void naive_attend(const struct naive *naive, struct naive_row *row)
{
    const struct request *request = naive->request;
    int64_t kv_head = row->head / (naive->q_heads / naive->kv_heads);
    double sink = entry(request->sinks, row->head, -INFINITY), max = sink;
    row->keys = 0;
    row->logit_size = 0;
    for (int64_t key = 0; key < naive->kv_rows; key++) {
        bool seen = naive_sees(naive, row->batch, row->head, row->index, key);
        naive->logits[key] = seen ? logit_of(naive, row, key) : -INFINITY;
        max = fmax(max, naive->logits[key]);
        row->keys += seen;
    }
    double sum = exp(sink - max), *weights = naive->weights;
    for (int64_t key = 0; key < naive->kv_rows; key++)
        sum += weights[key] = exp(naive->logits[key] - max);
    row->lse = row->keys ? max + log(sum) : sink;

    double total = 0, heaviest = 0;
    for (int64_t key = 0; row->keys && key < naive->kv_rows; key++) {
        total += weights[key] /= sum;
        heaviest = weights[key] > heaviest ? weights[key] : heaviest;
    }
    /* An eighth of the mean of the other weights, and the error of an f32 sum of fast weights. */
    double negligible = (1.01 * (total - heaviest) + 0x1p-22 * total) / 8 / (double)row->keys;
    row->droppable = row->largest = 0;
    for (int64_t d = 0; d < naive->value_dim; d++)
        row->output[d] = row->magnitude[d] = row->droppable_magnitude[d] = 0;
    for (int64_t key = 0; key < naive->kv_rows; key++) {
        if (naive->logits[key] == -INFINITY)
            continue;
        const double *v = naive->v + tensor_index(request->v, request->options.layout, row->batch,
                                                  kv_head, key, 0);
        double weight = weights[key];
        row->largest = fmax(row->largest, naive->largest_values[(v - naive->v) / naive->value_dim]);
        double droppable = weight < negligible ? weight : 0;
        row->droppable += droppable;
        for (int64_t d = 0; d < naive->value_dim; d++) {
            row->droppable_magnitude[d] += droppable * fabs(v[d]);
            row->output[d] += weight * v[d];
            row->magnitude[d] += weight * fabs(v[d]);
        }
    }
}
