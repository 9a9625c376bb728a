/* The diagnosis as a page. Every word on it is the server's own, so nothing needs escaping. */
#include "diagnosis.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

enum { MOST_HEADS_SHOWN = 256 };

static const char opening[] =
    "<!doctype html><html lang=en><meta charset=utf-8>"
    "<meta name=viewport content='width=device-width,initial-scale=1'><title>attnd "
    "diagnosis</title><style>"
    "body{font:15px/1.45 system-ui,sans-serif;max-width:60rem;margin:1.5rem auto;padding:0 "
    "1rem;color:#1b1f24;background:#fff}"
    "h2{font-size:1.1rem;margin:1.4rem 0 .4rem}.pass{color:#17753a}.fail{color:#b3261e}"
    "table{border-collapse:collapse}th,td{text-align:left;padding:.2rem 1.2rem .2rem 0}"
    "#heat{width:100%;table-layout:fixed;font-size:12px}#heat td{padding:0;border:1px solid #fff}"
    "#heat th{width:7.5rem;padding:0;font-weight:400}#heat th+th{width:auto}"
    ".bars{display:flex;align-items:end;gap:1px;height:4rem;border-bottom:1px solid #888}"
    ".bars i{flex:1}.ends{display:flex;justify-content:space-between;margin:0;font-size:12px}"
    ".key{padding:0 .7rem;margin:0 .3rem}</style>\n";

static void print_pcc(FILE *page, double pcc)
{
    if (isnan(pcc))
        fputs("undefined", page);
    else
        fprintf(page, "%.6f", pcc);
}

static void print_verdict(FILE *page, const attn_diagnosis *diagnosis,
                          const struct analysis *analysis)
{
    const char *verdict = diagnosis->passed ? "pass" : "fail";
    const attn_comparison *accuracy = &diagnosis->accuracy;
    fprintf(page,
            "<h1>Attention diagnosis: <span id=verdict "
            "class=%s>%s</span></h1>\n<table><tr><th>PCC<th>Relative L2"
            "<th>Noise floor (%s)<th>Largest error<th>Gain<th>Not finite<tr><td>",
            verdict, verdict, attn_dtype_name(diagnosis->noise_dtype));
    print_pcc(page, accuracy->pcc);
    fprintf(page, "<td>%.3g<td>%.3g<td>%.3g<td>%.4g<td>%" PRId64 "</table>\n", accuracy->rel_l2,
            diagnosis->noise_floor, accuracy->max_abs, accuracy->gain, accuracy->nonfinite);
    if (diagnosis->passed)
        return;
    fprintf(page, "<p>Severity: <b id=severity>%s</b>. %s<h2>Causes</h2><ol id=causes>\n",
            severity_name(analysis->severity), analysis->where);
    for (int i = 0; i < diagnosis->cause_count; i++) {
        const attn_cause *cause = &diagnosis->causes[i];
        const char *family = family_name(analysis->families[i]);
        bool confirmed = analysis->confirmed[i];
        fprintf(page, "<li><b>%s%s</b>", cause->name, confirmed ? "" : "?");
        if (cause->explains)
            fprintf(page, " %s %.1f%% of the error", confirmed ? "explains" : "would explain",
                    100 * cause->explains);
        fprintf(page, " (%s, %s). %s<br><b>%s:</b> %s\n", family ? family : "no family",
                confirmed ? "confirmed" : "not confirmed", cause->detail,
                confirmed ? "Fix" : "If so", cause->fix);
    }
    fputs("</ol>\n", page);
}

static void print_stages(FILE *page, const attn_diagnosis *diagnosis)
{
    if (!diagnosis->stages[ATTN_STAGE_OUTPUT].judged)
        return;
    fputs("<h2>Stages, each on the device's own "
          "input</h2><table><tr><th>Stage<th>Verdict<th>Relative L2<th>Effect on the output\n",
          page);
    for (int i = 0; i < ATTN_STAGES; i++) {
        const attn_stage_report *stage = &diagnosis->stages[i];
        const char *verdict = stage->passed ? "pass" : "fail";
        if (stage->judged)
            fprintf(page, "<tr><td>%s<td class=%s>%s<td>%.3g<td>%.3g\n", stage_names[i], verdict,
                    verdict, stage->accuracy.rel_l2, stage->output_rel_l2);
    }
    fputs("</table>\n", page);
}

/* From pale at the floor to dark red at an error of 1, on a logarithmic scale; black if not finite.
 */
static void print_colour(FILE *page, double error, double floor)
{
    floor = fmin(fmax(floor, 1e-16), 0.1);
    double heat = fmin(fmax(1 - log(error) / log(floor), 0), 1);
    fprintf(page, "background:hsl(%.0f,85%%,%.0f%%)", 55 * (1 - heat),
            isinf(error) ? 0 : 94 - 60 * heat);
}

static int worst_first(const void *a, const void *b)
{
    double left = (*(const attn_head_report *const *)a)->accuracy.rel_l2,
           right = (*(const attn_head_report *const *)b)->accuracy.rel_l2;
    return (left < right) - (left > right);
}

static void print_head(FILE *page, const attn_diagnosis *diagnosis, const attn_head_report *head)
{
    fprintf(page, "<tr><th>batch %" PRId64 ", head %" PRId64, head->batch, head->head);
    for (int bin = 0; bin < ATTN_HEAT_BINS && !isnan(head->heat[bin]); bin++) {
        fprintf(page, "<td title='from row %" PRId64 ": %.2g' style='",
                bin * diagnosis->rows_per_bin, head->heat[bin]);
        print_colour(page, head->heat[bin], diagnosis->noise_floor);
        fputs("'>", page);
    }
    fputc('\n', page);
}

