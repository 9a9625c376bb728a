/* What happens to a request between its headers and its reply, in order. */
#ifndef SERVER_DISPATCH_H
#define SERVER_DISPATCH_H

#include "exchange.h"

/* Before the body: finds the route, checks the caller and the limits, and waits for room. */
attn_status dispatch_admit(struct exchange *exchange, const char *method, const char *path);

/* With the body: takes a place in the queue, if the route needs one, and runs its handler. */
attn_status dispatch_serve(struct exchange *exchange);

/* Once the exchange's thread is done with it. */
void dispatch_end(struct exchange *exchange);

#endif
