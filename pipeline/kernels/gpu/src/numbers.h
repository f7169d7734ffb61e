/* The arithmetic that all kernels share. Each function takes the very steps of its twin in
 * csrc/kernel_rows.h, so it rounds alike. lanes_opencl.h describes the layer underneath. */

enum { BLOCK = 32, ROUNDER_BITS = 0x4B400000 };
#define ROUNDER 12582912.0f
#define LOG2_E 1.44269504f
#define MINUS_INFINITY as_float(0xFF800000u)
#define NOT_A_NUMBER as_float(0x7FC00000u)

/* Unsigned, so that a power of two makes it a shift. */
INLINE int ceil_div(u32 n, u32 unit) { return (n + unit - 1) / unit; }

/* A GPU has no instruction for this, so it pays to skip the usual divisor of 1. */
INLINE int quotient(int n, int by) { return by > 1 ? n / by : n; }

INLINE int least(int a, int b) { return a < b ? a : b; }
INLINE int most(int a, int b) { return a > b ? a : b; }

/* Both give b if either is NaN. */
INLINE float larger(float a, float b) { return a > b ? a : b; }
INLINE float smaller(float a, float b) { return a < b ? a : b; }

/* For up to 22 bits. An addition is quicker than a conversion. */
INLINE float small_float(int n) { return as_float((u32)(ROUNDER_BITS + n)) - ROUNDER; }

/* 2^x for x <= 100, and 0 below -80. */
INLINE float power_of_two(float x) {
    float rounded = x + ROUNDER, rest = x - (rounded - ROUNDER);
    float sum = fmaf(1.5403530e-4f, rest, 1.3333558e-3f);
    sum = fmaf(sum, rest, 9.6181291e-3f);
    sum = fmaf(sum, rest, 5.5504109e-2f);
    sum = fmaf(sum, rest, 0.24022651f);
    sum = fmaf(sum, rest, 0.69314718f);
    sum = fmaf(sum, rest, 1.0f);
    return x < -80.0f ? 0.0f : sum * as_float((as_uint(rounded) << 23) + (127u << 23));
}

INLINE float power_of_e(float x) { return power_of_two(smaller(100.0f, x * LOG2_E)); }

/* As in csrc/kernel_recurrent.h. */
#define NEGLIGIBLE 9.094947017729282e-13f /* 2^-40 */
INLINE float unless_negligible(float x) { return fabsf(x) < NEGLIGIBLE ? 0.0f : x; }
INLINE float scan_exp(float x) { return power_of_two(smaller(60.0f, x * LOG2_E)); }
INLINE float scan_silu(float x) { return x / (1.0f + scan_exp(-x)); }

INLINE float scan_softplus(float x) {
    float e = scan_exp(-fabsf(x)), u = unless_negligible(e / (2.0f + e)), sum = 0;
    UNROLLED_FOR (int n = 15; n > 0; n -= 2) sum = fmaf(sum, u * u, 2.0f / (float)n);
    return fmaf(sum, u, larger(0.0f, x));
}

/* Saturates. It is integer code, since drivers may fold a multiplication into a conversion. */
INLINE u32 float_to_half(float x) {
    u32 bits = as_uint(smaller(65504.0f, larger(-65504.0f, x))), size = bits & 0x7FFFFFFF;
    u32 normal = (size - (112 << 23) + 0xFFF + (size >> 13 & 1)) >> 13;
    u32 tiny = as_uint(as_float(size) + 0.5f) - 0x3F000000;
    return (size < 113 << 23 ? tiny : size <= 0x7F800000 ? normal : 0x7E00) | (bits >> 16 & 0x8000);
}

enum { NO_ACTIVATION, SILU, GELU_TANH, CLAMPED, CLAMPED_SILU, GELU, RELU2 };

INLINE float soft_capped(float x, float cap) {
    float e = power_of_e(fabsf(x) / cap * -2.0f);
    return as_float(as_uint((1.0f - e) / (1.0f + e) * cap) | (as_uint(x) & 0x80000000u));
}

INLINE float relu2(float x) { return larger(0.0f, x) * larger(0.0f, x); }

INLINE float gelu(float x) {
    float size = smaller(6.0f, fabsf(x)), tail = fmaf(5.00683e-6f, size, -2.0888988e-5f);
    tail = fmaf(tail, size, -5.4076299e-4f);
    tail = fmaf(tail, size, 7.5958151e-3f);
    tail = fmaf(tail, size, -0.052865747f);
    tail = fmaf(tail, size, -0.45908809f);
    tail = fmaf(tail, size, -1.1511182f);
    return fmaf(-size, power_of_two(fmaf(tail, size, -1.0f)), larger(0.0f, x));
}

