// CUDA C++ for g++: the parts of the language that the kernels use, and a twin for each wrapper of kernels/ptx.cuh.

#include <immintrin.h>

#include <cmath>
#include <cstring>
#include <tuple>

#include "standin.h"

typedef unsigned short half;
struct alignas(16) uint4 {
    unsigned x, y, z, w;
};
struct alignas(16) float4 {
    float x, y, z, w;
};
struct alignas(8) uint2 {
    unsigned x, y;
};
struct alignas(8) float2 {
    float x, y;
};

#define HAS_WGMMA 1
#define KERNEL(threads, blocks) static void
#define DEVICE static inline
#define SHARED(Type, name) Type& name = *static_cast<Type*>(standin::shared_memory(sizeof(Type), false))
#define SHARED_BY_LAUNCH(Type, name) Type& name = *static_cast<Type*>(standin::shared_memory(sizeof(Type), true))
#define __syncthreads() standin::barrier(__LINE__)
#define __syncwarp() standin::meet(standin::sync_warp, nullptr)
#define __expf expf
#define __sinf sinf

DEVICE int min(int a, int b) { return a < b ? a : b; }
DEVICE int max(int a, int b) { return a > b ? a : b; }
DEVICE int atomicAdd(int* to, int amount) { return standin::add_atomically(to, amount); }
DEVICE float rsqrtf(float x) { return 1.0f / sqrtf(x); }
DEVICE float __fdividef(float a, float b) { return a / b; }
DEVICE unsigned __float_as_uint(float x) { return __builtin_bit_cast(unsigned, x); }
DEVICE float __uint_as_float(unsigned x) { return __builtin_bit_cast(float, x); }

DEVICE unsigned __byte_perm(unsigned low, unsigned high, unsigned choice) {
    const uint64_t bytes = static_cast<uint64_t>(high) << 32 | low;
    const auto byte = [&](int i) { return static_cast<unsigned>(bytes >> 8 * (choice >> 4 * i & 7) & 255) << 8 * i; };
    return byte(0) | byte(1) | byte(2) | byte(3);
}

DEVICE float __shfl_xor_sync(unsigned mask, float value, int gap) {
    if (mask != ~0u) standin::fail("a shuffle among part of a warp");
    standin::Shuffle operands{value, 0.0f, gap};
    standin::meet(standin::shuffle, &operands);
    return operands.result;
}

DEVICE unsigned __reduce_max_sync(unsigned mask, unsigned value) {
    if (mask != ~0u) standin::fail("a reduction among part of a warp");
    standin::meet(standin::largest, &value);
    return value;
}

using standin::await_inputs, standin::take_ticket, standin::shared_address;
DEVICE void prefetch(const void*) {}

DEVICE float from_half(half value) { return _cvtsh_ss(value); }

DEVICE unsigned round_pair(float low, float high) {
    const float size = fmaxf(fabsf(low), fabsf(high));
    if (size > standin::largest_rounded) standin::largest_rounded = size;
    return _mm_cvtsi128_si32(_mm_cvtps_ph(_mm_set_ps(0, 0, high, low), _MM_FROUND_TO_NEAREST_INT));
}

// To the nearest, and ties to even.
DEVICE unsigned round_pair_bf16(float low, float high) {
    const auto narrow = [](float value) { return std::isnan(value) ? 0x7fff : (__float_as_uint(value) + 0x7fff + (__float_as_uint(value) >> 16 & 1)) >> 16; };
    return narrow(low) | narrow(high) << 16;
}

DEVICE unsigned offset_and_scale(unsigned a, unsigned b, unsigned c) {
    const auto wide = [](unsigned pair) { return _mm_cvtph_ps(_mm_cvtsi32_si128(pair)); };
    const __m128 gap = _mm_cvtph_ps(_mm_cvtps_ph(wide(a) - wide(b), _MM_FROUND_TO_NEAREST_INT));
    return _mm_cvtsi128_si32(_mm_cvtps_ph(gap * wide(c), _MM_FROUND_TO_NEAREST_INT));
}

// To the nearest, and ties away from zero.
DEVICE unsigned round_tf32(float value) { return std::isnan(value) ? 0x7fffe000 : (__float_as_uint(value) + 0x1000) & ~0x1fffu; }

DEVICE uint4 load_once(const uint4* from) {
    if (reinterpret_cast<uintptr_t>(from) % 16) standin::fail("a misaligned load of 16 bytes");
    return *from;
}

template <typename T>
DEVICE T load_whole(const T* from) {
    T value;
    standin::move(&value, from, sizeof value);
    return value;
}

template <typename T>
DEVICE void store_whole(T* to, const T& value) { standin::move(to, &value, sizeof value); }

DEVICE void multiply(standin::Instruction instruction, float (&c)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {
    standin::Product operands{{a[0], a[1], a[2], a[3]}, {b0, b1}, {c[0], c[1], c[2], c[3]}};
    standin::meet(instruction, &operands);
    for (int i = 0; i < 4; i++) c[i] = operands.c[i];
}

DEVICE void mma_half(float (&c)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) { multiply(standin::multiply_halves, c, a, b0, b1); }
DEVICE void mma_bf16(float (&c)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) { multiply(standin::multiply_bf16, c, a, b0, b1); }
DEVICE void mma_tf32(float (&c)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) { multiply(standin::multiply_tf32, c, a, b0, b1); }

DEVICE void spread(standin::Instruction instruction, unsigned (&to)[4], const uint4* row) {
    if (!standin::is_shared(row) || reinterpret_cast<uintptr_t>(row) % 16) standin::fail("ldmatrix of a row that is not 16 aligned bytes of shared memory");
    standin::Matrices operands;
    standin::move(operands.row, row, 16);
    standin::meet(instruction, &operands);
    for (int i = 0; i < 4; i++) to[i] = operands.result[i];
}

DEVICE void load_matrices(unsigned (&to)[4], const uint4* row) { spread(standin::spread_matrices, to, row); }
DEVICE void load_matrices_transposed(unsigned (&to)[4], const uint4* row) { spread(standin::spread_transposed, to, row); }

DEVICE void copy_async(uint4* to, const void* from, bool is_there = true) { standin::start_copy(to, from, is_there); }
using standin::end_copy_group;
template <int OPEN>
DEVICE void await_copies() { standin::await_copies(OPEN); }

using standin::publish_shared, standin::end_product_group;
DEVICE void begin_products(float (&)[16][4]) { standin::begin_products(); }
template <bool IS_BF16>
DEVICE void start_product(float (&c)[16][4], const unsigned (&a)[4], unsigned long long b) { standin::start_product(c, a, b, IS_BF16); }
template <int OPEN>
DEVICE void await_products(float (&)[16][4]) { standin::await_products(OPEN); }

template <typename... Parameters>
static bool enrol(const char* name, void (*kernel)(Parameters...), unsigned max_threads) {
    standin::Kernel& entry = standin::kernels()[name];
    entry.name = name;
    entry.max_threads = max_threads;
    entry.bind = [kernel](void** arguments, std::vector<const void*>& pointers) {
        std::tuple<Parameters...> values;
        const auto take = [&](auto& value) {
            memcpy(&value, *arguments++, sizeof value);
            if constexpr (std::is_pointer_v<std::decay_t<decltype(value)>>) pointers.push_back(value);
        };
        std::apply([&](auto&... value) { (take(value), ...); }, values);
        return std::function<void()>([kernel, values] { std::apply(kernel, values); });
    };
    return true;
}
