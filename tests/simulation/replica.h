/* A replica: the server's own registry and storage on a folder of its own, and a client that sends
 * it random requests. */
#ifndef SIMULATION_REPLICA_H
#define SIMULATION_REPLICA_H

#include "model.h"

/* Once for all histories. */
void replicas_create(void);
void replicas_destroy(void);

/* Starts it on an empty folder. */
void replica_begin(int index, double sequence_ttl_s);
void replica_end(int index);

void replica_act(int index);
void replica_sweep(int index);
void replica_read_all(int index);

#endif
