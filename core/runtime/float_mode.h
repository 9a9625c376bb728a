/* The library computes in one floating-point mode, whatever its caller has set. It rounds to
 * nearest, and traps nothing. On x86 a task also flushes denormal results to zero: tiny softmax
 * weights would otherwise cost a microcode assist each. */
#ifndef ATTN_FLOAT_MODE_H
#define ATTN_FLOAT_MODE_H

#include <stdbool.h>

#ifdef __x86_64__

#include <fpu_control.h>
#include <xmmintrin.h>

typedef struct {
    unsigned vectors;
    fpu_control_t x87; /* for long double */
} float_mode;

static inline float_mode float_mode_enter(bool task)
{
    float_mode callers = {.vectors = _mm_getcsr()};
    fpu_control_t own = _FPU_DEFAULT;
    _FPU_GETCW(callers.x87);
    _FPU_SETCW(own);
    _mm_setcsr(_MM_MASK_MASK | (task ? _MM_FLUSH_ZERO_ON : 0));
    return callers;
}

static inline void float_mode_leave(const float_mode *callers)
{
    if (callers->x87 != _FPU_DEFAULT) { /* a flag that we raised would otherwise trap */
        __asm__ volatile("fnclex");
        _FPU_SETCW(callers->x87);
    }
    _mm_setcsr(callers->vectors);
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
