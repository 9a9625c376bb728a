/* The way of every route that takes tensors: decode the call, plan it, answer it. */
#ifndef SERVER_CALLS_H
#define SERVER_CALLS_H

#include "exchange.h"

typedef attn_status answerer(struct exchange *exchange, const struct call *call, attn_plan *plan,
                             double parse_ms);

attn_status serve_call(struct exchange *exchange, enum call_kind kind, answerer *answer);

#endif
