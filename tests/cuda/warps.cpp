// The instructions that a warp executes together, with the layouts of NVIDIA's PTX manual.
// Lane 4 * g + t is in group g, at place t.

#include <immintrin.h>

#include <algorithm>
#include <cstring>

#include "standin.h"

namespace standin {

namespace {

template <int DEPTH>
void multiply(void* const* lanes, const float (&a)[16][DEPTH], const float (&b)[DEPTH][8]) {
    float c[16][8];
    for (int row = 0; row < 16; row++) {
        __m256 sums = _mm256_setzero_ps();
        for (int k = 0; k < DEPTH; k++) sums += a[row][k] * _mm256_loadu_ps(b[k]);
        _mm256_storeu_ps(c[row], sums);
    }
    for (int lane = 0; lane < 32; lane++) {
        for (int i = 0; i < 4; i++) static_cast<Product*>(lanes[lane])->c[i] += c[lane / 4 + i / 2 * 8][lane % 4 * 2 + i % 2];
    }
}

template <bool IS_BF16>
void multiply_narrow(void* const* lanes) {
    float a[16][16], b[16][8];
    for (int lane = 0; lane < 32; lane++) {
        const Product& own = *static_cast<Product*>(lanes[lane]);
        const int g = lane / 4, t = lane % 4;
        const __m256 left = widen(own.a, IS_BF16), right = widen(own.b, IS_BF16);
        for (int i = 0; i < 8; i++) a[g + i / 2 % 2 * 8][2 * t + i % 2 + i / 4 * 8] = left[i];
        for (int i = 0; i < 4; i++) b[2 * t + i % 2 + i / 2 * 8][g] = right[i];
    }
    multiply(lanes, a, b);
}

template <bool TRANSPOSED>
void spread(void* const* lanes) {
    uint16_t rows[32][8];
    for (int lane = 0; lane < 32; lane++) memcpy(rows[lane], static_cast<Matrices*>(lanes[lane])->row, 16);
    for (int lane = 0; lane < 32; lane++) {
        const int g = lane / 4, t = lane % 4;
        for (int m = 0; m < 4; m++) {
            const auto at = [&](int i) -> unsigned { return TRANSPOSED ? rows[8 * m + 2 * t + i][g] : rows[8 * m + g][2 * t + i]; };
            static_cast<Matrices*>(lanes[lane])->result[m] = at(0) | at(1) << 16;
        }
    }
}

}  // namespace

void shuffle(void* const* lanes) {
    for (int lane = 0; lane < 32; lane++) {
        Shuffle& own = *static_cast<Shuffle*>(lanes[lane]);
        own.result = static_cast<Shuffle*>(lanes[(lane ^ own.gap) % 32])->value;
    }
}

// The only one of these that orders accesses to memory.
void sync_warp(void* const*) { clock.warps[threadIdx.x / 32] = ++clock.now; }

void largest(void* const* lanes) {
    unsigned top = 0;
    for (int lane = 0; lane < 32; lane++) top = std::max(top, *static_cast<unsigned*>(lanes[lane]));
    for (int lane = 0; lane < 32; lane++) *static_cast<unsigned*>(lanes[lane]) = top;
}

void multiply_halves(void* const* lanes) { multiply_narrow<false>(lanes); }
void multiply_bf16(void* const* lanes) { multiply_narrow<true>(lanes); }

void multiply_tf32(void* const* lanes) {
    const auto value = [](unsigned bits) { return __builtin_bit_cast(float, bits & ~0x1fffu); };
    float a[16][8], b[8][8];
    for (int lane = 0; lane < 32; lane++) {
        const Product& own = *static_cast<Product*>(lanes[lane]);
        for (int i = 0; i < 4; i++) a[lane / 4 + i % 2 * 8][lane % 4 + i / 2 * 4] = value(own.a[i]);
        for (int i = 0; i < 2; i++) b[lane % 4 + 4 * i][lane / 4] = value(own.b[i]);
    }
    multiply(lanes, a, b);
}

void spread_matrices(void* const* lanes) { spread<false>(lanes); }
void spread_transposed(void* const* lanes) { spread<true>(lanes); }

}  // namespace standin
