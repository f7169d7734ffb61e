// A stand-in for CUDA's driver, over emulated lanes. NVIDIA's own cuda.h gives it its names, types
// and numbers, and that header's comments give its rules.
//
// Queued work runs as late as it may: only when the host has asked twice whether it is done. So a
// host that reuses memory too early gets wrong results every time.
#pragma GCC visibility push(default)
#include <cuda.h>
#pragma GCC visibility pop
#include <dlfcn.h>

#include <cstring>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <sstream>
#include <thread>
#include <utility>
#include <vector>

#include "image.h"
#include "lanes.h"

#undef cuDeviceGetUuid // CUDA 13's header gives this name to the _v2 that both have

using Command = std::function<void()>;
using Commands = std::vector<Command>;

struct CUctx_st { // a device, and its primary context
    int architecture, serial;
    size_t memory, used = 0;
    long steps_left = -1; // commands that it runs before it hangs, or -1
    bool slow = false;    // it runs one command for each query
    CUresult sticky = CUDA_SUCCESS;
    std::vector<CUstream> streams;
};

struct CUstream_st {
    CUcontext context;
    std::deque<Command> queue;
    long done = 0;
    bool asked = false;
    CUgraph capture = nullptr;
    CUstreamCaptureMode mode;
    std::thread::id capturer;
    bool invalidated;
};

struct CUevent_st {
    CUcontext context;
    CUstream stream = nullptr;
    long position = 0;
    bool captured = false;
};

struct CUmod_st {
    CUcontext context;
    void *library;
};

struct CUfunc_st {
    CUcontext context;
    const Entry *entry;
    std::string name;
};

struct CUgraph_st {
    CUcontext context;
    Commands commands;
};

struct CUgraphExec_st {
    CUcontext context;
    std::shared_ptr<Commands> commands;
};

