/* The check that each kernel must pass before an engine uses it. */
#ifndef ATTN_SELF_CHECK_H
#define ATTN_SELF_CHECK_H

#include "engine.h"

/* Takes the kernels that fail out of the engine's backend, with a notice for each. Fails if the
 * rest cannot serve every request. */
attn_status self_check(attn_engine *engine, attn_error *error);

#endif
