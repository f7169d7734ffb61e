// Emulated lanes. A group's threads are fibres, which switch at barriers and warp instructions.
//
// Kernels are built with -fsanitize=thread but without its library, so that each of their loads
// and stores calls this file, which checks it for bounds and races.
#include "lanes.h"

#include <setjmp.h>
#include <sys/mman.h>
#include <ucontext.h>

#include <algorithm>
#include <cmath>
#include <cstdarg>
#include <cstring>
#include <map>
#include <numeric>
#include <random>
#include <vector>

namespace {

constexpr int MOST_THREADS = 1024, WARP = 32;
constexpr size_t STACK_BYTES = (128 << 10) + 320; // uneven, or all would share their cache sets
constexpr uint16_t SEVERAL = 0xffff, ATOMIC = 0xfffe, IN_FLIGHT = 0xfffd; // in place of a thread

struct Copy {
    char *to;
    const char *from;
};

struct Lane {
    jmp_buf start, resume;
    int instruction; // the one for its whole warp at which it waits
    uint32_t a[4], b[2];
    int32_t c[4];
    std::vector<Copy> copies;
};

Lane lanes[MOST_THREADS];
char *stacks;
jmp_buf scheduler;
std::minstd_rand shuffler(1);

// The launch that is running.
const Entry *kernel;
const unsigned long *kernel_arguments;
const void *kernel_owner;
Fault fault;
unsigned group_x, group_y;
int thread, ready[MOST_THREADS], ready_count, at_barrier, at_warp[MOST_THREADS / WARP], ended;
uint32_t now, group_began, launch_began, counting_began;

std::map<const char *, Allocation> allocations;
Allocation *recent[4];
std::vector<History> shared_history;

void *map_zeros(size_t size) {
    int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
    return mmap(nullptr, size, PROT_READ | PROT_WRITE, flags, -1, 0);
}

[[noreturn]] void fail(decltype(Fault::kind) kind, const char *format, ...) {
    char cause[200], place[80];
    va_list values;
    va_start(values, format);
    vsnprintf(cause, sizeof cause, format, values);
    va_end(values);
    snprintf(place, sizeof place, " (thread %d of group %u, %u)", thread, group_x, group_y);
    fault = {kind, std::string(cause) + place};
    _longjmp(scheduler, 1);
}

// ---- Fibres

[[noreturn]] void run_another() {
    if (ready_count == 0) {
        if (ended < kernel->threads)
            fail(Fault::other, "not every thread reaches a barrier or a warp instruction");
        _longjmp(scheduler, 1);
    }
    int &chosen = ready[shuffler() % ready_count];
    thread = chosen;
    chosen = ready[--ready_count];
    _longjmp(lanes[thread].resume, 1);
}

void yield() {
    if (!_setjmp(lanes[thread].resume)) run_another();
}

void wake(int first, int count) {
    std::iota(ready + ready_count, ready + ready_count + count, first);
    ready_count += count;
}

void fibre() {
    if (!_setjmp(lanes[thread].start)) _longjmp(scheduler, 1);
    kernel->run(kernel_arguments);
    ended++;
    run_another();
}

// swapcontext makes a system call, so contexts only start the fibres, and longjmp switches them.
void create_fibres() {
    stacks = (char *)map_zeros(MOST_THREADS * STACK_BYTES);
    for (thread = 0; thread < MOST_THREADS; thread++) {
        ucontext_t context;
        getcontext(&context);
        context.uc_stack = {stacks + thread * STACK_BYTES, 0, STACK_BYTES};
        makecontext(&context, fibre, 0);
        if (!_setjmp(scheduler)) setcontext(&context);
    }
}

void run_group() {
    group_began = ++now;
    std::fill(kernel->shared.start, kernel->shared.stop, -1);
    ready_count = at_barrier = ended = 0;
    memset(at_warp, 0, sizeof at_warp);
    for (int i = 0; i < kernel->threads; i++) {
        memcpy(lanes[i].resume, lanes[i].start, sizeof(jmp_buf));
        lanes[i].copies.clear();
    }
    wake(0, kernel->threads);
    if (!_setjmp(scheduler)) run_another();
}

// The last of 32 threads to arrive does the instruction for them all.
template <class Execute> void in_warp(int instruction, Execute execute) {
    int first = thread / WARP * WARP;
    lanes[thread].instruction = instruction;
    if (++at_warp[first / WARP] == WARP) {
        for (int i = first; i < first + WARP; i++)
            if (lanes[i].instruction != instruction)
                fail(Fault::other, "the threads of a warp are at different instructions");
        at_warp[first / WARP] = 0;
        execute(lanes + first);
        wake(first, WARP);
    }
    yield();
}

// ---- Memory

bool holds(Range range, const char *start, size_t size) {
    return start >= range.start && start + size <= range.stop;
}

Allocation &device_memory(const char *start, size_t size) {
    Allocation *found = find_allocation(start, size);
    if (!found || found->owner != kernel_owner)
        fail(Fault::stray, "%zu bytes at %p are in no buffer", size, start);
    return *found;
}

void access_shared(const char *start, size_t size, bool writes, uint16_t who) {
    size_t offset = start - kernel->shared.start;
    for (History *byte = &shared_history[offset], *end = byte + size; byte < end; byte++) {
        if (byte->writer == IN_FLIGHT && byte->written_at >= group_began)
            fail(Fault::other, "shared byte %zu is used before its copy is awaited", offset);
        if ((byte->written_at == now && byte->writer != who) ||
            (writes && byte->read_at == now && byte->reader != who))
            fail(Fault::other, "a race for shared byte %zu", offset);
        if (writes) byte->written_at = now, byte->writer = who;
        else if (byte->read_at != now) byte->read_at = now, byte->reader = who;
        else if (byte->reader != who) byte->reader = SEVERAL;
    }
}

// Whether nothing orders this thread's access after the one that `who` made at `time`.
bool unordered(uint32_t time, uint16_t who) {
    return time == now ? who != thread : time >= launch_began && time < group_began;
}

void access_device(const char *start, size_t size, bool writes) {
    Allocation &buffer = device_memory(start, size);
    size_t offset = start - buffer.start;
    for (History *byte = buffer.history + offset, *end = byte + size; byte < end; byte++) {
        if (unordered(byte->written_at, byte->writer) ||
            (writes && unordered(byte->read_at, byte->reader)))
            fail(Fault::other, "a race for byte %zu of a buffer of %zu", offset, buffer.size);
        if (writes) {
            byte->written_at = now, byte->writer = thread;
        } else if (byte->read_at >= group_began) {
            buffer.reads.again_in_group++;
            byte->reader = unordered(byte->read_at, byte->reader) ? SEVERAL : thread;
            byte->read_at = now;
        } else {
            (byte->read_at > counting_began ? buffer.reads.again_elsewhere : buffer.reads.first)++;
            if (byte->read_at < launch_began) byte->read_at = now, byte->reader = thread;
        }
    }
}

void access(const void *address, size_t size, bool writes) {
    const char *start = (const char *)address;
    if (size_t(start - stacks - thread * STACK_BYTES) < STACK_BYTES) return;
    if (holds(kernel->shared, start, size)) access_shared(start, size, writes, thread);
    else if (writes || !holds(kernel->library, start, size)) // which has its constant tables
        access_device(start, size, writes);
}

void require_shared(const void *start, size_t size) {
    if (!holds(kernel->shared, (const char *)start, size))
        fail(Fault::stray, "%p is not in shared memory", start);
    if (uintptr_t(start) % size) fail(Fault::misaligned, "a misaligned shared address");
}

// Byte i of a thread's fragment, from low to high.
template <class Byte> int element(const uint32_t *registers, int i) {
    return Byte(registers[i / 4] >> i % 4 * 8);
}

// D = A B + C, with fragments placed as "Matrix Fragments for mma.m8n8k16", "... m16n8k16 with
// integer type" and "... m16n8k32" of the PTX manual place them. The smaller shapes' formulas are
// those of m16n8k32, for fewer values of i.
void multiply(Lane *warp, int m, int k) {
    int A[16][32], B[32][8];
    for (int laneid = 0; laneid < WARP; laneid++) {
        int groupID = laneid >> 2, threadID_in_group = laneid % 4;
        for (int i = 0; i < m * k / WARP; i++) {
            int row = i < 4 || (8 <= i && i < 12) ? groupID : groupID + 8;
            int col = threadID_in_group * 4 + (i & 3) + (i < 8 ? 0 : 16);
            A[row][col] = element<int8_t>(warp[laneid].a, i);
        }
        for (int i = 0; i < k * 8 / WARP; i++) {
            int row = threadID_in_group * 4 + (i & 3) + (i < 4 ? 0 : 16);
            B[row][groupID] = element<int8_t>(warp[laneid].b, i);
        }
    }
    for (int laneid = 0; laneid < WARP; laneid++)
        for (int i = 0; i < m * 8 / WARP; i++) {
            int row = (laneid >> 2) + (i < 2 ? 0 : 8), col = laneid % 4 * 2 + (i & 1);
            for (int j = 0; j < k; j++) warp[laneid].c[i] += A[row][j] * B[j][col];
        }
}

struct SourceLocation {
    const char *file;
    uint32_t line, column;
};

} // namespace

