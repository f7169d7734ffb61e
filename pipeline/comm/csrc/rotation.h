/* An orthogonal transform for any width: fixed signs, then passes of sums and differences.
 * Each output mixes 64 inputs from all along the row. Either direction multiplies lengths by 8. */
#pragma once
#include "bits.h"

enum { PASSES = 6 };
#define ROOT_TWO 1.41421356f

INLINE uint32_t bits_of(float x) {
    uint32_t bits;
    memcpy(&bits, &x, 4);
    return bits;
}

INLINE float float_of(uint32_t bits) {
    float x;
    memcpy(&x, &bits, 4);
    return x;
}

INLINE void flip_signs(float *x, int n) {
    for (uint32_t i = 0, hash = 0; i < (uint32_t)n; i++, hash += 0x9E3779B1u)
        x[i] = float_of(bits_of(x[i]) ^ ((hash ^ hash >> 15) * 0x85EBCA6Bu & 0x80000000u));
}

/* An odd row's last value has no partner. It goes to the front, and gets one in the next pass. */
INLINE void mix(const float *restrict in, float *restrict out, ptrdiff_t n) {
    if (n & 1) *out++ = in[n - 1] * ROOT_TWO;
    for (ptrdiff_t i = 0, half = n / 2; i < half; i++) {
        out[2 * i] = in[i] + in[half + i];
        out[2 * i + 1] = in[i] - in[half + i];
    }
}

INLINE void unmix(const float *restrict in, float *restrict out, ptrdiff_t n) {
    if (n & 1) out[n - 1] = *in++ * ROOT_TWO;
    for (ptrdiff_t i = 0, half = n / 2; i < half; i++) {
        out[i] = in[2 * i] + in[2 * i + 1];
        out[half + i] = in[2 * i] - in[2 * i + 1];
    }
}

INLINE void rotate(float *x, float *spare, int n) {
    flip_signs(x, n);
    for (int pass = 0; pass < PASSES; pass += 2) mix(x, spare, n), mix(spare, x, n);
}

INLINE void rotate_back(float *x, float *spare, int n) {
    for (int pass = 0; pass < PASSES; pass += 2) unmix(x, spare, n), unmix(spare, x, n);
    flip_signs(x, n);
}
