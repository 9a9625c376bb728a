/* What a diagnosis finds beyond attn_diagnosis. The C interface gives it by key, so it can grow. */
#ifndef ATTN_FINDINGS_H
#define ATTN_FINDINGS_H

#include "core/base/base.h"

/* docs/diagnosis.md defines them. */
enum family {
    NO_FAMILY,
    ROUNDING,
    RANGE,
    SCALE,
    VISIBILITY,
    BIAS,
    NORMALISATION,
    INDEXING,
    GARBAGE,
    FAMILIES
};

enum severity { SEVERITY_NONE, SEVERITY_ROUNDING, SEVERITY_FAULT };

enum { KEY_BINS = 32 };

struct analysis {
    bool made;
    enum severity severity;
    int cause_count;
    enum family families[ATTN_MAX_CAUSES];
    bool confirmed[ATTN_MAX_CAUSES];
    char where[384]; /* the sequences, heads, rows and channels that are wrong, in a sentence */
    /* In the wrong rows, how many times its right weight each run of keys has; NaN where unknown.
     */
    int64_t keys_per_bin;
    float key_gains[KEY_BINS];
    int channels;
    float channel_errors[ATTN_MAX_HEAD_DIM]; /* rel_l2 */
    bool lse_judged, lse_passed;
    double lse_max_abs;
};

static inline const char *family_name(enum family family)
{
    static const char *const names[FAMILIES] = {
        NULL,   "rounding",      "range",    "scale",  "visibility",
        "bias", "normalisation", "indexing", "garbage"};
    return names[family];
}

static inline const char *severity_name(enum severity severity)
{
    return severity == SEVERITY_FAULT ? "fault" : severity ? "rounding" : "none";
}

/* A cause with all that is known of it. */
struct finding {
    attn_cause cause;
    enum family family;
    bool confirmed;
    bool implausible; /* as rounding: nothing in the request is so narrow */
};

struct finding_list {
    int count;
    struct finding at[ATTN_MAX_CAUSES];
};

/* The last drops out of a full list. */
static inline void findings_insert(struct finding_list *list, int place, struct finding finding)
{
    list->count += list->count < ATTN_MAX_CAUSES;
    for (int i = list->count - 1; i > place; i--)
        list->at[i] = list->at[i - 1];
    if (place < list->count)
        list->at[place] = finding;
}

#endif
