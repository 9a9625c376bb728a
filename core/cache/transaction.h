/* The one way to change a cache.
 *
 * A transaction claims its sequences, and then drafts each change where no reader looks: past the
 * end of a page that the sequence alone owns, in fresh pages, or in a whole replacement. Only the
 * commit, which cannot fail, makes the drafts the cache's. So a call that fails, for whatever
 * reason, has changed nothing. */
#ifndef ATTN_TRANSACTION_H
#define ATTN_TRANSACTION_H

#include "cache.h"

enum change { NO_CHANGE, APPEND, REPLACE, ERASE };

struct draft {
    int64_t id;
    struct stored_sequence *sequence; /* NULL if there is none yet */
    enum change change;

    /* To append: `rows` new tokens stand in one layer from `position` on. */
    int64_t layer, position, rows;
    struct page_list pages;
    struct history larger; /* a page table for the commit, if the present one is too small */

    struct stored_sequence *replacement; /* after the commit, it holds what was replaced */
};

struct transaction {
    attn_cache *cache; /* NULL: there is none, and committing and closing do nothing */
    struct claim claim;
    struct draft *drafts; /* the caller's */
    int64_t count;
    int64_t credit; /* see struct payer */
    bool committed;
};

/* Waits for the claim, and finds each draft's sequence. Call transaction_close afterwards, whatever
 * it returns. */
attn_status transaction_begin(struct transaction *transaction, struct control *control);

/* Says how many bytes of pages the drafts need, and how many their commit will free. A full cache
 * then takes whatever does not leave it fuller. */
void transaction_expect(struct transaction *transaction, int64_t needed, int64_t freed);

/* Where the draft's first fresh page stands in the history. */
int64_t draft_first_fresh(const struct draft *draft);

/* Sets pages aside for the draft's layer, position and rows. */
attn_status transaction_append(struct transaction *transaction, struct draft *draft,
                               attn_error *error);

/* Gives the draft an empty replacement, for the caller to fill. */
attn_status transaction_replace(struct transaction *transaction, struct draft *draft,
                                attn_error *error);

void transaction_commit(struct transaction *transaction);
void transaction_close(struct transaction *transaction);

#endif
