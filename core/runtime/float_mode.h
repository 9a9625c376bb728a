/* The library computes in one floating-point mode, whatever its caller has set. It rounds to
 * nearest, and traps nothing. On x86 a task also flushes denormal results to zero: tiny softmax
 * weights would otherwise cost a microcode assist each. */
#ifndef ATTN_FLOAT_MODE_H
#define ATTN_FLOAT_MODE_H

#include <stdbool.h>

#ifdef __x86_64__

#include <xmmintrin.h>

typedef unsigned float_mode;

static inline float_mode float_mode_enter(bool task)
{
    float_mode callers = _mm_getcsr();
    _mm_setcsr(_MM_MASK_MASK | (task ? _MM_FLUSH_ZERO_ON : 0));
    return callers;
}

static inline void float_mode_leave(const float_mode *callers)
{
    _mm_setcsr(*callers);
}

#else

#include <fenv.h>

typedef fenv_t float_mode;

static inline float_mode float_mode_enter(bool task)
{
    (void)task;
    float_mode callers;
    fegetenv(&callers);
    fesetenv(FE_DFL_ENV);
    return callers;
}

static inline void float_mode_leave(const float_mode *callers)
{
    fesetenv(callers);
}

#endif

/* Holds until the end of the enclosing block. */
#define OWN_FLOAT_MODE(task)                                                                       \
    __attribute__((cleanup(float_mode_leave), unused)) float_mode callers_mode =                   \
        float_mode_enter(task)

#endif
