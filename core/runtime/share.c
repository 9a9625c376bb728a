#include "share.h"

enum { LOAD_MEMORY_NS = 100000000, RECENT_NS = 250000000 };

_Thread_local struct share *thread_share;

double share_load(struct share *share, int64_t now)
{
    double elapsed = (double)(now - share->load_ns);
    if (elapsed > 0) {
        share->load += (share->workers - share->load) * elapsed / (elapsed + LOAD_MEMORY_NS);
        share->load_ns = now;
    }
    return share->load;
}

void recent_note(struct recent_shares *recent, struct share *share, int64_t now)
{
    if (recent->last.share != share)
        recent->before = recent->last;
    recent->last = (struct recent_share){share, now};
}

struct share *recent_other(const struct recent_shares *recent, const struct share *share,
                           int64_t now)
{
    struct recent_share other = recent->last.share != share ? recent->last : recent->before;
    return now - other.ns < RECENT_NS ? other.share : NULL;
}