namespace {

constexpr size_t QUEUE_DEPTH = 1024;

std::mutex mutex;
bool initialised, plugged;
int version = 12040;
std::vector<CUcontext> devices;
thread_local std::vector<CUcontext> contexts; // the current one is the last
std::set<const void *> handles;
std::set<CUstream> capturing;
std::map<const char *, size_t> pinned;
std::map<std::string, long> counts;
std::string findings;

CUcontext current() { return contexts.back(); }

void find(const std::string &finding) { findings += finding + "\n"; }

void plug(const char *architectures, size_t memory) {
    static int serial;
    plugged = true;
    devices.clear();
    capturing.clear();
    std::istringstream words(architectures);
    for (int architecture; words >> architecture;)
        devices.push_back(new CUctx_st{architecture, ++serial, memory});
}

template <class Object> Object *created(Object object) {
    return (Object *)*handles.insert(new Object(std::move(object))).first;
}

template <class Object> bool is_ours(Object *handle) {
    return handles.count(handle) && handle->context == current();
}

// A rule that is broken gives the real driver's result, and a finding.
#define REQUIRE(condition, result, rule) \
    if (!(condition)) return find(__func__ + std::string(": ") + (rule)), CUDA_ERROR_##result

#define ENTER()                  \
    std::lock_guard lock(mutex); \
    counts[__func__]++;          \
    REQUIRE(initialised, NOT_INITIALIZED, "cuInit must come first")

#define ON_DEVICE(device) \
    ENTER();              \
    REQUIRE(size_t(device) < devices.size(), INVALID_DEVICE, "no such device")

#define IN_CONTEXT()                                                                  \
    ENTER();                                                                          \
    REQUIRE(!contexts.empty(), INVALID_CONTEXT, "the thread has no current context"); \
    if (current()->sticky) return current()->sticky

#define OURS(handle) REQUIRE(is_ours(handle), INVALID_HANDLE, #handle " is not of this context")

#define UNSAFE_IN_CAPTURE() \
    REQUIRE(!breaks_a_capture(), STREAM_CAPTURE_UNSUPPORTED, "not allowed during a capture")

#define IN_BUFFER(address, size) \
    REQUIRE(is_device_memory(address, size), INVALID_VALUE, "the range is in no buffer")

// No thread here leaves the default mode, CU_STREAM_CAPTURE_MODE_GLOBAL.
bool breaks_a_capture() {
    bool breaks = false;
    for (CUstream stream : capturing)
        if (stream->capturer == std::this_thread::get_id()
                ? stream->mode != CU_STREAM_CAPTURE_MODE_RELAXED
                : stream->mode == CU_STREAM_CAPTURE_MODE_GLOBAL)
            breaks = stream->invalidated = true;
    return breaks;
}

bool is_device_memory(CUdeviceptr address, size_t size) {
    Allocation *found = find_allocation((void *)address, size);
    return found && found->owner == current();
}

bool is_pinned(const void *start, size_t size) {
    auto after = pinned.upper_bound((const char *)start);
    return after != pinned.begin() &&
           (--after, (const char *)start + size <= after->first + after->second);
}

void run_until(CUstream stream, long position) {
    CUcontext context = stream->context;
    while (stream->done < position && context->steps_left && !context->sticky) {
        stream->queue.front()();
        stream->queue.pop_front();
        stream->done++;
        context->steps_left -= context->steps_left > 0;
    }
}

long end_of(CUstream stream) { return stream->done + stream->queue.size(); }

// The real call would not return before the device has worked, which a stuck one never does.
void block(const char *function) {
    for (CUstream stream : current()->streams)
        if (!stream->queue.empty()) {
            find(function + std::string(": blocks until the device has worked"));
            run_until(stream, end_of(stream));
        }
}

CUresult query(CUstream stream, long position) {
    if (stream && stream->done < position) {
        if (!std::exchange(stream->asked, true)) return CUDA_ERROR_NOT_READY;
        run_until(stream, current()->slow ? stream->done + 1 : position);
        if (current()->sticky) return current()->sticky;
        if (stream->done < position) return CUDA_ERROR_NOT_READY;
        stream->asked = false;
        counts["waits"]++;
    }
    return CUDA_SUCCESS;
}

CUresult enqueue(CUstream stream, Command command) {
    OURS(stream); // nor is the default stream, which would wait for other libraries' work
    if (stream->capture) {
        REQUIRE(!stream->invalidated, STREAM_CAPTURE_INVALIDATED, "the capture has failed");
        stream->capture->commands.push_back(command);
    } else {
        if (stream->queue.size() >= QUEUE_DEPTH) block("a full queue");
        stream->queue.push_back(command);
    }
    return CUDA_SUCCESS;
}

// A graph's copy may run after its memory is freed.
Command on_memory(std::vector<CUdeviceptr> ranges, size_t size, Command command) {
    return [=] {
        for (CUdeviceptr start : ranges)
            if (!is_device_memory(start, size)) {
                current()->sticky = CUDA_ERROR_ILLEGAL_ADDRESS;
                return find("a copy uses freed memory");
            }
        command();
    };
}

} // namespace

// ---- Devices and contexts

CUresult cuInit(unsigned flags) {
    std::lock_guard lock(mutex);
    REQUIRE(flags == 0, INVALID_VALUE, "flags must be 0");
    if (!plugged) plug(getenv("STANDIN_DEVICES"), 1L << 30);
    if (devices.empty()) return CUDA_ERROR_NO_DEVICE;
    return initialised = true, CUDA_SUCCESS;
}

CUresult cuDriverGetVersion(int *result) { return *result = version, CUDA_SUCCESS; }

