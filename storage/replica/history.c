#include "history.h"

void forget_history(struct cached_sequence *sequence, uint64_t incarnation)
{
    sequence_state(sequence)->record = (struct sequence_record){.incarnation = incarnation};
    sequence->changes.first_position = 0;
}

/* A first save whose outcome is unknown. Three generations leave room for it to have landed, to
 * have been deleted, and for another sequence to have taken the id. */
static enum standing compare_first_save(struct sequence_record *record, const struct head *head)
{
    if (head->at.lineage == record->lineage)
        return head_exists(head) ? SUPERSEDED : DELETED;
    if (head->at.generation > record->generation + 2)
        return DELETED;
    if (head->at.generation > record->generation)
        record->pending = 0;
    return head_exists(head) ? SUPERSEDED : UNSAVED;
}

/* Whether the head can say nothing about the copy: it is of another bucket, or it is damaged, or
 * version 1 has lost it, as to a lifecycle rule. The copy may then be the only one. */
static bool is_unrelated(const struct cached_sequence *sequence, uint64_t incarnation,
                         const struct head *head)
{
    const struct sequence_record *record = &sequence_state(sequence)->record;
    if (head->at.status == HEAD_DAMAGED &&
        (!has_changed(sequence) || head->at.version != record->base))
        return true;
    if (record->incarnation != incarnation)
        return has_changed(sequence) || !head_exists(head);
    return record->lineage == MIGRATED && !record->generation && !record->pending &&
           head->at.status == HEAD_ABSENT;
}

enum standing compare_histories(struct cached_sequence *sequence, uint64_t incarnation,
                                const struct head *head)
{
    struct sequence_state *state = sequence_state(sequence);
    struct sequence_record *record = &state->record;
    if (record->flags & DELETED_ELSEWHERE)
        return DELETED;
    if (!state->remote && is_unrelated(sequence, incarnation, head)) {
        uint32_t flags = record->flags;
        forget_history(sequence, incarnation);
        record->flags = flags;
    }
    if (record->incarnation != incarnation)
        return DELETED;
    if (record->pending && head->at.version == record->pending) {
        *record = (struct sequence_record){incarnation, head->at.lineage, .base = record->pending};
        if (head->at.commits == sequence->changes.commits)
            sequence->changes.first_position = UNCHANGED;
    }
    if (!record->base && record->pending)
        return compare_first_save(record, head);
    if (!record->base)
        return head_exists(head) ? SUPERSEDED : UNSAVED;
    if (!head_exists(head) || head->at.lineage != record->lineage)
        return DELETED;
    if (head->at.version != record->base)
        return SUPERSEDED;
    record->generation = head->at.generation;
    return CURRENT;
}

void start_lease(struct cached_sequence *sequence, const struct head *head, int64_t asked_ns)
{
    sequence_state(sequence)->head_tag = is_shared(sequence) ? tag_of(head->etag) : 0;
    sequence_state(sequence)->checked_ns = asked_ns;
}