Allocation &allocate(size_t size, const void *owner) {
    char *start = (char *)map_zeros(size + 8192) + 256;
    memset(start, -1, std::min<size_t>(size, 16 << 20));
    History *history = (History *)map_zeros(size * sizeof(History));
    return allocations[start] = {start, size, owner, history, {}};
}

void release(Allocation &allocation) {
    madvise(allocation.start - 256, allocation.size + 8192, MADV_DONTNEED);
    munmap(allocation.history, allocation.size * sizeof(History));
    std::fill(recent, recent + 4, nullptr);
    allocations.erase(allocation.start);
}

Allocation *find_allocation(const void *address, size_t size) {
    const char *start = (const char *)address;
    auto fits = [&](Allocation *one) {
        return holds({one->start, one->start + one->size}, start, size);
    };
    for (Allocation *one : recent)
        if (one && fits(one)) return one;
    auto after = allocations.upper_bound(start);
    if (after == allocations.begin() || !fits(&(--after)->second)) return nullptr;
    std::copy_backward(recent, recent + 3, recent + 4);
    return recent[0] = &after->second;
}

void start_counting() {
    counting_began = ++now;
    for (auto &[start, allocation] : allocations) allocation.reads = {};
}

Fault run_kernel(const Entry &entry, unsigned groups_x, unsigned groups_y,
                 const unsigned long *arguments, const void *owner) {
    if (!stacks) create_fibres();
    kernel = &entry, kernel_arguments = arguments, kernel_owner = owner;
    fault = {};
    launch_began = ++now;
    shared_history.resize(
        std::max<size_t>(shared_history.size(), entry.shared.stop - entry.shared.start));
    std::vector<unsigned> order(size_t(groups_x) * groups_y);
    std::iota(order.begin(), order.end(), 0);
    std::shuffle(order.begin(), order.end(), shuffler);
    for (size_t i = 0; i < order.size() && !fault.kind; i++) {
        group_x = order[i] % groups_x, group_y = order[i] / groups_x;
        run_group();
    }
    return fault;
}

