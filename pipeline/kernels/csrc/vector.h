/* The types of the vector layer. An instruction set defines the following, then includes this:
 *
 *     TARGET        the attribute that enables it for a function
 *     LANES         32-bit lanes in a vector: 4, 8 or 16
 *     ACCUMULATORS  vectors that a tile may keep in registers
 *     STREAM_TILE   the most tokens in a tile of quantised weights read from memory: 1, 4 or 8
 *     SLAB_TILE     tokens in a tile of expanded weights
 *     TILE_PANELS   panels in such tiles: 1 or 2
 *     FUSED         whether vf_fma is sure to round only once
 *     DOT_WIDE      whether vdot sums in 32 bits. If not, it sums in two 16-bit halves of a lane
 *     DOT_SIGNED    whether vdot reads weights as signed bytes
 *
 * and then these functions; C's operators do the rest.
 *
 *     vf_fma(a, b, c)             a * b + c
 *     vf_max(a, b), vf_min(a, b)  b if it is NaN
 *     vf_sum(v), vf_top(v)        across lanes. The sum keeps adding the upper half to the lower
 *     vf_load_f16, vf_store_f16   LANES values, rounded to nearest even
 *     vi_load_i8, vi_load_u16     LANES integers, widened
 *     vi_store_i8                 the low byte of each lane
 *     vi_load_fours(p, stride)    each four lanes from a place of their own, `stride` bytes apart
 *     vi_zip(a, b, run, half)     in each four lanes, that half of a and of b, `run` lanes in turn
 *     vi_lookup(table, v)         each byte, 0 to 15, replaced from a table
 *     vi_gather(table, p, size)   words of a table, at the `size`-byte indices p[0], p[4] and on
 *     vdot(sums, w, codes, step)  in each lane, sums + (4 bytes of w) . codes[4 * step ...]
 *     vdot_add(totals, sums)      32-bit totals plus vdot's sums
 *
 * One that defines DOT_SQUARES has four lanes, and also multiplies two rows by two tokens:
 *
 *     vdot_square(sums, w, first, second)  lane 2t + r gains (half r of w) . (8 codes of token t)
 */
#pragma once

#include <string.h>

#include "kernels.h"

#define INLINE ALWAYS_INLINE TARGET
#define KERNEL static __attribute__((noinline)) TARGET

enum { PARTS = PANEL / LANES }; /* vectors that hold 16 values */

typedef float vf __attribute__((vector_size(4 * LANES)));
typedef int32_t vi __attribute__((vector_size(4 * LANES)));
typedef uint32_t vu __attribute__((vector_size(4 * LANES)));

INLINE vf vf_all(float x) { return x - (vf){0}; }

INLINE vf vf_load(const void *p) {
    vf v;
    memcpy(&v, p, sizeof v);
    return v;
}

INLINE void vf_store(void *p, vf v) { memcpy(p, &v, sizeof v); }
INLINE vi vi_load(const void *p) { return (vi)vf_load(p); }
INLINE void vi_store(void *p, vi v) { vf_store(p, (vf)v); }
INLINE vf vf_from(vi v) { return __builtin_convertvector(v, vf); }
INLINE vi vi_shift(vi v, int left) { return (vi)(left < 0 ? (vu)v >> -left : (vu)v << left); }
INLINE vi vi_mask_bytes(vi v, unsigned mask) { return (vi)((vu)v & mask * 0x01010101u); }

/* Makes the value here and now, in a register. With only 16 of those, the compiler would otherwise
 * reorder a tile and spill its sums, or load its weights again for each token. */
INLINE vi vi_pin(vi v) {
#ifdef FEW_REGISTERS
    __asm__ volatile("" : "+x"(v));
#endif
    return v;
}

/* Lanes 2i and 2i + 1 change places. */
INLINE vf vf_swap_pairs(vf v) {
    typedef uint64_t pairs __attribute__((vector_size(4 * LANES)));
    return (vf)((pairs)v << 32 | (pairs)v >> 32);
}

INLINE vf vf_abs(vf v) { return (vf)((vi)v & 0x7FFFFFFF); }

INLINE size_t index_at(const uint8_t *p, int size, int lane) {
    uint16_t index;
    if (size == 1) return p[4 * lane];
    memcpy(&index, p + 4 * lane, 2);
    return index;
}

INLINE int32_t four_codes(const int8_t *codes, int step) {
    int32_t word;
    memcpy(&word, codes + 4 * step, 4);
    return word;
}
