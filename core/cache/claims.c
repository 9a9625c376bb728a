#include "claims.h"

void claims_init(struct claims *claims)
{
    *claims = (struct claims){PTHREAD_MUTEX_INITIALIZER, PTHREAD_COND_INITIALIZER,
                              TAILQ_HEAD_INITIALIZER(claims->queue)};
}

void claims_free(struct claims *claims)
{
    pthread_cond_destroy(&claims->released);
    pthread_mutex_destroy(&claims->lock);
}

static bool overlap(struct ids a, struct ids b)
{
    for (int64_t i = 0, j = 0; i < a.count && j < b.count; a.sorted[i] < b.sorted[j] ? i++ : j++)
        if (a.sorted[i] == b.sorted[j])
            return true;
    return false;
}

static bool conflict(const struct claim *a, const struct claim *b)
{
    return overlap(a->writes, b->writes) || overlap(a->writes, b->reads) ||
           overlap(a->reads, b->writes) ||
           ((a->exclusive || b->exclusive) && overlap(a->reads, b->reads));
}

static bool waits_for_earlier(const struct claims *claims, const struct claim *claim)
{
    const struct claim *earlier = TAILQ_FIRST(&claims->queue);
    while (earlier != claim && !conflict(earlier, claim))
        earlier = TAILQ_NEXT(earlier, link);
    return earlier != claim;
}

static bool must_wait(const struct claims *claims, const struct claim *claim)
{
    bool earlier = true;
    for (const struct claim *other = TAILQ_FIRST(&claims->queue); other;
         other = TAILQ_NEXT(other, link)) {
        earlier &= other != claim;
        if (other == claim || !(earlier || other->granted) || !conflict(other, claim))
            continue;
        if (other->granted || !other->patient || claim->writes.count ||
            !waits_for_earlier(claims, other))
            return true;
    }
    return false;
}

static void withdraw(struct claims *claims, struct claim *claim)
{
    TAILQ_REMOVE(&claims->queue, claim, link);
    pthread_cond_broadcast(&claims->released);
    claim->granted = false;
}

attn_status claim_take(struct claims *claims, struct claim *claim, struct control *control)
{
    bool proceed = true;
    pthread_mutex_lock(&claims->lock);
    TAILQ_INSERT_TAIL(&claims->queue, claim, link);
    while (proceed && must_wait(claims, claim))
        proceed = control_wait(control, &claims->released, &claims->lock);
    claim->granted = proceed;
    if (!proceed)
        withdraw(claims, claim);
    pthread_mutex_unlock(&claims->lock);
    return proceed ? ATTN_OK : control->status;
}

bool claim_try(struct claims *claims, struct claim *claim)
{
    pthread_mutex_lock(&claims->lock);
    TAILQ_INSERT_TAIL(&claims->queue, claim, link);
    claim->granted = !must_wait(claims, claim);
    if (!claim->granted)
        TAILQ_REMOVE(&claims->queue, claim, link);
    pthread_mutex_unlock(&claims->lock);
    return claim->granted;
}

void claim_release(struct claims *claims, struct claim *claim)
{
    if (!claim->granted)
        return;
    pthread_mutex_lock(&claims->lock);
    withdraw(claims, claim);
    pthread_mutex_unlock(&claims->lock);
}
