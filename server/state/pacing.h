/* Bounds the time that a tenant takes from the cores outside the thread pool.
 *
 * Each connection's thread receives, parses and replies, so a tenant with a hundred connections
 * would get a hundred turns from the system for another's one. While another tenant is at work,
 * one with several requests in flight is therefore held to an eighth of the cores for that, by an
 * estimate of the cost. Its threads sleep, and TCP holds its clients back. */
#ifndef SERVER_PACING_H
#define SERVER_PACING_H

#include "admission.h"

/* What each costs a core, roughly, in nanoseconds. */
enum { CONNECTION_COST_NS = 150000, REQUEST_COST_NS = 60000, TEXT_BYTE_COST_NS = 20 };
#define BYTE_COST_NS 0.5

/* Sleeps until the tenant may spend this much, and returns for how long. */
int64_t pace(struct admission *admission, struct allotment *allotment, double cost_ns);

/* The same for parsing JSON. That cannot pause and may take seconds, so only other large
 * texts wait for it, and they are refused if the wait would be long. */
attn_status pace_text(struct admission *admission, struct allotment *allotment, size_t bytes,
                      attn_error *error);

#endif