CUresult cuGetErrorString(CUresult error, const char **meaning) {
    *meaning = error == CUDA_ERROR_OUT_OF_MEMORY        ? "out of memory"
               : error == CUDA_ERROR_ILLEGAL_ADDRESS    ? "an illegal memory access was encountered"
               : error == CUDA_ERROR_MISALIGNED_ADDRESS ? "misaligned address"
               : error == CUDA_ERROR_LAUNCH_FAILED      ? "unspecified launch failure"
               : error == CUDA_ERROR_INVALID_VALUE      ? "invalid argument"
                                                        : nullptr;
    return *meaning ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuDeviceGetCount(int *count) {
    ENTER();
    return *count = devices.size(), CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice *device, int ordinal) {
    ON_DEVICE(ordinal);
    return *device = ordinal, CUDA_SUCCESS;
}

CUresult cuDeviceGetName(char *name, int size, CUdevice device) {
    ON_DEVICE(device);
    return snprintf(name, size, "Emulated sm_%d", devices[device]->architecture), CUDA_SUCCESS;
}

CUresult cuDeviceGetUuid_v2(CUuuid *uuid, CUdevice device) {
    ON_DEVICE(device);
    *uuid = {};
    return memcpy(uuid->bytes + 4, &devices[device]->serial, 4), CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice device) {
    ON_DEVICE(device);
    int architecture = devices[device]->architecture;
    std::map<CUdevice_attribute, int> known{
        {CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, architecture / 10},
        {CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, architecture % 10},
        {CU_DEVICE_ATTRIBUTE_INTEGRATED, architecture == 121}, // DGX Spark
    };
    REQUIRE(known.count(attribute), INVALID_VALUE, "the stand-in lacks this attribute");
    return *value = known[attribute], CUDA_SUCCESS;
}

CUresult cuDeviceTotalMem(size_t *bytes, CUdevice device) {
    ON_DEVICE(device);
    return *bytes = devices[device]->memory, CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) {
    ON_DEVICE(device);
    if (!devices[device]->memory) return CUDA_ERROR_OUT_OF_MEMORY;
    handles.insert(devices[device]);
    return *context = devices[device], CUDA_SUCCESS;
}

CUresult cuCtxPushCurrent(CUcontext context) {
    ENTER();
    REQUIRE(handles.count(context), INVALID_CONTEXT, "no such context");
    return contexts.push_back(context), CUDA_SUCCESS;
}

CUresult cuCtxPopCurrent(CUcontext *context) {
    ENTER();
    REQUIRE(!contexts.empty(), INVALID_CONTEXT, "the thread has no current context");
    *context = current();
    return contexts.pop_back(), CUDA_SUCCESS;
}

// ---- Memory

CUresult cuMemGetInfo(size_t *free, size_t *total) {
    IN_CONTEXT();
    return *total = current()->memory, *free = *total - current()->used, CUDA_SUCCESS;
}

CUresult cuMemAlloc(CUdeviceptr *address, size_t size) {
    IN_CONTEXT();
    UNSAFE_IN_CAPTURE();
    REQUIRE(size, INVALID_VALUE, "no bytes");
    if (size > current()->memory - current()->used) return CUDA_ERROR_OUT_OF_MEMORY;
    current()->used += size;
    return *address = CUdeviceptr(allocate(size, current()).start), CUDA_SUCCESS;
}

CUresult cuMemFree(CUdeviceptr address) {
    IN_CONTEXT();
    UNSAFE_IN_CAPTURE();
    IN_BUFFER(address, 1);
    Allocation &allocation = *find_allocation((void *)address, 1);
    REQUIRE(allocation.start == (char *)address, INVALID_VALUE, "not a buffer's start");
    block(__func__);
    current()->used -= allocation.size;
    return release(allocation), CUDA_SUCCESS;
}

CUresult cuMemAllocHost(void **start, size_t size) {
    IN_CONTEXT();
    UNSAFE_IN_CAPTURE();
    return pinned[(char *)(*start = malloc(size))] = size, CUDA_SUCCESS;
}

CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void *from, size_t size, CUstream stream) {
    IN_CONTEXT();
    IN_BUFFER(to, size);
    if (!is_pinned(from, size)) find("a copy from pageable memory may block");
    return enqueue(stream, on_memory({to}, size, [=] { memcpy((void *)to, from, size); }));
}

CUresult cuMemcpyDtoHAsync(void *to, CUdeviceptr from, size_t size, CUstream stream) {
    IN_CONTEXT();
    IN_BUFFER(from, size);
    if (!is_pinned(to, size)) find("a copy to pageable memory blocks");
    return enqueue(stream, on_memory({from}, size, [=] { memcpy(to, (void *)from, size); }));
}

CUresult cuMemcpyDtoDAsync(CUdeviceptr to, CUdeviceptr from, size_t size, CUstream stream) {
    IN_CONTEXT();
    IN_BUFFER(to, size);
    IN_BUFFER(from, size);
    REQUIRE(to + size <= from || from + size <= to, INVALID_VALUE, "the ranges overlap");
    return enqueue(stream,
                   on_memory({to, from}, size, [=] { memcpy((void *)to, (void *)from, size); }));
}

