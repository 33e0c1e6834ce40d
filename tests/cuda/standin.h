// A stand-in for NVIDIA's driver, for tests only. It runs the kernels' own source on the CPU.
//
// driver.cpp is the API that cudarc calls, threads.cpp runs a launch, warps.cpp has the instructions that a warp
// executes together, and memory.cpp owns device memory and checks accesses to it.

#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <string>
#include <vector>

struct Dim {
    unsigned x, y, z;
};
extern Dim threadIdx, blockIdx, blockDim, gridDim;

namespace standin {

struct Kernel {
    // Copies the arguments, as a real launch does, and lists those that are pointers.
    std::function<std::function<void()>(void** arguments, std::vector<const void*>& pointers)> bind;
    unsigned max_threads = 0, max_shared = 48 << 10;
    std::string name;
};
std::map<std::string, Kernel>& kernels();

// Says whether it ran without a fault.
bool run(const Kernel& kernel, const std::function<void()>& body, Dim grid, unsigned threads, unsigned shared);
// From within a kernel: reports a fault and abandons the launch.
[[noreturn]] void fail(const char* format, ...) __attribute__((format(printf, 1, 2)));

void barrier(int line);
// Every lane brings its operands. Once all have come, the instruction runs once for the warp.
typedef void (*Instruction)(void* const* operands);
void meet(Instruction instruction, void* operands);
void* shared_memory(size_t bytes, bool by_launch);
void start_copy(void* to, const void* from, bool is_there);
void end_copy_group();
void await_copies(unsigned open);

struct Shuffle {
    float value, result;
    int gap;
};
struct Product {
    unsigned a[4], b[2];
    float c[4];
};
struct Matrices {
    uint16_t row[8];
    unsigned result[4];
};
void shuffle(void* const*), sync_warp(void* const*), multiply_halves(void* const*), multiply_tf32(void* const*);
void spread_matrices(void* const*), spread_transposed(void* const*);

// The largest finite value that the running kernel has rounded to a half.
extern float largest_rounded;

void* allocate(size_t bytes, int device);
// Gives the size, or zero if there is no such allocation.
size_t release(void* pointer);
// -1 unless the whole range is in one allocation.
int owner(const void* pointer, size_t bytes);
bool is_shared(const void* pointer);
char* open_shared(size_t bytes);
void touch(const void* pointer, size_t bytes, bool is_write);

// What orders two accesses. Each is the time of the latest such event.
struct Clock {
    uint32_t now, launch, block, barrier, warps[32];
};
extern Clock clock;

}  // namespace standin
