/* The one way to use or change a cache's sequences.
 *
 * A transaction locks its sequences, and then updates each change where no reader looks: past the
 * end of a page that the sequence alone owns, in fresh pages, or in a whole replacement. Only the
 * commit, which cannot fail, makes the updates the cache's. So a call that fails, for whatever
 * reason, has changed nothing. */
#ifndef ATTN_TRANSACTION_H
#define ATTN_TRANSACTION_H

#include "cache.h"

enum change { NO_CHANGE, APPEND, REPLACE, ERASE };

/* One track of a layer, as a call sees it. */
struct extension {
    struct page_list pages;
    int64_t start;            /* of those pages. The commit may then free some more. */
    struct page_table larger; /* a page table for the commit, if the present one is too small */
};

struct update {
    int64_t id;
    enum need need;
    bool may_be_new;                  /* it goes ahead even if other servers cannot be asked */
    struct cached_sequence *sequence; /* NULL if there is none yet */
    enum change change;

    /* To append: `rows` new tokens stand in one layer from `position` on. */
    int64_t layer, position, rows;
    struct extension extensions[2]; /* for the layer's track, and its residual one */

    struct cached_sequence *replacement; /* after the commit, it holds what was replaced */
};

struct transaction {
    attn_cache *cache; /* NULL: there is none, and committing and closing do nothing */
    struct sequence_lock lock;
    struct update *updates; /* the caller's */
    int64_t count;
    struct allocator allocator;
    bool committed;
};

static inline int extension_count(const attn_cache *cache)
{
    return (int)(cache->track_count / cache->config->layers);
}

static inline int64_t track_of(const attn_cache *cache, int64_t layer, int extension)
{
    return layer + extension * cache->config->layers;
}

/* Waits for the lock, and finds each update's sequence. Call transaction_close afterwards, whatever
 * it returns. */
attn_status transaction_begin(struct transaction *transaction, struct control *control,
                              attn_error *error);

/* Says how many bytes of pages the updates need, and how many their commit will free. A full cache
 * then takes whatever does not leave it fuller. */
attn_status transaction_expect(struct transaction *transaction, int64_t needed, int64_t freed,
                               attn_error *error);

/* Once the updates have their pages: fails if those pass the quota, or could not all be kept on
 * disk. */
attn_status transaction_admit(const struct transaction *transaction, attn_error *error);

/* Sets pages aside for each update's layer, position and rows. A call that `attends` gets residual
 * copies of all its new tokens. */
attn_status transaction_append(struct transaction *transaction, bool attends, attn_error *error);

/* Gives the update an empty replacement, for the caller to fill, which needs this many bytes. */
attn_status transaction_replace(struct transaction *transaction, struct update *update,
                                int64_t needed, attn_error *error);

void transaction_commit(struct transaction *transaction);
void transaction_close(struct transaction *transaction);

/* Runs a transaction on one or two sequences, of which the first is written if `writes`. */
typedef attn_status update_builder(struct transaction *transaction, void *context,
                                   attn_error *error);
attn_status transact(attn_cache *cache, struct update updates[], int count, bool writes,
                     update_builder *make, void *context, struct control *control,
                     attn_error *error);

#endif
