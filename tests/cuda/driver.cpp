// The driver's API, as far as Antiphon uses it. A stream's work waits until something synchronises, so that host
// code which forgets to is caught. It is stricter than the real one: copies must be from and to pinned memory.
//
// STANDIN_DEVICES (1), STANDIN_CAPABILITY (90), STANDIN_PROCESSORS (4), STANDIN_MEMORY_MB (4096) and STANDIN_VERSION
// (12090) describe the machine. STANDIN_INIT is the result of cuInit. While the file STANDIN_FAULT exists every kernel
// faults, and while STANDIN_FULL does no memory is left. STANDIN_LOG gets a line for each allocation, wait, launch, new
// graph, early start, changed node, replay, and node of a replay, and in the bounds build for bank conflicts.

#include <elf.h>
#include <unistd.h>

#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <mutex>
#include <set>

#include "standin.h"

using namespace standin;

std::map<std::string, Kernel>& standin::kernels() {
    static std::map<std::string, Kernel> all;
    return all;
}

namespace {

enum Result {
    SUCCESS = 0, INVALID_VALUE = 1, OUT_OF_MEMORY = 2, NO_DEVICE = 100, INVALID_DEVICE = 101, INVALID_CONTEXT = 201,
    NO_BINARY_FOR_GPU = 209, UNSUPPORTED_PTX_VERSION = 222, INVALID_HANDLE = 400, NOT_FOUND = 500, ILLEGAL_ADDRESS = 700,
};

typedef std::vector<std::function<bool()>> Work;

struct Node {
    std::function<bool()> work;
    const Kernel* kernel;
    double blocks;
    // It is ordered after the node before it.
    bool follows;
};

struct Graph {
    std::vector<Node> nodes;
    // Of one that is ready to launch. It is changed through the nodes of this.
    const Graph* source;
};
std::set<const Graph*> graphs;

struct Device {
    size_t used = 0;
    bool has_faulted = false, is_sm_90 = false;
    std::string image;
    std::map<std::string, Kernel> functions;
} devices[8];

struct Stream {
    Device* device;
    Work queued;
};

std::mutex lock;
std::set<Stream*> streams;
std::map<const char*, size_t> pinned;
thread_local Device* current;

// A real driver tears itself down at exit, under any thread that is still using it. That crashes only now and then, so
// here it is enough that such a thread is alive. The exiting thread's own variables are destroyed before this runs.
std::atomic<int> users;
struct User {
    User() { users++; }
    ~User() { users--; }
};
void enrol_thread() { thread_local const User user; }

__attribute__((destructor)) void tear_down() {
    if (users) fputs("stand-in: torn down while another thread may be using it\n", stderr), abort();
}

int setting(const char* name, int otherwise) { return getenv(name) ? atoi(getenv(name)) : otherwise; }
bool is_set(const char* name) { return getenv(name) && access(getenv(name), F_OK) == 0; }
size_t total_memory() { return static_cast<size_t>(setting("STANDIN_MEMORY_MB", 4096)) << 20; }

void log(const char* what, const std::string& detail, double amount) {
    static FILE* const file = getenv("STANDIN_LOG") ? fopen(getenv("STANDIN_LOG"), "a") : nullptr;
    if (file) fprintf(file, "%s %d %s %g\n", what, static_cast<int>(current - devices), detail.c_str(), amount), fflush(file);
}

Result refuse(Result result, const char* why) {
    fprintf(stderr, "stand-in: %s\n", why);
    return result;
}

Result drain(Stream& stream) {
    for (const auto& work : stream.queued) stream.device->has_faulted = stream.device->has_faulted || !work();
    stream.queued.clear();
    return stream.device->has_faulted ? ILLEGAL_ADDRESS : SUCCESS;
}

Result enqueue(Stream* stream, std::function<bool()> work) {
    if (!streams.count(stream) || stream->device != current) return refuse(INVALID_HANDLE, "a stream of another context");
    stream->queued.push_back(std::move(work));
    return SUCCESS;
}

bool is_pinned(const void* pointer, size_t bytes) {
    auto found = pinned.upper_bound(static_cast<const char*>(pointer));
    return found != pinned.begin() && (--found, static_cast<const char*>(pointer) + bytes <= found->first + found->second);
}

bool is_here(const void* pointer, size_t bytes) { return owner(pointer, bytes) == current - devices; }

Result copy(void* to, const void* from, size_t bytes, Stream* stream, bool is_valid) {
    if (!is_valid) return refuse(INVALID_VALUE, "a copy past an allocation, or with memory that is not pinned");
    return enqueue(stream, [=] { return memcpy(to, from, bytes), true; });
}

// Laid out as the start of CUDA_KERNEL_NODE_PARAMS.
struct Launch {
    const Kernel* kernel;
    Dim grid, block;
    unsigned shared;
    void** arguments;