/* For all kinds but RELU2. */
INLINE float activate(int kind, float limit, float gate, float up) {
    if (kind == GELU) return gelu(gate) * up;
    float odds = gate;
    if (kind == GELU_TANH) odds = gate * (gate * gate * 0.07135481f + 1.59576912f);
    if (kind == CLAMPED || kind == CLAMPED_SILU) {
        odds = gate = smaller(limit, gate);
        up = smaller(limit, larger(-limit, up));
    }
    if (kind == CLAMPED) up += 1.0f, odds = gate * 1.702f;
    return gate / (1.0f + power_of_e(-odds)) * up;
}

/* A sum of squares is 16 chains, of every 16th value. This is the chain of one of 16 threads. */
INLINE float chain_of_squares(GLOBAL const float *x, int count) {
    float sum = 0;
    for (int i = THREAD % 16; i < count; i += 16) sum = fmaf(x[i], x[i], sum);
    return sum;
}

/* What a norm multiplies by. `total` holds the squares of all whole sixteens. */
INLINE float inverse_rms(float total, GLOBAL const float *x, int count, float eps) {
    ROLLED_FOR (int i = count / 16 * 16; i < count; i++) total += x[i] * x[i];
    return as_uint(total) == 0x7F800000 ? NOT_A_NUMBER : 1.0f / sqrtf(total / (float)count + eps);
}

/* The same, by 16 threads for each x. All of the group call it; with a count of 0 they idle. */
INLINE float inverse_rms_by_16(GLOBAL const float *x, int count, float eps, LOCAL float *scratch) {
    return inverse_rms(sum16(chain_of_squares(x, count / 16 * 16), scratch), x, count, eps);
}

/* 32 values as int8. In memory it is BLOCK_FOURS Fours: two of codes, and one with the scale, the
 * sum of the codes, and the sums of their halves. */
enum { BLOCK_FOURS = 3 };

typedef struct {
    u32 codes[8];
    float scale;
    int sums[2];
} Quantised;

INLINE Four four_of(u32 x, u32 y, u32 z, u32 w) {
    Four four;
    four.x = x, four.y = y, four.z = z, four.w = w;
    return four;
}

INLINE void spread_four(Four four, u32 *words) {
    words[0] = four.x, words[1] = four.y, words[2] = four.z, words[3] = four.w;
}

INLINE Quantised quantise(const float *x, bool bound_pairs) {
    float top = 0, check = 0; /* a NaN that the maximum passes over reaches `check` */
    UNROLLED_FOR (int i = 0; i < BLOCK; i += 2) {
        float pair = fmaxf(fabsf(x[i]), fabsf(x[i + 1]));
        top = fmaxf(top, bound_pairs ? fmaxf(pair, fabsf(x[i] + x[i + 1])) : pair);
    }
    float inverse = top > 1e-30f ? 127.0f / top : 0.0f;
    Quantised q;
    UNROLLED_FOR (int word = 0; word < 8; word++) q.codes[word] = 0;
    UNROLLED_FOR (int i = 0; i < BLOCK; i++) {
        float rounded = x[i] * inverse + ROUNDER;
        q.codes[i / 4] |= (as_uint(rounded) & 255) << i % 4 * 8;
        check += rounded;
    }
    q.scale = check == check ? top * (1.0f / 127) : NOT_A_NUMBER;
    q.sums[0] = q.sums[1] = 0;
    UNROLLED_FOR (int word = 0; word < 8; word++) {
        if (check != check) q.codes[word] = 0;
        q.sums[word / 4] = dot4(0x01010101, q.codes[word], q.sums[word / 4]);
    }
    return q;
}

/* A block of a product's input. */
INLINE void store_quantised(GLOBAL Four *to, const float *x) {
    Quantised q = quantise(x, true);
    to[0] = four_of(q.codes[0], q.codes[1], q.codes[2], q.codes[3]);
    to[1] = four_of(q.codes[4], q.codes[5], q.codes[6], q.codes[7]);
    to[2] = four_of(as_uint(q.scale), q.sums[0] + q.sums[1], q.sums[0], q.sums[1]);
}

/* Block `block` of some floats that a kernel has just made, for the product that follows it. */
INLINE void quantise_result(GLOBAL Four *quantised, GLOBAL const float *floats, u64 block) {
    u32 bits[BLOCK];
    float x[BLOCK];
    UNROLLED_FOR (int i = 0; i < BLOCK / 4; i++)
        spread_four(((GLOBAL const Four *)floats)[block * (BLOCK / 4) + i], bits + 4 * i);
    UNROLLED_FOR (int i = 0; i < BLOCK; i++) x[i] = as_float(bits[i]);
    store_quantised(quantised + block * BLOCK_FOURS, x);
}
