/* All that the core knows of storage. A pager keeps the sequences and blocks that are not in
 * memory.
 *
 * It learns what to write from the LRU's dirty queue and from each sequence's change log. Before
 * it lets a sequence leave memory, it has written all of it. */
#ifndef ATTN_PAGER_H
#define ATTN_PAGER_H

#include "sequence.h"

/* How much of a sequence an operation needs. */
enum need { NEEDS_CONTENTS, NEEDS_EXISTENCE, NEEDS_NOTHING };

struct sequence_use {
    int64_t id;
    enum need need;
    bool may_be_new; /* it starts from position 0, and so needs no earlier tokens */
};

struct quota;

struct pager {
    size_t sequence_bytes; /* of its state in each sequence */

    /* Whether the use can go ahead without `load`. `sequence` may be NULL, or a block. It neither
     * waits nor takes a lock. */
    bool (*is_ready)(const attn_cache *cache, const struct cached_sequence *sequence,
                     struct sequence_use use);

    /* Under an exclusive lock on the id: adds, removes or fills the sequence, as storage has it. */
    attn_status (*load)(attn_cache *cache, struct sequence_use use, struct control *control,
                        attn_error *error);

    /* Gives a block that is in no tree, or NULL. */
    struct cached_sequence *(*load_block)(attn_cache *cache, const struct sequence_name *name,
                                          struct control *control);

    /* Under an exclusive lock: deletes what is stored of a sequence. For one that has `expired`,
     * it may instead find a later use elsewhere, and then sets `used_ns` and fails. */
    attn_status (*erase)(struct cached_sequence *sequence, bool expired, struct control *control,
                         attn_error *error);

    /* Moves some idle sequences and blocks out of memory. ATTN_NOT_FOUND if none can go now. */
    attn_status (*evict)(struct pager *pager, struct control *control, attn_error *error);

    /* Frees what it can of the quota's replaced pages and blocks, until `more` bytes fit. */
    attn_status (*shrink)(struct pager *pager, struct quota *quota, int64_t more,
                          struct control *control, attn_error *error);

    /* Fails unless storage has room for every page that is only in memory so far. */
    attn_status (*reserve)(struct pager *pager, struct control *control, attn_error *error);
};

#endif