CUresult cuMemsetD8Async(CUdeviceptr to, unsigned char value, size_t size, CUstream stream) {
    IN_CONTEXT();
    IN_BUFFER(to, size);
    return enqueue(stream, on_memory({to}, size, [=] { memset((void *)to, value, size); }));
}

// ---- Streams and events

CUresult cuStreamCreate(CUstream *stream, unsigned flags) {
    IN_CONTEXT();
    if (flags != CU_STREAM_NON_BLOCKING) find("a blocking stream waits for the default stream");
    current()->streams.push_back(*stream = created(CUstream_st{current()}));
    return CUDA_SUCCESS;
}

CUresult cuStreamQuery(CUstream stream) {
    IN_CONTEXT();
    OURS(stream);
    stream->invalidated = true; // which matters only to a capture
    REQUIRE(!stream->capture, STREAM_CAPTURE_UNSUPPORTED, "the stream is being captured");
    UNSAFE_IN_CAPTURE();
    return query(stream, end_of(stream));
}

CUresult cuEventCreate(CUevent *event, unsigned flags) {
    IN_CONTEXT();
    REQUIRE(flags == CU_EVENT_DISABLE_TIMING, INVALID_VALUE, "the stand-in has no clock");
    return *event = created(CUevent_st{current()}), CUDA_SUCCESS;
}

CUresult cuEventRecord(CUevent event, CUstream stream) {
    IN_CONTEXT();
    OURS(event);
    OURS(stream);
    return *event = {current(), stream, end_of(stream), stream->capture != nullptr}, CUDA_SUCCESS;
}

CUresult cuEventQuery(CUevent event) {
    IN_CONTEXT();
    OURS(event);
    REQUIRE(!event->captured, CAPTURED_EVENT, "the event was recorded in a capture");
    UNSAFE_IN_CAPTURE();
    return query(event->stream, event->position);
}

// ---- Kernels

CUresult cuModuleLoadData(CUmodule *module, const void *data) {
    IN_CONTEXT();
    UNSAFE_IN_CAPTURE();
    const Image &image = *(const Image *)data;
    int architecture = current()->architecture;
    REQUIRE(image.magic == Image::MAGIC, INVALID_IMAGE, "neither a cubin nor PTX");
    REQUIRE(image.architecture <= architecture &&
                (image.is_ptx || image.architecture / 10 == architecture / 10),
            NO_BINARY_FOR_GPU, "built for another architecture");
    REQUIRE(!image.is_ptx || version >= 1000 * Image::NVRTC_MAJOR + 10 * Image::NVRTC_MINOR,
            UNSUPPORTED_PTX_VERSION, "the PTX is newer than the driver");
    block(__func__);
    void *library = dlopen(image.library, RTLD_NOW);
    REQUIRE(library, INVALID_IMAGE, dlerror());
    return *module = created(CUmod_st{current(), library}), CUDA_SUCCESS;
}

CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name) {
    IN_CONTEXT();
    OURS(module);
    auto *entry = (const Entry *)dlsym(module->library, (std::string("entry_") + name).c_str());
    REQUIRE(entry, NOT_FOUND, "no such kernel");
    REQUIRE(entry->shared.stop - entry->shared.start <= 48 << 10, INVALID_IMAGE,
            "over 48 KiB shared");
    return *function = created(CUfunc_st{current(), entry, name}), CUDA_SUCCESS;
}

CUresult cuLaunchKernel(CUfunction function, unsigned x, unsigned y, unsigned z, unsigned threads,
                        unsigned threads_y, unsigned threads_z, unsigned shared, CUstream stream,
                        void **parameters, void **extra) {
    IN_CONTEXT();
    OURS(function);
    const Entry &entry = *function->entry;
    REQUIRE(x && y && x < 1u << 31 && y <= 65535, INVALID_VALUE, "the grid is past its limits");
    REQUIRE(int(threads) == entry.threads && threads <= 1024, INVALID_VALUE,
            "not the kernel's threads");
    REQUIRE(z == 1 && threads_y == 1 && threads_z == 1 && !shared && !extra, NOT_SUPPORTED,
            "the stand-in lacks such launches");
    std::vector<unsigned long> arguments;
    for (int i = 0; entry.sizes[i]; i++)
        memcpy(&arguments.emplace_back(), parameters[i], entry.sizes[i]);
    return enqueue(stream, [=] {
        counts["kernels"]++;
        Fault fault = run_kernel(*function->entry, x, y, arguments.data(), function->context);
        if (!fault.kind) return;
        find(function->name + ": " + fault.message);
        function->context->sticky = fault.kind == Fault::stray ? CUDA_ERROR_ILLEGAL_ADDRESS
                                    : fault.kind == Fault::misaligned
                                        ? CUDA_ERROR_MISALIGNED_ADDRESS
                                        : CUDA_ERROR_LAUNCH_FAILED;
    });
}

