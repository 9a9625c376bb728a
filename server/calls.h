/* The way of every route that takes tensors: decode the call, plan it, answer it. */
#ifndef SERVER_CALLS_H
#define SERVER_CALLS_H

#include "exchange.h"

/* Runs the exchange's plan, and sets the reply. */
typedef attn_status answerer(struct exchange *exchange, const struct call *call);

answerer answer_attention;

/* Takes a call from call_init, and frees it. */
attn_status serve_call(struct exchange *exchange, struct call *call, answerer *answer);

#endif