    double blocks() const { return 1.0 * grid.x * grid.y * grid.z; }
};

// Empty if a real GPU would refuse it, or if it is beyond this one.
std::function<bool()> prepare(const Launch& launch) {
    const auto [kernel, grid, block, shared, arguments] = launch;
    const bool is_ours = current->functions.count(kernel->name) && &current->functions[kernel->name] == kernel;
    const bool fits = grid.x && grid.y && grid.z && grid.y < 65536 && grid.z < 65536 && block.x <= kernel->max_threads && shared <= kernel->max_shared;
    if (!is_ours || !fits || !block.x || block.x % 32 || block.y * block.z != 1) return refuse(INVALID_VALUE, ("a bad launch of " + kernel->name).c_str()), nullptr;
    std::vector<const void*> pointers;
    const auto body = kernel->bind(arguments, pointers);
    return [launch, pointers, body] {
        for (const void* pointer : pointers) {
            if (pointer && !is_here(pointer, 0)) return refuse(SUCCESS, (launch.kernel->name + " was given freed or foreign memory").c_str()), false;
        }
        largest_rounded = 0, conflicts = 0, is_sm_90 = current->is_sm_90;
        const bool ran = !is_set("STANDIN_FAULT") && run(*launch.kernel, body, launch.grid, launch.block.x, launch.shared);
        if (largest_rounded) log("rounded", launch.kernel->name, largest_rounded);
        if (conflicts) log("conflicts", launch.kernel->name, conflicts);
        return ran;
    };
}

}  // namespace

// Every call that needs a context starts with this. A fault stays with its context for good.
#define ENTER                                                                  \
    const std::lock_guard<std::mutex> guard(lock);                             \
    if (!current) return refuse(INVALID_CONTEXT, "no context is current");     \
    if (current->has_faulted) return ILLEGAL_ADDRESS

