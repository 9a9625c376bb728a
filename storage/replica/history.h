/* How a replica's copy of a sequence stands to its head in the bucket. All need the sequence's
 * lock.
 *
 * A copy's change log starts at its base, a version that the bucket has held. A save first writes
 * the copy and a pending version to the folder, and only then sends that version. So a replica that
 * finds its pending version in a head, however much later, knows it for an earlier state of its
 * own.
 */
#ifndef STORAGE_HISTORY_H
#define STORAGE_HISTORY_H

#include "storage/bucket/head.h"

enum standing {
    UNSAVED,    /* the bucket has no sequence of this id, and has never had this one */
    CURRENT,    /* the head is the copy's base */
    SUPERSEDED, /* another replica has saved since. If the copy has changed too, that is a conflict.
                 */
    DELETED,    /* its lineage has ended, or may have */
};

/* It also brings the copy's record up to date. */
enum standing compare_histories(struct cached_sequence *sequence, uint64_t incarnation,
                                const struct head *head);

/* Makes all of the copy count as changed, and unknown to the bucket. */
void forget_history(struct cached_sequence *sequence, uint64_t incarnation);

static inline bool has_changed(const struct cached_sequence *sequence)
{
    return sequence->changes.first_position != UNCHANGED;
}

/* Whether the bucket has or may have a version of it, which others could replace or delete. */
static inline bool is_shared(const struct cached_sequence *sequence)
{
    const struct sequence_record *record = &sequence_state(sequence)->record;
    return (record->base || record->pending) && cache_state(sequence->cache)->incarnation;
}

/* Notes that the head was like this when it was asked for. */
void start_lease(struct cached_sequence *sequence, const struct head *head, int64_t asked_ns);

#endif
