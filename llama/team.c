#include "team.h"

#include <string.h>

/* It lies in ggml's work buffer. The leader writes it before a barrier, and the others read it
 * after. They pass another before it is written again: a job's second, or ggml's after the op. */
struct handover {
    void (*work)(void *context); /* NULL dismisses */
    void *context;
};

static _Thread_local const struct attnd_ggml_thread *leader;

static void hand_over(const struct attnd_ggml_thread *thread, struct handover handover)
{
    memcpy(thread->work, &handover, sizeof handover);
    thread->barrier(thread->pool);
}

static void run_together(void (*work)(void *context), void *context, unsigned threads,
                         unsigned flags)
{
    (void)threads;
    (void)flags;
    hand_over(leader, (struct handover){work, context});
    work(context);
    leader->barrier(leader->pool);
}

struct team team_lead(const struct attnd_ggml_thread *thread)
{
    leader = thread;
    return (struct team){run_together, thread->count};
}

void team_dismiss(const struct attnd_ggml_thread *thread)
{
    leader = NULL;
    hand_over(thread, (struct handover){0});
}

void team_follow(const struct attnd_ggml_thread *thread)
{
    for (struct handover handover;;) {
        thread->barrier(thread->pool);
        memcpy(&handover, thread->work, sizeof handover);
        if (!handover.work)
            return;
        handover.work(handover.context);
        thread->barrier(thread->pool);
    }
}
