/* Receives a request's body into one buffer, within the limits. */
#ifndef SERVER_BODY_H
#define SERVER_BODY_H

#include "exchange.h"

/* By Content-Length; 0 for a chunked body. */
size_t body_declared(const struct exchange *exchange);

/* Judges the body by the headers alone. */
attn_status body_begin(struct exchange *exchange);
attn_status body_append(struct exchange *exchange, const char *data, size_t size);

/* Frees the body, and all that the exchange was charged for but its reply. */
void body_drop(struct exchange *exchange);

/* Reads and drops what the client is still sending after its reply, for a few seconds at most.
 * Closing with data unread resets the connection, and the client would lose the reply. */
void body_linger(struct exchange *exchange);

#endif