// ---- What kernels call: prelude.h declares the first of these, and the compiler the rest.

#pragma GCC visibility push(default)
extern "C" {

struct Index {
    unsigned x, y;
};

Index thread_index() { return {unsigned(thread), 0}; }
Index group_index() { return {group_x, group_y}; }

void __syncthreads() {
    if (++at_barrier == kernel->threads) {
        at_barrier = 0;
        now++;
        wake(0, kernel->threads);
    }
    yield();
}

float __shfl_xor_sync(unsigned mask, float value, int other) {
    if (mask != 0xffffffff) fail(Fault::other, "only whole warps shuffle here");
    Lane &lane = lanes[thread];
    memcpy(lane.a, &value, 4);
    in_warp(other, [&](Lane *warp) {
        for (int i = 0; i < WARP; i++) warp[i].c[0] = warp[i ^ other].a[0];
    });
    memcpy(&value, lane.c, 4);
    return value;
}

void emulated_mma(int m, int k, int *c, const unsigned *a, const unsigned *b) {
    Lane &lane = lanes[thread];
    std::copy_n(a, m * k / 128, lane.a);
    std::copy_n(b, k / 16, lane.b);
    std::copy_n(c, m / 4, lane.c);
    in_warp(m * k, [&](Lane *warp) { multiply(warp, m, k); });
    std::copy_n(lane.c, m / 4, c);
}

int emulated_dp4a(unsigned a, unsigned b, int c) {
    for (int i = 0; i < 4; i++) c += element<uint8_t>(&a, i) * element<int8_t>(&b, i);
    return c;
}

// A nibble's top bit asks for the sign of the byte that the other three name.
unsigned ptx_prmt(unsigned a, unsigned b, unsigned c) {
    uint32_t both[] = {a, b}, d = 0;
    for (int i = 0; i < 4; i++) {
        int pick = c >> 4 * i & 15, byte = element<int8_t>(both, pick & 7);
        d |= uint32_t((pick & 8 ? byte >> 7 : byte) & 255) << 8 * i;
    }
    return d;
}

float ptx_cvt_f32_f16(unsigned short a) {
    int exponent = a >> 10 & 31, fraction = a & 1023;
    if (exponent == 31 && fraction) return __builtin_bit_cast(float, 0x7fffffff);
    float size = exponent == 31 ? INFINITY
                 : exponent     ? float(fraction + 1024) * float(1 << exponent) * 0x1p-25f
                                : float(fraction) * 0x1p-24f;
    return a >> 15 ? -size : size;
}

int atomicAdd(int *shared, int value) {
    require_shared(shared, 4);
    access_shared((char *)shared, 4, true, ATOMIC);
    return (*shared += value) - value;
}

void emulated_cp_async(void *to, const void *from) {
    require_shared(to, 16);
    if (uintptr_t(from) % 16) fail(Fault::misaligned, "a misaligned copy");
    access_device((const char *)from, 16, false);
    access_shared((char *)to, 16, true, thread);
    History *history = &shared_history[(char *)to - kernel->shared.start];
    for (int i = 0; i < 16; i++) history[i].writer = IN_FLIGHT;
    lanes[thread].copies.push_back({(char *)to, (const char *)from});
}

void emulated_cp_async_wait_all() {
    for (Copy copy : lanes[thread].copies) {
        memcpy(copy.to, copy.from, 16);
        std::fill_n(&shared_history[copy.to - kernel->shared.start], 16,
                    History{now, 0, uint16_t(thread), 0});
    }
    lanes[thread].copies.clear();
}

void ptx_prefetch_l2(const void *a) { device_memory((const char *)a, 1); }

#define ACCESSES(size)                                          \
    void __tsan_read##size(void *p) { access(p, size, false); } \
    void __tsan_write##size(void *p) { access(p, size, true); }
ACCESSES(1)
ACCESSES(2) ACCESSES(4) ACCESSES(8) ACCESSES(16) void __tsan_read_range(void *p, size_t size) {
    access(p, size, false);
}
void __tsan_write_range(void *p, size_t size) { access(p, size, true); }
void __tsan_init() {}

#define UNDEFINED(handler, kind, what)                           \
    void __ubsan_handle_##handler##_abort(SourceLocation *at) {  \
        fail(Fault::kind, what " at %s:%u", at->file, at->line); \
    }
UNDEFINED(type_mismatch_v1, misaligned, "a misaligned access")
UNDEFINED(out_of_bounds, stray, "an index outside its array")
UNDEFINED(shift_out_of_bounds, other, "a shift by too many bits")
UNDEFINED(float_cast_overflow, other, "a float that its integer cannot hold")
}
#pragma GCC visibility pop
