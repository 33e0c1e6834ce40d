// `wgmma` of 64 by 128 by 16, with its left operand in registers. A product is worked out as late as it may be, so one
// whose operands are changed before it has been waited for is caught.

#include <cstdlib>
#include <cstring>

#include "standin.h"

namespace standin {

bool is_sm_90;

namespace {

struct Pending {
    float (*c)[4];
    const unsigned* registers;
    unsigned a[4];
    uint64_t b;
    bool is_bf16;
    unsigned group;
    // Rows g and g + 8 of the left operand.
    float left[2][16];
};

struct Thread {
    std::vector<Pending> pending;
    unsigned groups;
    bool is_fenced;
} threads[1024];

void share_rows(void* const* lanes) {
    float a[16][16];
    for (int lane = 0; lane < 32; lane++) {
        const Pending& own = *static_cast<Pending*>(lanes[lane]);
        const __m256 values = widen(own.a, own.is_bf16);
        for (int i = 0; i < 8; i++) a[lane / 4 + i / 2 % 2 * 8][lane % 4 * 2 + i % 2 + i / 4 * 8] = values[i];
    }
    for (int lane = 0; lane < 32; lane++) {
        for (int r = 0; r < 2; r++) memcpy(static_cast<Pending*>(lanes[lane])->left[r], a[lane / 4 + 8 * r], sizeof a[0]);
    }
}

// Eight of the inputs of a column. The swizzle is on the address itself: bits 7 to 9 flip bits 4 to 6.
const char* chunk_of(uint64_t descriptor, int column, int chunk) {
    const unsigned start = (descriptor & 0x3fff) << 4, stride = (descriptor >> 32 & 0x3fff) << 4;
    const unsigned address = start + column / 8 * stride + column % 8 * 128 + chunk * 16;
    return shared_at(address ^ (address >> 3 & 0x70));
}

// The lanes of a warp share this out.
void touch_columns(uint64_t descriptor) {
    for (int at = threadIdx.x % 32; at < 256; at += 32) touch(chunk_of(descriptor, at / 2, at % 2), 16, false, nullptr);
}

// STANDIN_WRONG_WGMMA makes it another instruction than the kernels take it for.
void complete(const Pending& product) {
    static const int slip = getenv("STANDIN_WRONG_WGMMA") != nullptr;
    if (memcmp(product.registers, product.a, sizeof product.a)) fail("the registers of a wgmma changed while it ran");
    touch_columns(product.b);
    for (int i = 0; i < 32; i++) {
        const int column = i / 2 * 8 + threadIdx.x % 4 * 2 + i % 2;
        const __m256 low = widen(chunk_of(product.b, column, slip), product.is_bf16), high = widen(chunk_of(product.b, column, !slip), product.is_bf16);
        for (int r = 0; r < 2; r++) {
            const __m256 terms = low * _mm256_loadu_ps(product.left[r]) + high * _mm256_loadu_ps(product.left[r] + 8);
            const __m128 folded = _mm256_castps256_ps128(terms) + _mm256_extractf128_ps(terms, 1);
            product.c[i / 2][2 * r + i % 2] += folded[0] + folded[1] + folded[2] + folded[3];
        }
    }
}

}  // namespace

void begin_products() { threads[threadIdx.x].is_fenced = true; }

void start_product(float (*c)[4], const unsigned* a, uint64_t b, bool is_bf16) {
    Thread& own = threads[threadIdx.x];
    if (!is_sm_90 || blockDim.x % 128) fail("wgmma outside sm_90, or in part of a warpgroup");
    if (b >> 62 != 1 || b >> 46 & 0xffff || (b & 0x3fff) << 4 & 0x380) fail("a wgmma whose matrix is not in aligned rows with the 128-byte swizzle");
    if (!own.is_fenced) fail("a wgmma with no fence before it");
    if (!is_shared_published()) fail("a wgmma that may not see what was copied to shared memory");
    touch_columns(b);
    Pending product{c, a, {a[0], a[1], a[2], a[3]}, b, is_bf16, own.groups, {}};
    meet(share_rows, &product);
    own.pending.push_back(product);
}

void end_product_group() { threads[threadIdx.x].groups++, threads[threadIdx.x].is_fenced = false; }

void await_products(unsigned open) {
    Thread& own = threads[threadIdx.x];
    auto product = own.pending.begin();
    for (; product != own.pending.end() && product->group + open < own.groups; product++) complete(*product);
    own.pending.erase(own.pending.begin(), product);
}

bool forget_products() {
    Thread& own = threads[threadIdx.x];
    const bool had_any = !own.pending.empty();
    own.pending.clear(), own.is_fenced = false;
    return had_any;
}

}  // namespace standin