static bool print_heat(FILE *page, const attn_diagnosis *diagnosis)
{
    size_t count = (size_t)diagnosis->head_count;
    const attn_head_report **heads = calloc(count + 1, sizeof(attn_head_report *));
    if (!heads)
        return false;
    for (size_t i = 0; i < count; i++)
        heads[i] = &diagnosis->heads[i];
    fprintf(page,
            "<h2>Error by head and position</h2><p>Positions run left to right, %" PRId64
            " to a cell. Relative L2:",
            diagnosis->rows_per_bin);
    const double keys[] = {diagnosis->noise_floor, sqrt(diagnosis->noise_floor), 1, INFINITY};
    for (size_t i = 0; i < COUNT(keys); i++) {
        fputs("<span class=key style='", page);
        print_colour(page, keys[i], diagnosis->noise_floor);
        fprintf(page, "'></span>%.2g ", keys[i]);
    }
    if (count > MOST_HEADS_SHOWN) {
        qsort(heads, count, sizeof(attn_head_report *), worst_first);
        fprintf(page, "<br>These are the worst %d of %zu heads.", MOST_HEADS_SHOWN, count);
    }
    fputs("<table id=heat>\n", page);
    for (size_t i = 0; i < count && i < MOST_HEADS_SHOWN; i++)
        print_head(page, diagnosis, heads[i]);
    fputs("</table>\n", page);
    free(heads);
    return true;
}

/* A bar of this share of the full height, coloured like an error of that size. */
static void print_bar(FILE *page, const char *what, int64_t number, double value, double height,
                      double error, double floor)
{
    fprintf(page, "<i title='%s %" PRId64 ": %.3g' style='height:%.0f%%;", what, number, value,
            isnan(value) ? 0 : 100 * fmin(fmax(height, 0.03), 1));
    print_colour(page, error, floor);
    fputs("'></i>", page);
}

static void print_views(FILE *page, const attn_diagnosis *diagnosis,
                        const struct analysis *analysis)
{
    if (!analysis->channels)
        return;
    double floor = diagnosis->noise_floor, largest = floor;
    int bins = KEY_BINS;
    while (bins && isnan(analysis->key_gains[bins - 1]))
        bins--;
    if (bins)
        fputs("<h2>Weight by key</h2><p>How much each run of keys counts in some wrong rows. Half "
              "the height is right, and the top is twice that or more.<div class=bars id=keys>",
              page);
    for (int bin = 0; bin < bins; bin++) {
        double gain = analysis->key_gains[bin];
        print_bar(page, "from key", bin * analysis->keys_per_bin, gain, gain / 2, fabs(gain - 1),
                  floor);
    }
    if (bins)
        fprintf(page, "</div><p class=ends><span>key 0</span><span>%" PRId64 "</span></p>\n",
                bins * analysis->keys_per_bin - 1);
    for (int d = 0; d < analysis->channels; d++)
        largest =
            fmax(largest, isfinite(analysis->channel_errors[d]) ? analysis->channel_errors[d] : 0);
    fprintf(
        page,
        "<h2>Error by channel</h2><p>The top is a relative L2 of %.2g.<div class=bars id=channels>",
        largest);
    for (int d = 0; d < analysis->channels; d++) {
        double error = analysis->channel_errors[d];
        print_bar(page, "channel", d, error, error / largest, error, floor);
    }
    fprintf(page, "</div><p class=ends><span>channel 0</span><span>%d</span></p>\n",
            analysis->channels - 1);
}

static void print_outliers(FILE *page, const char *name, const attn_outliers *outliers)
{
    fprintf(page, "<li>Outlier channels of %s:%s", name, outliers->count ? "" : " none");
    for (int i = 0; i < outliers->count; i++)
        fprintf(page, "%s %d (%.0f times the median)", i ? "," : "", outliers->channels[i],
                outliers->ratios[i]);
}

static void print_details(FILE *page, const attn_diagnosis *diagnosis)
{
    const attn_input_risks *inputs = &diagnosis->inputs;
    fprintf(page,
            "<h2>Inputs</h2><ul><li>Logits range from %.4g to %.4g<li>Rows whose unscaled scores "
            "overflow f16: %" PRId64
            "<li>Rows whose exp overflows unless the maximum is subtracted: %" PRId64
            " in f32, %" PRId64 " in f16",
            inputs->logit_min, inputs->logit_max, inputs->rows_overflowing_f16,
            inputs->rows_overflowing_exp, inputs->rows_overflowing_exp_f16);
    print_outliers(page, "q", &inputs->q);
    print_outliers(page, "k", &inputs->k);
    fputs("</ul>\n<h2>Worst rows</h2><table><tr><th>Batch<th>Head<th>Row<th>Relative L2\n", page);
    for (const attn_row_report *row = diagnosis->worst_rows;
         row < diagnosis->worst_rows + diagnosis->worst_count; row++)
        fprintf(page, "<tr><td>%" PRId64 "<td>%" PRId64 "<td>%" PRId64 "<td>%.3g\n", row->batch,
                row->head, row->row, row->rel_l2);
    fputs("</table></html>\n", page);
}

struct bytes encode_diagnosis_page(const attn_diagnosis *diagnosis, const struct analysis *analysis)
{
    struct bytes text = {0};
    FILE *page = open_memstream(&text.data, &text.size);
    if (!page)
        return text;
    fputs(opening, page);
    print_verdict(page, diagnosis, analysis);
    print_stages(page, diagnosis);
    bool whole = print_heat(page, diagnosis);
    print_views(page, diagnosis, analysis);
    print_details(page, diagnosis);
    text = close_text(page, &text);
    if (whole)
        return text;
    free(text.data);
    return (struct bytes){0};
}
