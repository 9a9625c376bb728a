/* ggml's threads as a team. They all enter an op together. Thread 0 then leads: it runs the
 * library, and hands each job that is worth sharing to the others, who wait at ggml's barrier. */
#ifndef LLAMA_TEAM_H
#define LLAMA_TEAM_H

#include "attnd_ggml.h"
#include "core/runtime/control.h"

/* For thread 0, which must dismiss the team afterwards. */
struct team team_lead(const struct attnd_ggml_thread *thread);
void team_dismiss(const struct attnd_ggml_thread *thread);

/* For the others. Returns when they are dismissed. */
void team_follow(const struct attnd_ggml_thread *thread);

#endif
