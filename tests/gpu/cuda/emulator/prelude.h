// Goes before a kernel's CUDA source, so that g++ builds it for the emulated lanes of lanes.cpp.

struct alignas(8) uint2 {
    unsigned x, y;
};
struct alignas(16) uint4 {
    unsigned x, y, z, w;
};
struct Index {
    unsigned x, y;
};

extern "C" {
// These never change within a fibre.
__attribute__((const)) Index thread_index(), group_index();

void __syncthreads();
float __shfl_xor_sync(unsigned mask, float value, int lanes);
int atomicAdd(int *shared, int value);
float ptx_cvt_f32_f16(unsigned short a);
unsigned ptx_prmt(unsigned a, unsigned b, unsigned c);
int emulated_dp4a(unsigned a, unsigned b, int c);
void emulated_mma(int m, int k, int *c, const unsigned *a, const unsigned *b);
void emulated_cp_async(void *to, const void *from);
void emulated_cp_async_wait_all();
void ptx_prefetch_l2(const void *a);
}

#define __global__ __attribute__((visibility("hidden"))) // libc has an `advance` too
#define __device__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __shared__ static __attribute__((section("group_memory")))
#define __align__(bytes) __attribute__((aligned(bytes)))
#define threadIdx thread_index()
#define blockIdx group_index()
#define __builtin_assume(condition) (condition)
#define __isGlobal ptx_prefetch_l2 // which checks just that
#define __fmaf_rn __builtin_fmaf
#define __fsqrt_rn __builtin_sqrtf
#define fabsf __builtin_fabsf
#define fmaxf __builtin_fmaxf

inline float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }
inline unsigned __float_as_uint(float value) { return __builtin_bit_cast(unsigned, value); }
inline int __clz(int x) { return x ? __builtin_clz(x) : 32; }

#define ptx_vmad_u32_s32(d, a, b, byte) \
    (d += (unsigned char)(a >> 8 * byte) * (signed char)(b >> 8 * byte))

// An instruction exists only from the architecture that the PTX manual gives for it.
#if __CUDA_ARCH__ >= 610
#define ptx_dp4a_u32_s32 emulated_dp4a
#endif

#if __CUDA_ARCH__ >= 750
inline void ptx_mma_m8n8k16(int *c, unsigned a, unsigned b) { emulated_mma(8, 16, c, &a, &b); }
#endif

#if __CUDA_ARCH__ >= 800
inline void ptx_mma_m16n8k16(int *c, unsigned a0, unsigned a1, unsigned b) {
    unsigned a[] = {a0, a1};
    emulated_mma(16, 16, c, a, &b);
}

inline void ptx_mma_m16n8k32(int *c, unsigned a0, unsigned a1, unsigned a2, unsigned a3,
                             unsigned b0, unsigned b1) {
    unsigned a[] = {a0, a1, a2, a3}, b[] = {b0, b1};
    emulated_mma(16, 32, c, a, b);
}

#define ptx_cp_async_16 emulated_cp_async
#define ptx_cp_async_wait_all emulated_cp_async_wait_all
#endif

#include "entry.h"

// The linker defines these: the ends of the kernel's shared arrays, and of its whole library.
extern "C" __attribute__((weak, visibility("hidden"))) char __start_group_memory[],
    __stop_group_memory[], __ehdr_start[], _end[];

template <auto kernel> struct Caller;
template <class... Parameters, void (*kernel)(Parameters...)> struct Caller<kernel> {
    template <int... i>
    __attribute__((no_sanitize("thread", "alignment"))) static void
    call(const unsigned long *values) {
        kernel(*(const Parameters *)(values + i)...);
    }

    static constexpr Entry entry(int threads) {
        return {call<__integer_pack(int(sizeof...(Parameters)))...>,
                threads,
                {sizeof(Parameters)...},
                {__start_group_memory, __stop_group_memory},
                {__ehdr_start, _end}};
    }
};

#define EXPORT(kernel) extern "C" const Entry entry_##kernel = Caller<kernel>::entry(THREADS);