#pragma GCC visibility push(default)
extern "C" {

int cuGetErrorName(int code, const char** name) {
    *name = code == ILLEGAL_ADDRESS ? "CUDA_ERROR_ILLEGAL_ADDRESS" : code == 803 ? "CUDA_ERROR_SYSTEM_DRIVER_MISMATCH" : nullptr;
    return *name ? SUCCESS : INVALID_VALUE;
}

int cuInit(unsigned) { return enrol_thread(), setting("STANDIN_INIT", setting("STANDIN_DEVICES", 1) ? SUCCESS : NO_DEVICE); }
int cuDriverGetVersion(int* version) { return *version = setting("STANDIN_VERSION", 12090), SUCCESS; }
int cuDeviceGetCount(int* count) { return *count = setting("STANDIN_DEVICES", 1), SUCCESS; }
int cuDeviceGet(int* device, int ordinal) { return *device = ordinal, ordinal < setting("STANDIN_DEVICES", 1) ? SUCCESS : INVALID_DEVICE; }
int cuDeviceGetName(char* name, int length, int) { return snprintf(name, length, "Stand-in (CPU emulation)"), SUCCESS; }

int cuDeviceGetAttribute(int* value, int attribute, int) {
    enum { MULTIPROCESSORS = 16, MAJOR = 75, MINOR = 76 };
    const int capability = setting("STANDIN_CAPABILITY", 90);
    *value = attribute == MULTIPROCESSORS ? setting("STANDIN_PROCESSORS", 4) : attribute == MAJOR ? capability / 10 : capability % 10;
    return attribute == MULTIPROCESSORS || attribute == MAJOR || attribute == MINOR ? SUCCESS : INVALID_VALUE;
}

int cuDeviceTotalMem_v2(size_t* bytes, int) { return *bytes = total_memory(), SUCCESS; }
int cuDevicePrimaryCtxRetain(Device** context, int device) { return *context = &devices[device], SUCCESS; }
int cuCtxSetCurrent(Device* context) { return enrol_thread(), current = context, SUCCESS; }
int cuCtxGetStreamPriorityRange(int* least, int* greatest) { return *least = 0, *greatest = -5, SUCCESS; }

// Nothing in the image is run. It has to be one that this GPU could load, and to name each kernel that is asked for.
int cuModuleLoadData(Device** module, const char* image) {
    ENTER;
    size_t size = strlen(image);
    if (memcmp(image, ELFMAG, SELFMAG) == 0) {
        Elf64_Ehdr header;
        memcpy(&header, image, sizeof header);
        const int built = header.e_flags & 0xff, capability = setting("STANDIN_CAPABILITY", 90);
        if (built / 10 != capability / 10 || built > capability) return NO_BINARY_FOR_GPU;
        size = header.e_shoff, current->is_sm_90 = built == 90;
    } else if (!strstr(image, "\n.version 8.0\n") && strstr(image, "\n.version")) {
        return UNSUPPORTED_PTX_VERSION;
    }
    current->image.assign(image, size);
    return *module = current, SUCCESS;
}

int cuModuleGetFunction(Kernel** function, Device* module, const char* name) {
    ENTER;
    if (!kernels().count(name) || module->image.find(name) == std::string::npos) return NOT_FOUND;
    return *function = &module->functions.emplace(name, kernels()[name]).first->second, SUCCESS;
}

int cuFuncSetAttribute(Kernel* function, int attribute, int value) {
    enum { MAX_DYNAMIC_SHARED = 8, LEAST_OF_ANY_GPU = 99 << 10, OF_SM_90 = 227 << 10 };
    const int most = setting("STANDIN_CAPABILITY", 90) == 90 ? OF_SM_90 : LEAST_OF_ANY_GPU;
    return function->max_shared = value, attribute == MAX_DYNAMIC_SHARED && value <= most ? SUCCESS : INVALID_VALUE;
}

int cuMemGetInfo_v2(size_t* free, size_t* total) {
    ENTER;
    return *total = total_memory(), *free = *total - current->used, SUCCESS;
}

int cuMemAlloc_v2(void** pointer, size_t bytes) {
    ENTER;
    if (bytes == 0) return INVALID_VALUE;
    if (current->used + bytes > total_memory() || is_set("STANDIN_FULL") || !(*pointer = allocate(bytes, current - devices))) return OUT_OF_MEMORY;
    log("allocate", "-", bytes);
    return current->used += bytes, SUCCESS;
}

// The real one need not wait for work that still uses the memory, so this does not either.
int cuMemFree_v2(void* pointer) {
    ENTER;
    if (!is_here(pointer, 1)) return refuse(INVALID_VALUE, "freeing what is not an allocation");
    return current->used -= release(pointer), SUCCESS;
}

int cuMemHostAlloc(void** pointer, size_t bytes, unsigned) {
    ENTER;
    *pointer = aligned_alloc(4096, bytes);
    return pinned[static_cast<char*>(*pointer)] = bytes, SUCCESS;
}

int cuMemFreeHost(void* pointer) {
    ENTER;
    return pinned.erase(static_cast<char*>(pointer)), free(pointer), SUCCESS;
}

int cuMemcpyHtoDAsync_v2(void* to, const void* from, size_t bytes, Stream* stream) {
    ENTER;
    return copy(to, from, bytes, stream, is_here(to, bytes) && is_pinned(from, bytes));
}

int cuMemcpyDtoHAsync_v2(void* to, const void* from, size_t bytes, Stream* stream) {
    ENTER;
    return copy(to, from, bytes, stream, is_pinned(to, bytes) && is_here(from, bytes));
}

int cuMemcpyDtoDAsync_v2(void* to, const void* from, size_t bytes, Stream* stream) {
    ENTER;
    return copy(to, from, bytes, stream, is_here(to, bytes) && is_here(from, bytes));
}

int cuMemsetD8Async(void* to, unsigned char value, size_t bytes, Stream* stream) {
    ENTER;
    return is_here(to, bytes) ? enqueue(stream, [=] { return memset(to, value, bytes), true; }) : refuse(INVALID_VALUE, "a fill past an allocation");
}

int cuStreamCreateWithPriority(Stream** stream, unsigned, int) {
    ENTER;
    return streams.insert(*stream = new Stream{current, {}}), SUCCESS;
}

int cuStreamSynchronize(Stream* stream) {
    ENTER;
    return log("wait", "-", 0), drain(*stream);
}

int cuStreamDestroy_v2(Stream* stream) {
    ENTER;
    return drain(*stream), streams.erase(stream), delete stream, SUCCESS;
}

int cuLaunchKernel(const Kernel* kernel, unsigned x, unsigned y, unsigned z, unsigned threads, unsigned threads_y, unsigned threads_z,
                   unsigned shared, Stream* stream, void** arguments, void**) {
    ENTER;
    const Launch launch{kernel, {x, y, z}, {threads, threads_y, threads_z}, shared, arguments};
    const auto work = prepare(launch);
    return work ? log("launch", kernel->name, launch.blocks()), enqueue(stream, work) : INVALID_VALUE;
}

int cuGraphCreate(Graph** graph, unsigned) {
    ENTER;
    return graphs.insert(*graph = new Graph{}), SUCCESS;
}

// Only a chain is understood, in which each node follows the last. A node is its number, from one.
int cuGraphAddKernelNode_v2(size_t* node, Graph* graph, const size_t* after, size_t count, const Launch* launch) {
    ENTER;
    if (count > 1 || (count && *after != graph->nodes.size())) return refuse(INVALID_VALUE, "a graph that is not a chain");
    graph->nodes.push_back({prepare(*launch), launch->kernel, launch->blocks(), count || graph->nodes.empty()});
    return *node = graph->nodes.size(), graph->nodes.back().work ? SUCCESS : INVALID_VALUE;
}

// Only for programmatic edges, which order nothing unless the kernel itself waits. Just those for sm_90 do.
int cuGraphAddDependencies_v2(Graph* graph, const size_t* from, const size_t* to, const unsigned char (*edges)[8], size_t count) {
    ENTER;
    if (setting("STANDIN_VERSION", 12090) < 12030) return refuse(NOT_FOUND, "a call that this driver does not have");
    for (size_t i = 0; i < count; i++) {
        const bool is_programmatic = memcmp(edges[i], "\1\0\1\0\0\0\0\0", 8) == 0;
        if (!is_programmatic || !current->is_sm_90 || to[i] != from[i] + 1 || graph->nodes.at(from[i]).follows) return refuse(INVALID_VALUE, "a bad edge");
        graph->nodes[from[i]].follows = true;
    }
    return log("early", "-", count), SUCCESS;
}

int cuGraphInstantiateWithFlags(Graph** ready, const Graph* graph, unsigned long long) {
    ENTER;
    for (const Node& node : graph->nodes) {
        if (!node.follows) return refuse(INVALID_VALUE, "a node that could run out of order");
    }
    return log("graph", "-", graph->nodes.size()), *ready = new Graph{graph->nodes, graph}, SUCCESS;
}

int cuGraphExecKernelNodeSetParams_v2(Graph* ready, size_t node, const Launch* launch) {
    ENTER;
    if (!graphs.count(ready->source)) return refuse(INVALID_VALUE, "a node of a graph that has been destroyed");
    Node& own = ready->nodes.at(node - 1);
    own = {prepare(*launch), launch->kernel, launch->blocks(), true};
    return log("change", own.kernel->name, own.blocks), own.work ? SUCCESS : INVALID_VALUE;
}

int cuGraphLaunch(const Graph* graph, Stream* stream) {
    ENTER;
    log("replay", "-", graph->nodes.size());
    for (const Node& node : graph->nodes) {
        if (const Result result = enqueue(stream, node.work)) return result;
        log("node", node.kernel->name, node.blocks);
    }
    return SUCCESS;
}

int cuGraphDestroy(Graph* graph) {
    const std::lock_guard<std::mutex> guard(lock);
    return graphs.erase(graph), delete graph, SUCCESS;
}

int cuGraphExecDestroy(Graph* graph) { return delete graph, SUCCESS; }

}
#pragma GCC visibility pop