// ---- Graphs

CUresult cuStreamBeginCapture(CUstream stream, CUstreamCaptureMode mode) {
    IN_CONTEXT();
    REQUIRE(stream, STREAM_CAPTURE_UNSUPPORTED, "the default stream cannot be captured");
    OURS(stream);
    REQUIRE(!stream->capture, ILLEGAL_STATE, "the stream is being captured");
    stream->capture = created(CUgraph_st{current()});
    stream->mode = mode, stream->capturer = std::this_thread::get_id(), stream->invalidated = false;
    return capturing.insert(stream), CUDA_SUCCESS;
}

CUresult cuStreamEndCapture(CUstream stream, CUgraph *graph) {
    IN_CONTEXT();
    OURS(stream);
    REQUIRE(stream->capture, ILLEGAL_STATE, "the stream is not being captured");
    REQUIRE(stream->mode == CU_STREAM_CAPTURE_MODE_RELAXED ||
                stream->capturer == std::this_thread::get_id(),
            STREAM_CAPTURE_WRONG_THREAD, "another thread began the capture");
    capturing.erase(stream);
    *graph = std::exchange(stream->capture, nullptr);
    if (stream->invalidated) *graph = nullptr;
    REQUIRE(*graph, STREAM_CAPTURE_INVALIDATED, "the capture has failed");
    return CUDA_SUCCESS;
}

CUresult cuGraphInstantiateWithFlags(CUgraphExec *executable, CUgraph graph, unsigned long long) {
    IN_CONTEXT();
    OURS(graph);
    *executable = created(CUgraphExec_st{current(), std::make_shared<Commands>(graph->commands)});
    return CUDA_SUCCESS;
}

CUresult cuGraphLaunch(CUgraphExec executable, CUstream stream) {
    IN_CONTEXT();
    OURS(executable);
    OURS(stream);
    REQUIRE(!stream->capture, STREAM_CAPTURE_UNSUPPORTED, "the stream is being captured");
    return enqueue(stream, [commands = executable->commands] {
        for (Command &command : *commands)
            if (!current()->sticky) command();
    });
}

CUresult cuGraphDestroy(CUgraph graph) {
    IN_CONTEXT();
    OURS(graph);
    return handles.erase(graph), delete graph, CUDA_SUCCESS;
}

CUresult cuGraphExecDestroy(CUgraphExec executable) {
    IN_CONTEXT();
    OURS(executable);
    return handles.erase(executable), delete executable, CUDA_SUCCESS;
}

// ---- For tests: standin.py describes these.

#pragma GCC visibility push(default)
extern "C" {

void standin_plug(const char *architectures, size_t memory, int driver_version) {
    std::lock_guard lock(mutex);
    plug(architectures, memory);
    version = driver_version;
}

void standin_hang_after(int device, long commands) { devices[device]->steps_left = commands; }
void standin_slow_down(int device) { devices[device]->slow = true; }
void standin_lose(int device) { devices[device]->sticky = CUDA_ERROR_LAUNCH_FAILED; }
int standin_contexts() { return contexts.size(); }

void standin_start_counting() {
    std::lock_guard lock(mutex);
    counts.clear();
    start_counting();
}

long standin_count(const char *name) {
    std::lock_guard lock(mutex);
    return counts[name];
}

void standin_reads(CUdeviceptr address, Reads *reads) {
    std::lock_guard lock(mutex);
    *reads = find_allocation((void *)address, 1)->reads;
}

const char *standin_take_findings() {
    std::lock_guard lock(mutex);
    static std::string taken;
    return (taken = std::exchange(findings, "")).c_str();
}
}
#pragma GCC visibility pop
