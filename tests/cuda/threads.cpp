// Runs a launch. Each CUDA thread is a fiber, and a warp runs by itself until its next barrier.
//
// Blocks, warps and lanes run in an order that STANDIN_ORDER chooses: forward, reverse or (by default) shuffled.

#include <sys/mman.h>

#include <algorithm>
#include <cstdarg>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <numeric>
#include <random>

#include "standin.h"

Dim threadIdx, blockIdx, blockDim, gridDim;

// Saves this stack's place in `from`, and goes on from `to`. A jump is predicted far better here than a return.
extern "C" void standin_switch(void** from, void* to);
asm(R"(
    .text
    .hidden standin_switch
    .globl standin_switch
standin_switch:
    push %rbx; push %rbp; push %r12; push %r13; push %r14; push %r15
    mov %rsp, (%rdi)
    mov %rsi, %rsp
    pop %r15; pop %r14; pop %r13; pop %r12; pop %rbp; pop %rbx
    pop %rax
    jmp *%rax
)");

namespace standin {

float largest_rounded;

namespace {

constexpr size_t STACK = (64 << 10) + 320, MAX_THREADS = 1024;
constexpr int AT_INSTRUCTION = -1, DONE = -2;

struct Copy {
    void* to;
    const void* from;
    unsigned group;
};

struct Fiber {
    void* stack;
    // The line of the barrier that it waits at, or one of the two constants above.
    int place;
    Instruction instruction;
    std::vector<Copy> copies;
    unsigned groups;
    bool has_awaited_inputs, has_unpublished;
};

Fiber fibers[MAX_THREADS];
void* operands[32];
void* scheduler;
const Kernel* kernel;
const std::function<void()>* body;
std::vector<unsigned> lanes;
unsigned turn, launch_shared;
char* shared;
bool has_failed, was_published, is_published;

std::vector<unsigned> in_order(size_t count) {
    static const std::string order = getenv("STANDIN_ORDER") ? getenv("STANDIN_ORDER") : "shuffled";
    static std::minstd_rand random(1);
    std::vector<unsigned> all(count);
    std::iota(all.begin(), all.end(), 0);
    if (order == "reverse") std::reverse(all.begin(), all.end());
    if (order == "shuffled") std::shuffle(all.begin(), all.end(), random);
    return all;
}

// Straight on to the warp's next lane, or after the last to the scheduler.
inline void park(int place) {
    Fiber& own = fibers[threadIdx.x];
    own.place = place;
    if (++turn == 32) return standin_switch(&own.stack, scheduler);
    threadIdx.x = threadIdx.x / 32 * 32 + lanes[turn];
    standin_switch(&own.stack, fibers[threadIdx.x].stack);
}

void begin() {
    forget_products();
    (*body)();
    if (forget_products()) fail("a thread ended with a wgmma unfinished");
    // The next kernel's own wait would then not cover those before this one.
    if (!has_awaited_inputs()) fail("a thread ended without waiting for the kernel before");
    if (!fibers[threadIdx.x].copies.empty()) fail("a thread ended with a copy unfinished");
    park(DONE);
}

void report(const char* fault) {
    fprintf(stderr, "stand-in: %s, block (%u, %u, %u), thread %u: %s\n", kernel->name.c_str(), blockIdx.x, blockIdx.y, blockIdx.z, threadIdx.x, fault);
    has_failed = true;
}

// Gives the place where all its lanes have stopped.
int run_warp(unsigned warp) {
    const Fiber* own = fibers + 32 * warp;
    for (;;) {
        turn = 0;
        threadIdx.x = 32 * warp + lanes[0];
        standin_switch(&scheduler, fibers[threadIdx.x].stack);
#ifdef BOUNDS
        conflicts += count_conflicts();
#endif
        const auto differs = [&](const Fiber& lane) { return lane.place != own->place || (lane.place == AT_INSTRUCTION && lane.instruction != own->instruction); };
        if (!has_failed && std::any_of(own, own + 32, differs)) report("the lanes of a warp diverge at a barrier or a warp's instruction");
        if (has_failed) return DONE;
        if (own->place != AT_INSTRUCTION) return own->place;
        own->instruction(operands);
    }
}

void run_block(unsigned threads) {
    static char* const stacks = static_cast<char*>(mmap(nullptr, STACK * MAX_THREADS, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
    for (unsigned thread = 0; thread < threads; thread++) {
        // As `standin_switch` would have left it, and aligned as after a call.
        void** top = reinterpret_cast<void**>(stacks + STACK * (thread + 1));
        top[-2] = reinterpret_cast<void*>(begin);
        fibers[thread].stack = top - 8;
        fibers[thread].copies.clear();
        fibers[thread].groups = 0;
        fibers[thread].has_awaited_inputs = fibers[thread].has_unpublished = false;
    }
    shared = nullptr, is_published = true;
    clock.block = ++clock.now;
    for (int place = 0; place != DONE && !has_failed;) {
        clock.barrier = ++clock.now;
        place = 0, was_published = is_published, is_published = true;
        for (unsigned warp : in_order(threads / 32)) {
            const int own = run_warp(warp);
            if (!has_failed && place && own != place) report("the warps of a block diverge at a barrier");
            if (has_failed) return;
            place = own;
        }
    }
}

}  // namespace

bool run(const Kernel& launched, const std::function<void()>& its_body, Dim grid, unsigned threads, unsigned bytes) {
    kernel = &launched, body = &its_body, blockDim = {threads, 1, 1}, gridDim = grid, launch_shared = bytes, has_failed = false;
    lanes = in_order(32);
    clock.launch = ++clock.now;
    for (unsigned block : in_order(static_cast<size_t>(grid.x) * grid.y * grid.z)) {
        blockIdx = {block % grid.x, block / grid.x % grid.y, block / grid.x / grid.y};
        run_block(threads);
        if (has_failed) break;
    }
    return !has_failed;
}

void fail(const char* format, ...) {
    char fault[200];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(fault, sizeof fault, format, arguments);
    va_end(arguments);
    report(fault);
    standin_switch(&fibers[threadIdx.x].stack, scheduler);
    abort();
}

void barrier(int line) {
    is_published = is_published && !fibers[threadIdx.x].has_unpublished;
    park(line);
}

void await_inputs() { fibers[threadIdx.x].has_awaited_inputs = true; }
bool has_awaited_inputs() { return fibers[threadIdx.x].has_awaited_inputs; }
void publish_shared() { fibers[threadIdx.x].has_unpublished = false; }
bool is_shared_published() { return was_published; }

void meet(Instruction instruction, void* own) {
    fibers[threadIdx.x].instruction = instruction;
    operands[threadIdx.x % 32] = own;
    park(AT_INSTRUCTION);
}

void* shared_memory(size_t bytes, bool by_launch) {
    if (bytes > (by_launch ? launch_shared : 48 << 10)) fail("it needs %zu bytes of shared memory, which it cannot have", bytes);
    return shared ? shared : shared = open_shared(bytes);
}

// The bytes arrive as late as they may, and until then the place holds NaNs.
void start_copy(void* to, const void* from, bool is_there) {
    if (!is_shared(to) || is_shared(from) || (reinterpret_cast<uintptr_t>(to) | reinterpret_cast<uintptr_t>(from)) % 16) {
        fail("cp.async that is not of 16 aligned bytes from global to shared memory");
    }
    if (is_there) touch(from, 16, false, nullptr);
    touch(to, 16, true, __builtin_return_address(0));
    memset(to, 0xff, 16);
    fibers[threadIdx.x].copies.push_back({to, is_there ? from : nullptr, fibers[threadIdx.x].groups});
}

void end_copy_group() { fibers[threadIdx.x].groups++; }

void await_copies(unsigned open) {
    Fiber& own = fibers[threadIdx.x];
    auto copy = own.copies.begin();
    for (; copy != own.copies.end() && copy->group + open < own.groups; copy++) {
        touch(copy->to, 16, true, nullptr);
        own.has_unpublished = true;
        copy->from ? memcpy(copy->to, copy->from, 16) : memset(copy->to, 0, 16);
    }
    own.copies.erase(own.copies.begin(), copy);
}

}  // namespace standin
