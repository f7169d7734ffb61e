/* The vector layer for 64-bit ARM with the dot product extension. */
#pragma once

#include <arm_neon.h>

enum { LANES = 4, ACCUMULATORS = 24, STREAM_TILE = 4, TILE_PANELS = 1, SLAB_TILE = 4 };
enum { FUSED = 1, DOT_WIDE = 1, DOT_SIGNED = 1 };
#include "vector.h"

INLINE vf vf_fma(vf a, vf b, vf c) { return vfmaq_f32(c, a, b); }
INLINE vf vf_max(vf a, vf b) { return vmaxq_f32(a, b); }
INLINE vf vf_min(vf a, vf b) { return vminq_f32(a, b); }
INLINE float vf_sum(vf v) { return vpadds_f32(vadd_f32(vget_low_f32(v), vget_high_f32(v))); }
INLINE float vf_top(vf v) { return vmaxvq_f32(v); }

INLINE vf vf_load_f16(const void *p) { return vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(p))); }
INLINE void vf_store_f16(void *p, vf v) { vst1_u16(p, vreinterpret_u16_f16(vcvt_f16_f32(v))); }
INLINE vi vi_load_u16(const void *p) { return (vi)vmovl_u16(vld1_u16(p)); }

INLINE vi vi_load_i8(const void *p) {
    return vmovl_s16(vget_low_s16(vmovl_s8(vreinterpret_s8_s32(vdup_n_s32(four_codes(p, 0))))));
}

INLINE void vi_store_i8(void *p, vi v) {
    int16x4_t halves = vmovn_s32(v);
    int8x8_t bytes = vmovn_s16(vcombine_s16(halves, halves));
    memcpy(p, &bytes, 4);
}

INLINE vi vi_lookup(const void *table, vi v) {
    return (vi)vqtbl1q_u8(vld1q_u8(table), (uint8x16_t)v);
}

INLINE vi vi_gather(const uint32_t *table, const uint8_t *p, int size) {
    vu words = {0};
    UNROLLED_FOR (int i = 0; i < LANES; i++) words[i] = table[index_at(p, size, i)];
    return (vi)words;
}

INLINE vi vdot(vi sums, vi w, const int8_t *codes, int step) {
    int8x16_t sixteen = vld1q_s8(codes + step / 4 * 16); /* one load serves four steps */
    switch (step % 4) {
    case 0: return vdotq_laneq_s32(sums, (int8x16_t)w, sixteen, 0);
    case 1: return vdotq_laneq_s32(sums, (int8x16_t)w, sixteen, 1);
    case 2: return vdotq_laneq_s32(sums, (int8x16_t)w, sixteen, 2);
    default: return vdotq_laneq_s32(sums, (int8x16_t)w, sixteen, 3);
    }
}

INLINE vi vdot_add(vi totals, vi sums) { return totals + sums; }

INLINE vi vi_load_fours(const uint8_t *p, __attribute__((unused)) size_t stride) {
    return vi_load(p);
}

INLINE vi vi_zip(vi a, vi b, int run, int half) {
    int i = 2 * half;
    return run == 1 ? (vi){a[i], b[i], a[i + 1], b[i + 1]} : (vi){a[i], a[i + 1], b[i], b[i + 1]};
}
