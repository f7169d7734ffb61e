/* The lane layer for OpenCL 1.2. The kernels are written once over it, in the part of C that OpenCL
 * and CUDA share. Every host's layer defines:
 *
 *     u8 i8 u16 u32 u64, Two, Four  integers; and two or four u32 as x, y, z, w, loaded at once
 *     KERNEL                        before a kernel's name. It runs in groups of THREADS threads
 *     KERNEL_FOR(groups)            the same, with the registers that let so many share a core
 *     INLINE, UNROLLED_FOR, ROLLED_FOR   as on the CPU
 *     GLOBAL, LOCAL                 before a pointer into device memory, or into a group's own
 *     SHARED                        declares a group's memory, aligned to 16, atop a kernel
 *     THREAD, GROUP_X, GROUP_Y      ints: this thread in its group, and that group in the grid
 *     sync_group()                  a barrier, after which all see the group's earlier writes to
 *                                   either memory. Every thread of the group must reach it
 *     end_group()                   last in a kernel that has both barriers and an early return
 *     fmaf, sqrtf, /                correctly rounded. Nothing else may be fused or approximated
 *     fabsf, fmaxf                  as in C
 *     as_float, as_uint             keep the bits
 *     half_to_float(bits)           of the low 16 bits
 *     dot4(values, codes, sum)      sum + four unsigned bytes . four signed bytes
 *     pick_bytes(low, high, picks)  byte i is that one of the eight which nibble i, 0 to 7, names
 *     leading_zeros(u32)
 *     count_up(LOCAL int *)         adds 1 atomically, and returns the old value
 *     prefetch_line(p)              a hint: those 128 bytes are read soon. p must be in a buffer
 *     assume_global(p)              a hint, for a pointer that was kept in the group's memory
 *     sum16(value, scratch)         to each 16 threads in a row, the sum of their values, by
 *                                   adding the upper half to the lower. Every thread of the group
 *                                   must call it, but it is no barrier. scratch is THREADS floats
 *     copy_to_group(to, from)       starts to copy a Four into the group's memory
 *     await_copies()                this thread's copies have ended
 *     ASYNC_COPIES                  1 if those copies can overlap other work, and otherwise 0
 *     HAS_MMA                       1 if the next two exist, and otherwise 0
 *
 * Tensor cores take 32 threads in a row, of which thread 4g + t holds these parts of 16 rows of
 * signed values, 8 tokens of signed codes, and their 16 x 8 sums:
 *
 *     mma16(sums, upper, lower, codes)   16 columns. upper and lower: word t of rows g and g + 8.
 *                                        codes: word t of token g. sums[4]: row g by tokens 2t and
 *                                        2t + 1, and then row g + 8 by the same
 *     mma32(sums, upper, lower, codes)   32 columns, with a Two for each: mma16 of x, and then of y
 */
#pragma OPENCL FP_CONTRACT OFF

typedef uchar u8;
typedef char i8;
typedef ushort u16;
typedef uint u32;
typedef ulong u64;
typedef uint2 Two;
typedef uint4 Four;

#define KERNEL __kernel __attribute__((reqd_work_group_size(THREADS, 1, 1))) void
#define KERNEL_FOR(groups) KERNEL
#define INLINE static inline __attribute__((always_inline))
#define ROLLED_FOR _Pragma("unroll 1") for
#ifdef NO_UNROLLING /* on a CPU, where PoCL takes several times as long to compile unrolled loops */
#define UNROLLED_FOR ROLLED_FOR
#else
#define UNROLLED_FOR _Pragma("unroll") for
#endif
#define GLOBAL __global
#define LOCAL __local
#define SHARED __local __attribute__((aligned(16)))
#define THREAD ((int)get_local_id(0))
#define GROUP_X ((int)get_group_id(0))
#define GROUP_Y ((int)get_group_id(1))
#define ASYNC_COPIES 0
#define HAS_MMA 0

#define sync_group() barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE)
/* Without it, PoCL joins the two exits, and runs the last code for threads that left early. */
#define end_group sync_group
#define fmaf(a, b, c) fma((float)(a), (float)(b), (float)(c))
#define sqrtf sqrt
#define fabsf fabs
#define fmaxf fmax
#define leading_zeros(x) ((int)clz((u32)(x)))
#define count_up atomic_inc
#define prefetch_line(p) ((void)0)
#define assume_global(p) ((void)0)
#define copy_to_group(to, from) (*(to) = *(from))
#define await_copies() ((void)0)

INLINE float half_to_float(u32 bits) {
    u16 low = (u16)bits;
    return vload_half(0, (const half *)&low);
}

INLINE int dot4(u32 values, u32 codes, int sum) {
    int4 products = convert_int4(as_uchar4(values)) * convert_int4(as_char4(codes));
    return sum + products.x + products.y + products.z + products.w;
}

INLINE u32 pick_bytes(u32 low, u32 high, u32 picks) {
    u64 bytes = (u64)high << 32 | low;
    u32 picked = 0;
    UNROLLED_FOR (int i = 0; i < 4; i++)
        picked |= (u32)(bytes >> 8 * (picks >> 4 * i & 7) & 255) << 8 * i;
    return picked;
}

INLINE float sum16(float value, LOCAL float *scratch) {
    scratch[THREAD] = value;
    sync_group();
    float v[16];
    UNROLLED_FOR (int i = 0; i < 16; i++) v[i] = scratch[THREAD / 16 * 16 + i];
    sync_group();
    UNROLLED_FOR (int i = 0; i < 8; i++) v[i] += v[i + 8];
    UNROLLED_FOR (int i = 0; i < 4; i++) v[i] += v[i + 4];
    return (v[0] + v[2]) + (v[1] + v[3]);
}
