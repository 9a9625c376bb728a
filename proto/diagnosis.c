#include "diagnosis.h"

#include "values.h"

#include <math.h>

const char *const stage_names[ATTN_STAGES] = {"scores", "softmax", "output"};

static json_t *number_or_null(double value)
{
    return isnan(value) ? json_null() : json_any_number(value);
}

/* Adds a comparison's members to `object`, and returns it; or releases it and returns NULL. */
static json_t *with_comparison(json_t *object, const attn_comparison *accuracy)
{
    json_t *members = json_pack(
        "{so so so so sI}", "pcc", number_or_null(accuracy->pcc), "rel_l2",
        json_any_number(accuracy->rel_l2), "max_abs", json_any_number(accuracy->max_abs), "gain",
        number_or_null(accuracy->gain), "nonfinite", (json_int_t)accuracy->nonfinite);
    return json_merged(object, members);
}

static json_t *encode_outliers(const attn_outliers *outliers)
{
    json_t *array = json_array();
    for (int i = 0; i < outliers->count; i++)
        array = json_appended(array, json_pack("{si so}", "channel", outliers->channels[i], "ratio",
                                               json_any_number(outliers->ratios[i])));
    return array;
}

static json_t *encode_inputs(const attn_input_risks *inputs)
{
    return json_pack("{so so sI sI sI s{so so}}", "logit_min", json_any_number(inputs->logit_min),
                     "logit_max", json_any_number(inputs->logit_max), "rows_overflowing_f16",
                     (json_int_t)inputs->rows_overflowing_f16, "rows_overflowing_exp",
                     (json_int_t)inputs->rows_overflowing_exp, "rows_overflowing_exp_f16",
                     (json_int_t)inputs->rows_overflowing_exp_f16, "outlier_channels", "q",
                     encode_outliers(&inputs->q), "k", encode_outliers(&inputs->k));
}

static json_t *encode_stage(const attn_stage_report *stage)
{
    if (!stage->judged)
        return json_object();
    return with_comparison(json_pack("{ss so}", "verdict", stage->passed ? "pass" : "fail",
                                     "output_rel_l2", json_any_number(stage->output_rel_l2)),
                           &stage->accuracy);
}

static json_t *encode_numbers(const float *numbers, int count)
{
    json_t *array = json_array();
    for (int i = 0; i < count; i++)
        array = json_appended(array, number_or_null(numbers[i]));
    return array;
}

static json_t *encode_keys(const struct analysis *analysis)
{
    return analysis->keys_per_bin
               ? json_pack("{sI so}", "per_bin", (json_int_t)analysis->keys_per_bin, "gains",
                           encode_numbers(analysis->key_gains, KEY_BINS))
               : json_object();
}

static json_t *encode_lse(const struct analysis *analysis)
{
    return analysis->lse_judged
               ? json_pack("{ss so}", "verdict", analysis->lse_passed ? "pass" : "fail", "max_abs",
                           json_any_number(analysis->lse_max_abs))
               : json_object();
}

static json_t *encode_findings(const attn_diagnosis *diagnosis, const struct analysis *analysis,
                               double total_ms)
{
    json_t *heads = json_array(), *rows = json_array(), *causes = json_array();
    for (const attn_head_report *head = diagnosis->heads;
         head < diagnosis->heads + diagnosis->head_count; head++)
        heads = json_appended(heads,
                              with_comparison(json_pack("{sI sI}", "batch", (json_int_t)head->batch,
                                                        "head", (json_int_t)head->head),
                                              &head->accuracy));
    for (const attn_row_report *row = diagnosis->worst_rows;
         row < diagnosis->worst_rows + diagnosis->worst_count; row++)
        rows =
            json_appended(rows, json_pack("{sI sI sI so}", "batch", (json_int_t)row->batch, "head",
                                          (json_int_t)row->head, "row", (json_int_t)row->row,
                                          "rel_l2", json_any_number(row->rel_l2)));
    for (int i = 0; i < diagnosis->cause_count; i++) {
        const attn_cause *cause = &diagnosis->causes[i];
        causes =
            json_appended(causes, json_pack("{ss ss? sb sf ss ss}", "name", cause->name, "family",
                                            family_name(analysis->families[i]), "confirmed",
                                            analysis->confirmed[i], "explains", cause->explains,
                                            "detail", cause->detail, "fix", cause->fix));
    }
    return json_pack(
        "{ss ss ss so s{so ss} so s{so so so} so so so so so so sf}", "verdict",
        diagnosis->passed ? "pass" : "fail", "severity", severity_name(analysis->severity), "where",
        analysis->where, "accuracy", with_comparison(json_object(), &diagnosis->accuracy),
        "noise_floor", "rel_l2", json_any_number(diagnosis->noise_floor), "dtype",
        attn_dtype_name(diagnosis->noise_dtype), "causes", causes, "stages", stage_names[0],
        encode_stage(&diagnosis->stages[0]), stage_names[1], encode_stage(&diagnosis->stages[1]),
        stage_names[2], encode_stage(&diagnosis->stages[2]), "inputs",
        encode_inputs(&diagnosis->inputs), "worst_rows", rows, "heads", heads, "keys",
        encode_keys(analysis), "channels",
        encode_numbers(analysis->channel_errors, analysis->channels), "lse", encode_lse(analysis),
        "time_ms", total_ms);
}

json_t *encode_diagnosis(const attn_diagnosis *diagnosis, const struct analysis *analysis,
                         double total_ms, bool with_page)
{
    json_t *report = encode_findings(diagnosis, analysis, total_ms);
    if (!with_page)
        return report;
    struct bytes page = encode_diagnosis_page(diagnosis, analysis);
    int failed = json_object_set_new(report, "html", json_stringn(page.data, page.size));
    free(page.data);
    if (failed)
        json_decref(report);
    return failed ? NULL : report;
}
