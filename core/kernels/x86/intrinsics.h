/* The compiler's intrinsics, and the few instructions that need more than one. The tests replace
 * this file with plain C, and so run every kernel on a CPU that lacks its instructions. */
#ifndef ATTN_INTRINSICS_H
#define ATTN_INTRINSICS_H

#include <immintrin.h>

/* Around these intrinsics, GCC 12 moves each sum to another register and back. */
#define add_i16(sum, x)           __asm__("vpaddw %1, %0, %0" : "+v"(sum) : "v"(x))
#define add_i32(sum, x)           __asm__("vpaddd %1, %0, %0" : "+v"(sum) : "v"(x))
#define add_dots_i16(sum, a, b)   __asm__("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b))
#define add_dots_u8_i8(sum, a, b) __asm__("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b))
#define add_dots_i16_vex(sum, a, b)                                                                \
    __asm__("%{vex%} vpdpwssd %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b))
#define add_dots_u8_i8_vex(sum, a, b)                                                              \
    __asm__("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b))

/* GCC 12 does not know that a tile's load reads memory, and that ldtilecfg reads 64 bytes. */
#define tile_fence()           __asm__ volatile("" ::: "memory")
#define tile_configure(config) __asm__ volatile("ldtilecfg %0" ::"m"(config) : "memory")

#endif
