/* The lane layer for CUDA, from sm_60 on. lanes_opencl.h says what a lane layer defines.
 *
 * It must be compiled with -fmad=false, exact division and square roots, and no flushing to zero.
 */
typedef unsigned char u8;
typedef signed char i8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;
typedef uint2 Two;
typedef uint4 Four;

#define KERNEL extern "C" __global__ void __launch_bounds__(THREADS)
#define KERNEL_FOR(groups) extern "C" __global__ void __launch_bounds__(THREADS, groups)
#define INLINE static __device__ __forceinline__
#define UNROLLED_FOR _Pragma("unroll") for
#define ROLLED_FOR _Pragma("unroll 1") for
#define GLOBAL
#define LOCAL
#define SHARED __shared__ __align__(16)
#define THREAD ((int)threadIdx.x)
#define GROUP_X ((int)blockIdx.x)
#define GROUP_Y ((int)blockIdx.y)
#define ASYNC_COPIES (__CUDA_ARCH__ >= 800)
#define HAS_MMA (__CUDA_ARCH__ >= 750)

/* Each of these is one PTX instruction, with its operands in the manual's order. A build that
 * emulates a GPU defines them itself, and runs all that follows them as it is. */
#ifdef __CUDACC__
INLINE float ptx_cvt_f32_f16(u16 a) {
    float d;
    asm("cvt.f32.f16 %0, %1;" : "=f"(d) : "h"(a));
    return d;
}

INLINE u32 ptx_prmt(u32 a, u32 b, u32 c) {
    u32 d;
    asm("prmt.b32 %0, %1, %2, %3;" : "=r"(d) : "r"(a), "r"(b), "r"(c));
    return d;
}

INLINE int ptx_dp4a_u32_s32(u32 a, u32 b, int c) {
    int d;
    asm("dp4a.u32.s32 %0, %1, %2, %3;" : "=r"(d) : "r"(a), "r"(b), "r"(c));
    return d;
}

#define ptx_vmad_u32_s32(d, a, b, byte) \
    asm("vmad.s32.u32.s32 %0, %1.b" #byte ", %2.b" #byte ", %0;" : "+r"(d) : "r"(a), "r"(b))

INLINE void ptx_mma_m8n8k16(int *c, u32 a, u32 b) {
    asm volatile("mma.sync.aligned.m8n8k16.row.col.s32.s8.s8.s32 {%0, %1}, {%2}, {%3}, {%0, %1};"
                 : "+r"(c[0]), "+r"(c[1])
                 : "r"(a), "r"(b));
}

INLINE void ptx_mma_m16n8k16(int *c, u32 a0, u32 a1, u32 b) {
    asm volatile("mma.sync.aligned.m16n8k16.row.col.s32.s8.s8.s32 "
                 "{%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
                 : "+r"(c[0]), "+r"(c[1]), "+r"(c[2]), "+r"(c[3])
                 : "r"(a0), "r"(a1), "r"(b));
}

INLINE void ptx_mma_m16n8k32(int *c, u32 a0, u32 a1, u32 a2, u32 a3, u32 b0, u32 b1) {
    asm volatile("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 "
                 "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
                 : "+r"(c[0]), "+r"(c[1]), "+r"(c[2]), "+r"(c[3])
                 : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1));
}

INLINE void ptx_cp_async_16(void *to, const void *from) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;"
                 :
                 : "r"((u32)__cvta_generic_to_shared(to)), "l"(__cvta_generic_to_global(from))
                 : "memory");
}

INLINE void ptx_cp_async_wait_all() { asm volatile("cp.async.wait_all;" : : : "memory"); }

INLINE void ptx_prefetch_l2(const void *a) {
    asm volatile("prefetch.global.L2 [%0];" : : "l"(__cvta_generic_to_global(a)));
}
#endif

#define sync_group() __syncthreads()
#define end_group() ((void)0)
#define fmaf(a, b, c) __fmaf_rn(a, b, c)
#define sqrtf __fsqrt_rn
#define as_float(bits) __uint_as_float(bits)
#define as_uint(value) __float_as_uint(value)
#define half_to_float(bits) ptx_cvt_f32_f16((u16)(bits))
#define pick_bytes ptx_prmt
#define leading_zeros(x) __clz((int)(x))
#define count_up(counter) atomicAdd(counter, 1)
#define prefetch_line ptx_prefetch_l2
#define assume_global(p) __builtin_assume(__isGlobal(p))

#if ASYNC_COPIES
#define copy_to_group ptx_cp_async_16
#define await_copies ptx_cp_async_wait_all
#else
#define copy_to_group(to, from) (*(to) = *(from))
#define await_copies() ((void)0)
#endif

INLINE int dot4(u32 values, u32 codes, int sum) {
#if __CUDA_ARCH__ >= 610
    return ptx_dp4a_u32_s32(values, codes, sum);
#else
    /* It picks its own bytes. Unpacked ones would take four times the registers. */
    ptx_vmad_u32_s32(sum, values, codes, 0);
    ptx_vmad_u32_s32(sum, values, codes, 1);
    ptx_vmad_u32_s32(sum, values, codes, 2);
    ptx_vmad_u32_s32(sum, values, codes, 3);
    return sum;
#endif
}

/* Both threads of a pair add the same two numbers, so all 16 end with the same bits. */
INLINE float sum16(float value, float *scratch) {
    UNROLLED_FOR (int half = 8; half > 0; half /= 2)
        value += __shfl_xor_sync(0xffffffffu, value, half);
    return value;
}

#if HAS_MMA
INLINE void mma16(int *sums, u32 upper, u32 lower, u32 codes) {
#if __CUDA_ARCH__ >= 800
    ptx_mma_m16n8k16(sums, upper, lower, codes);
#else
    ptx_mma_m8n8k16(sums, upper, codes);
    ptx_mma_m8n8k16(sums + 2, lower, codes);
#endif
}

INLINE void mma32(int *sums, Two upper, Two lower, Two codes) {
#if __CUDA_ARCH__ >= 800
    ptx_mma_m16n8k32(sums, upper.x, lower.x, upper.y, lower.y, codes.x, codes.y);
#else
    mma16(sums, upper.x, lower.x, codes.x);
    mma16(sums, upper.y, lower.y, codes.y);
#endif
}
#endif
