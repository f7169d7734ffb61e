/* The hot loops, compiled once for each instruction set.
 *
 * Every float sum runs in an order that depends only on column and position numbers: not on the
 * batch, the tile, the thread or the vector width. Integer sums are exact. So results are
 * bit-identical however the work is cut, on every instruction set that has fused multiply-add.
 * The compiler must not contract or reorder float arithmetic (-ffp-contract=off).
 */
#pragma once

#include "attention.h"
#include "forms.h"
#include "recurrent.h"

/* A float from 2^23 to 2^24 holds an integer in its low bits. So adding ROUNDER to a small float
 * rounds it to nearest even, and adding a small integer to ROUNDER_BITS converts it to a float. */
#define ROUNDER 12582912.0f
enum { ROUNDER_BITS = 0x4B400000 };

/* 32 activations as int8, for weights of one form. The scale is such that codes 2i and 2i + 1 also
 * sum to at most 128 in size. Their products with two unsigned bytes then fit 16 bits, and that
 * halves the work on processors with no 8-bit dot product. */
typedef struct {
    int8_t codes[BLOCK];
    float scale;           /* NaN if an activation was not finite */
    union {                /* for each of the form's groups */
        int32_t starts[2]; /* with a zero: ROUNDER_BITS - zero * (the sum of the codes) */
        float sums[2];     /* with offsets: the sum of the codes */
    };
} QuantBlock;

/* What a QuantBlock is on every instruction set and for every form. */
typedef struct {
    int8_t codes[BLOCK];
    float scale;
} PackedBlock;

/* The input of a product, as matrices of one form read it. */
typedef struct {
    FormId form;
    int tokens, blocks;
    const int32_t *rows; /* the row that each token is in, or NULL if they are in order */
    union {
        float *values;         /* for float forms: [tokens][float_stride(blocks) * BLOCK] */
        QuantBlock *quantised; /* for the others: [tokens][blocks] */
    };
} Activations;

enum {
    PASS_TOKENS = 128, /* the most tokens in one Activations */
    SPARE_TOKENS = 11, /* a product's last tile may run on this far, so `out` needs the room */
};

/* As Activation in interface.py, and then its PLAIN_ACTIVATIONS. From RELU2 on there is no gate. */
typedef struct {
    enum {
        SILU,
        GELU_TANH,
        CLAMPED,
        CLAMPED_SILU,
        GELU,
        RELU2,
        PLAIN_GELU,
        PLAIN_GELU_TANH,
        PLAIN_QUICK_GELU,
        PLAIN_SILU,
        PLAIN_RELU
    } kind;
    float limit;
} Activation;

typedef struct {
    /* May be in place. */
    void (*layer_norm)(const float *x, const float *weight, const float *bias, float eps, int count,
                       float *out);
    /* In place, for a multiple of 16 values. */
    void (*activate)(Activation activation, float *x, int count);
} EncoderKernels;

typedef struct {
    const char *name;
    /* out = x / rms(x) * weight; may be in place */
    void (*rms_norm)(const float *x, const float *weight, float eps, int count, float *out);
    /* Block i of x goes to out[i * stride]. */
    void (*quantise)(FormId form, const float *x, int blocks, QuantBlock *out, size_t stride);
    void (*unpack)(FormId form, const PackedBlock *x, int blocks, QuantBlock *out);
    /* gate = activation(gate, up), for a multiple of 16 values. RELU2 reads `gate` alone. */
    void (*activate)(Activation activation, float *gate, const float *up, int count);
    /* x = cap * tanh(x / cap), for a multiple of 16 values */
    void (*soft_cap)(float *x, float cap, int count);
    /* x = e^((x - shift) * factor), at most 2^100, for a multiple of 16 values */
    void (*exponentiate)(float *x, float shift, float factor, int count);
    /* out[token * BLOCK + row] += the row times the token, for the 32 rows of two panels */
    void (*multiply)(FormId form, const Panel panels[2], const Activations *x, float *out);
    /* One row of a panel as floats, padded to whole blocks. */
    void (*dequantise)(FormId form, const Panel *panel, int blocks, int row, float *out);
    /* A panel's chunk from its block `first` on, out of 16 stored rows. */
    void (*pack)(FormId form, const uint8_t *stored, size_t stride, Panel panel, int first);
    AttentionKernels attention;
    RecurrentKernels recurrent;
    EncoderKernels encoder;
} Kernels;

/* Older compilers come with assemblers that lack these instructions. */
#if defined(__x86_64__) && (__GNUC__ >= 11 || __clang_major__ >= 13)
#define HAS_AVX_VNNI 1
#elif defined(__aarch64__) && (__GNUC__ >= 11 || __clang_major__ >= 16)
#define HAS_I8MM 1
#endif

/* The i-th best kernels that this processor runs, or NULL past the last. */
const Kernels *usable_kernels(int i);
