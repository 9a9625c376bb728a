/* The way of every route that takes tensors: decode the call, plan it, answer it. */
#ifndef SERVER_CALLS_H
#define SERVER_CALLS_H

#include "exchange.h"

/* Runs the exchange's plan, and sets the reply. */
typedef attn_status answerer(struct exchange *exchange, const struct call *call);

attn_status serve_call(struct exchange *exchange, enum call_kind kind, answerer *answer);

#endif
