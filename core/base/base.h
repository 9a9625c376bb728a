/* Small helpers that every file of the project may use. */
#ifndef ATTN_BASE_H
#define ATTN_BASE_H

#include "core/attn.h"

#include <time.h>

#define COUNT(array) (sizeof(array) / sizeof((array)[0]))

/* Returns from the calling function unless `call` gives ATTN_OK. */
#define TRY(call)                                                                                  \
    do {                                                                                           \
        attn_status try_status = (call);                                                           \
        if (try_status != ATTN_OK)                                                                 \
            return try_status;                                                                     \
    } while (0)

/* Tells the static analyzer, which sees one file at a time, what attn_fail returns. */
#ifdef __clang_analyzer__
static inline attn_status second(attn_status ignored, attn_status status)
{
    (void)ignored;
    return status;
}
#define attn_fail(error, status, ...) second(attn_fail(error, status, __VA_ARGS__), status)
#endif

enum { CACHE_LINE = 64 };

/* The sizes of a cache at one of its layers. */
typedef struct attn_cache_geometry {
    int64_t layers, kv_heads, head_dim, value_dim;
    attn_dtype dtype;
} attn_cache_geometry;

static inline int64_t min64(int64_t a, int64_t b)
{
    return a < b ? a : b;
}
static inline int64_t max64(int64_t a, int64_t b)
{
    return a > b ? a : b;
}
static inline int64_t clamp64(int64_t x, int64_t low, int64_t high)
{
    return min64(max64(x, low), high);
}

/* For a >= 0 and b > 0. */
static inline int64_t ceil_div(int64_t a, int64_t b)
{
    return a / b + (a % b != 0);
}
static inline int64_t round_up(int64_t a, int64_t multiple)
{
    return ceil_div(a, multiple) * multiple;
}

/* A word whose lowest `count` bits are set; `count` is clamped to 0..64. */
static inline uint64_t low_bits(int64_t count)
{
    return count >= 64 ? UINT64_MAX : (UINT64_C(1) << max64(count, 0)) - 1;
}

static inline double round_to(attn_dtype dtype, double value)
{
    uint64_t element;
    attn_store(&element, dtype, 0, value);
    return attn_load(&element, dtype, 0);
}

static inline bool is_fp8(attn_dtype dtype)
{
    return dtype == ATTN_F8_E4M3 || dtype == ATTN_F8_E5M2;
}

/* A dtype's name as a precision or a cache's format, where i8 is spelt int8. */
static inline const char *arithmetic_name(attn_dtype dtype)
{
    return dtype == ATTN_I8 ? "int8" : attn_dtype_name(dtype);
}

static inline int64_t now_ns(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * INT64_C(1000000000) + now.tv_nsec;
}

/* A moment this far ahead, for waits on CLOCK_MONOTONIC. */
static inline struct timespec timespec_in(int64_t ns)
{
    int64_t then = now_ns() + ns;
    return (struct timespec){then / 1000000000, then % 1000000000};
}

static inline double ms_since(int64_t start_ns)
{
    return (double)(now_ns() - start_ns) * 1e-6;
}

static inline attn_status out_of_memory(attn_error *error)
{
    return attn_fail(error, ATTN_NO_MEMORY, NULL, "out of memory");
}

#endif
