/* Counts and logs an exchange that has ended. */
#ifndef SERVER_ACCOUNT_H
#define SERVER_ACCOUNT_H

#include "exchange.h"

void account_for(struct exchange *exchange);

#endif
