#include "report.h"

#include "values.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>

struct number_text {
    char text[32];
};

static struct number_text measurement(double value, int digits)
{
    struct number_text out;
    if (isfinite(value))
        snprintf(out.text, sizeof out.text, "%.*g", digits, value);
    else
        snprintf(out.text, sizeof out.text, "\"%s\"", nonfinite_name(value));
    return out;
}

/* Every string here is the server's own, and a decode step cannot spare the time of building and
 * dumping a tree, so the text is printed directly. It goes in pieces because glibc 2.36
 * allocates for a format with over a dozen conversions, and so could fail. */
void report_metrics(struct metrics_text *out, const struct metrics *metrics, double parse_ms)
{
    char *text = out->text;
    text += sprintf(text,
                    "{\"backend\":\"%s\",\"kernel\":\"%s\","
                    "\"precision\":\"%s\",\"softmax\":\"%s\",\"threads\":%d,",
                    metrics->backend, metrics->kernel, arithmetic_name(metrics->precision),
                    softmax_name(metrics->softmax), (int)metrics->threads);
    text += sprintf(text,
                    "\"time_ms\":{\"parse\":%.4f,\"queue\":%.4f,\"compute\":%.4f,\"select\":%.4f,"
                    "\"verify\":%.4f},",
                    parse_ms, metrics->queue_ms, metrics->compute_ms, metrics->select_ms,
                    metrics->verify_ms);
    text += sprintf(
        text, "\"throughput\":{\"tokens_per_s\":%.7g,\"gflops\":%.5g,\"kv_gb_per_s\":%.5g},",
        per_second(metrics, (double)metrics->tokens), per_second(metrics, metrics->flops * 1e-9),
        per_second(metrics, metrics->kv_bytes * 1e-9));
    text += sprintf(text,
                    "\"sparsity\":{\"method\":\"%s\",\"blocks_total\":%" PRId64
                    ",\"blocks_computed\":%" PRId64 ",\"keys_total\":%" PRId64
                    ",\"keys_computed\":%" PRId64 "},\"rows_redone\":%" PRId64,
                    sparse_name(metrics->sparse), metrics->blocks_total, metrics->blocks_computed,
                    metrics->keys_total, metrics->keys_computed, metrics->rows_redone);
    if (metrics->quantised)
        text += sprintf(text, ",\"quantisation\":{\"k_rel_l2\":%.4g,\"v_rel_l2\":%.4g}",
                        loss_rel_l2(metrics->losses[0]), loss_rel_l2(metrics->losses[1]));
    const attn_accuracy *accuracy = &metrics->accuracy;
    if (metrics->verified)
        text += sprintf(text,
                        ",\"accuracy\":{\"rows_checked\":%" PRId64 ",\"rows_total\":%" PRId64
                        ",\"pcc\":%s,\"rel_l2\":%s,\"max_abs\":%s,\"nonfinite\":%" PRId64
                        ",\"budget_met\":%s,\"retries\":%d}",
                        accuracy->rows_checked, accuracy->rows_total,
                        isnan(accuracy->pcc) ? "null" : measurement(accuracy->pcc, 16).text,
                        measurement(accuracy->rel_l2, 7).text,
                        measurement(accuracy->max_abs, 7).text, accuracy->nonfinite,
                        accuracy->budget_met ? "true" : "false", accuracy->retries);
    sprintf(text, "}");
}

static json_t *backend_names(void)
{
    json_t *names = json_array();
    for (int i = 0; attn_backend_name(i); i++)
        names = json_appended(names, json_string(attn_backend_name(i)));
    return names;
}

static json_t *kernel_names(const attn_engine *engine)
{
    json_t *names = json_array();
    for (int i = 0; attn_engine_kernel(engine, i); i++)
        names = json_appended(names, json_string(attn_engine_kernel(engine, i)));
    return names;
}

json_t *report_engine(const attn_engine *engine, json_t *limits)
{
    attn_engine_info info = attn_engine_describe(engine);
    limits = json_merged(limits,
                         json_pack("{sI si si}", "cache_memory", (json_int_t)info.cache_memory,
                                   "max_rank", ATTN_MAX_RANK, "max_head_dim", ATTN_MAX_HEAD_DIM));
    return json_pack("{ss ss so so ss ss si so}", "version", ATTN_VERSION, "backend", info.backend,
                     "backends", backend_names(), "kernels", kernel_names(engine), "simd",
                     info.simd, "openblas_kernel", info.blas_kernel, "threads", info.threads,
                     "limits", limits);
}

json_t *json_client_text(const char *text)
{
    json_t *string = json_string(text);
    if (string)
        return string;
    char ascii[sizeof(attn_error)] = "";
    for (size_t i = 0; text[i] && i + 1 < sizeof ascii; i++)
        ascii[i] = (char)(text[i] & 0x80 ? '?' : text[i]);
    return json_string(ascii);
}

json_t *report_error(const attn_error *error, const char *code)
{
    return json_pack("{s{ss so so}}", "error", "code", code, "message",
                     json_client_text(error->message), "field",
                     error->field[0] ? json_client_text(error->field) : json_null());
}
