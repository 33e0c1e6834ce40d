// A stand-in for NVIDIA's driver, for tests only. It runs the kernels' own source on the CPU.
//
// driver.cpp is the API that cudarc calls, threads.cpp runs a launch, warps.cpp and wgmma.cpp have the instructions that
// threads execute together, memory.cpp owns device memory and checks accesses to it, and banks.cpp counts bank conflicts.
// cublas.cpp is for the test of the benchmark.

#pragma once

#include <immintrin.h>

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
void await_inputs();
bool has_awaited_inputs();
void publish_shared();
// Whether every copy that had arrived by the last barrier had been published.
bool is_shared_published();

// The running kernel's image is the cubin for sm_90.
extern bool is_sm_90;
void begin_products();
void start_product(float (*c)[4], const unsigned* a, uint64_t b, bool is_bf16);
void end_product_group();
void await_products(unsigned open);
// Drops what the running thread has started, and says whether that was anything.
bool forget_products();

// Eight values of 16 bits.
inline __m256 widen(const void* values, bool is_bf16) {
    const __m128i narrow = _mm_loadu_si128(static_cast<const __m128i*>(values));
    return is_bf16 ? _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_cvtepu16_epi32(narrow), 16)) : _mm256_cvtph_ps(narrow);
}

struct Shuffle {
    float value, result;
    int gap;
};
struct Product {
    // Only half of `b` is used.
    unsigned a[4], b[4];
    float c[4];
};
struct Matrices {
    uint16_t row[8];
    unsigned result[4];
};
void shuffle(void* const*), sync_warp(void* const*), multiply_halves(void* const*), multiply_tf32(void* const*);
void multiply_bf16(void* const*), largest(void* const*), spread_matrices(void* const*), spread_transposed(void* const*);

// The largest finite value that the running kernel has rounded to a half.
extern float largest_rounded;

void* allocate(size_t bytes, int device);
// Gives the size, or zero if there is no such allocation.
size_t release(void* pointer);
// -1 unless the whole range is in one allocation.
int owner(const void* pointer, size_t bytes);
bool is_shared(const void* pointer);
char* open_shared(size_t bytes);
// As `__cvta_generic_to_shared`, and back.
unsigned shared_address(const void* pointer);
const char* shared_at(unsigned address);
// `site` tells one instruction from another. With none, its bank conflicts are not counted.
void touch(const void* pointer, size_t bytes, bool is_write, const void* site);
// One access on each side, however the compiler would have split it.
void move(void* to, const void* from, size_t bytes);
int add_atomically(int* to, int amount);
unsigned take_ticket(unsigned* counter, unsigned last);

void note_banks(unsigned address, size_t bytes, const void* site);
// The warp has stopped. Gives the further passes that its accesses since the last call would have taken.
unsigned count_conflicts();
// Those of the running kernel.
extern unsigned conflicts;

// What orders two accesses. Each is the time of the latest such event.
struct Clock {
    uint32_t now, launch, block, barrier, warps[32];
};
extern Clock clock;

}  // namespace standin
