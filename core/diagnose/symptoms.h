/* Tells the family of an error that no replay explains, from how it looks. */
#ifndef ATTN_SYMPTOMS_H
#define ATTN_SYMPTOMS_H

#include "localise.h"

struct symptoms {
    const struct probing *probing;
    const struct survey *survey;
    const struct error_pattern *pattern;
    double floor;
    bool biased;       /* the mask does more than hide keys */
    bool logits_right; /* as the candidate's lse shows */
    bool quantised;    /* some input is fp8, or has a scale */
};

/* Both give the cause `unexplained`. The first does so only if a row holds another's answer. */
bool symptoms_find_misplaced(const struct symptoms *symptoms, struct finding *finding);
attn_status symptoms_classify(const struct symptoms *symptoms, struct finding *finding);

#endif
