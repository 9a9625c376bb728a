/* The first half of every route that takes tensors. */
#ifndef SERVER_CALL_H
#define SERVER_CALL_H

#include "core/plan/plan.h"
#include "server/http/exchange.h"

/* Decodes the request into the exchange's call, which the route has begun with call_init. Then
 * gives the exchange a plan for it, if the limits allow. */
attn_status plan_call(struct exchange *exchange);

#endif
