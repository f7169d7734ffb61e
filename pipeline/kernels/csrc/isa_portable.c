/* The vector layer in plain GNU C, for any little-endian processor. */
#define TARGET
enum { LANES = 4, ACCUMULATORS = 4, STREAM_TILE = 1, TILE_PANELS = 1, SLAB_TILE = 1 };
enum { FUSED = 0, DOT_WIDE = 0, DOT_SIGNED = 0 };
#include "vector.h"

typedef int16_t vi16 __attribute__((vector_size(16)));
typedef uint16_t vu16 __attribute__((vector_size(16)));
typedef uint8_t vu8 __attribute__((vector_size(16)));

INLINE vf vf_fma(vf a, vf b, vf c) {
#ifdef __FP_FAST_FMAF
    for (int i = 0; i < LANES; i++) c[i] = __builtin_fmaf(a[i], b[i], c[i]);
    return c;
#else
    return a * b + c; /* rounds twice, but emulating one rounding would be many times slower */
#endif
}

INLINE vi pick(vi where, vi yes, vi no) { return (where & yes) | (~where & no); }
INLINE vf vf_max(vf a, vf b) { return (vf)pick(a > b, (vi)a, (vi)b); }
INLINE vf vf_min(vf a, vf b) { return (vf)pick(a < b, (vi)a, (vi)b); }
INLINE float vf_sum(vf v) { return (v[0] + v[2]) + (v[1] + v[3]); }

INLINE float vf_top(vf v) {
    vf two = vf_max(v, (vf){v[2], v[3], v[0], v[1]});
    return two[0] > two[1] ? two[0] : two[1];
}

INLINE vi vi_load_u16(const void *p) {
    uint16_t h[LANES];
    memcpy(h, p, sizeof h);
    return (vi){h[0], h[1], h[2], h[3]};
}

INLINE vi vi_load_i8(const void *p) {
    const int8_t *b = p;
    return (vi){b[0], b[1], b[2], b[3]};
}

INLINE void vi_store_i8(void *p, vi v) {
    for (int i = 0; i < LANES; i++) ((uint8_t *)p)[i] = (uint8_t)v[i];
}

INLINE vf vf_load_f16(const void *p) {
    vi half = vi_load_u16(p), size = half & 0x7FFF;
    vi normal = (size << 13) + (112 << 23) + ((size >= 0x7C00) & (112 << 23));
    vi tiny = (vi)(vf_from(size) * 0x1p-24f);
    return (vf)(pick(size < 0x400, tiny, normal) | vi_shift(half & 0x8000, 16));
}

/* Takes values within the range of f16, or NaN. */
INLINE void vf_store_f16(void *p, vf v) {
    vi size = (vi)v & 0x7FFFFFFF;
    vi normal = (size - (112 << 23) + 0xFFF + (size >> 13 & 1)) >> 13;
    vi tiny = (vi)((vf)size + 0.5f) - 0x3F000000; /* the addition rounds to a multiple of 2^-24 */
    vi half = pick(size < (113 << 23), tiny, pick(v == v, normal, (vi){0} + 0x7E00));
    half |= vi_shift((vi)v, -16) & 0x8000;
    for (int i = 0; i < LANES; i++) ((uint16_t *)p)[i] = (uint16_t)half[i];
}

KERNEL vi vi_lookup(const void *table, vi v) {
    vu8 bytes = (vu8)v;
    for (int i = 0; i < 16; i++) bytes[i] = ((const uint8_t *)table)[bytes[i]];
    return (vi)bytes;
}

INLINE vi vi_gather(const uint32_t *table, const uint8_t *p, int size) {
    vu words = {0};
    UNROLLED_FOR (int i = 0; i < LANES; i++) words[i] = table[index_at(p, size, i)];
    return (vi)words;
}

INLINE vi vdot(vi sums, vi w, const int8_t *codes, int step) {
    vu16 four = (vu16)((vi){0} + four_codes(codes, step));
    vi16 even = (vi16)(four << 8) >> 8, odd = (vi16)four >> 8;
    return (vi)((vi16)sums + ((vi16)w & 0xFF) * even + (vi16)((vu16)w >> 8) * odd);
}

INLINE vi vdot_add(vi totals, vi sums) {
    return totals + (vi_shift(sums, 16) >> 16) + (sums >> 16);
}

INLINE vi vi_load_fours(const uint8_t *p, __attribute__((unused)) size_t stride) {
    return vi_load(p);
}

INLINE vi vi_zip(vi a, vi b, int run, int half) {
    int i = 2 * half;
    return run == 1 ? (vi){a[i], b[i], a[i + 1], b[i + 1]} : (vi){a[i], a[i + 1], b[i], b[i + 1]};
}

#include "kernel_table.h"
const Kernels portable_kernels = KERNEL_TABLE("portable");
