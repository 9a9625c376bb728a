/* Finds the named faults whose replay explains the error: one, or several together. */
#ifndef ATTN_SEARCH_H
#define ATTN_SEARCH_H

#include "faults.h"

struct explanation {
    struct finding_list findings; /* the faults that go together, and then other likely ones */
    int together;
    struct flaws flaws; /* of those together */
    double explains;
    bool biased;   /* the mask does more than hide keys */
    bool loose;    /* one of them is only fitted, and explains no row by itself */
    bool complete; /* their replay leaves only the noise floor */
};

/* Faults of the stages that `diagnosis` has passed are not tried. */
attn_status search_faults(const struct probing *probing, const attn_diagnosis *diagnosis,
                          struct explanation *explanation);

#endif
