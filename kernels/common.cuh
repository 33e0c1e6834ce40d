// What several kernels share. The constants and layouts here are mirrored in src/compute/cuda.

constexpr float LOWEST = -1e30f;
constexpr float LOG2_E = 1.44269504f;

enum Activation { NONE, RELU, GELU, GELU_TANH, TANH, SILU, SWIGLU, TANH_SIGMOID, GLU, GEGLU, RELU2, ELU };

// Saturates, so that no activation ever becomes infinite.
DEVICE unsigned to_halves(float low, float high) {
    return round_pair(fminf(fmaxf(low, -65504.0f), 65504.0f), fminf(fmaxf(high, -65504.0f), 65504.0f));
}

DEVICE unsigned word(const uint4& v, int index) {
    return index == 0 ? v.x : index == 1 ? v.y : index == 2 ? v.z : v.w;
}

DEVICE float half_of(const uint4& v, int index) {
    return from_half(static_cast<half>(word(v, index / 2) >> index % 2 * 16));
}

DEVICE float warp_sum(float value, int lanes = 32) {
#pragma unroll
    for (int gap = 1; gap < lanes; gap *= 2) value += __shfl_xor_sync(~0u, value, gap);
    return value;
}

DEVICE float warp_max(float value, int lanes = 32) {
#pragma unroll
    for (int gap = 1; gap < lanes; gap *= 2) value = fmaxf(value, __shfl_xor_sync(~0u, value, gap));
    return value;
}

// Where a row's 16-byte chunk goes in shared memory, so that the eight rows of a matrix fall in different banks.
template <int CHUNKS>
DEVICE int swizzled(int row, int chunk) {
    return row * CHUNKS + (chunk ^ (row & 7));
}

DEVICE float sigmoid(float x) {
    return __fdividef(1.0f, 1.0f + __expf(fminf(-x, 80.0f)));
}

// Only a gated activation reads `b`.
DEVICE float activate(int activation, float a, float b) {
    switch (activation) {
        case RELU: return fmaxf(a, 0.0f);
        case GELU: return 0.5f * a * (1.0f + erff(a * 0.70710678f));
        case GELU_TANH: return a * sigmoid(a * (1.5957691f + 0.07135482f * a * a));
        case GEGLU: return a * sigmoid(a * (1.5957691f + 0.07135482f * a * a)) * b;
        case RELU2: return a > 0.0f ? a * a : 0.0f;
        case ELU: return a > 0.0f ? a : __expf(a) - 1.0f;
        case TANH: return 2.0f * sigmoid(2.0f * a) - 1.0f;
        case SILU: return a * sigmoid(a);
        case GLU: return a * sigmoid(b);
        case SWIGLU: return a * sigmoid(a) * b;
        case TANH_SIGMOID: return (2.0f * sigmoid(2.0f * a) - 1.0f) * sigmoid(b);
        default: return a;
    }
}

// The `count` blocks that share a counter each write their part of a result, and then call this. It is true in the one
// that comes last, which may then read every part. No block waits for another, and the counter is left at zero.
DEVICE bool is_last_block(unsigned* counter, int count, int& shared_answer) {
    __syncthreads();
    if (threadIdx.x == 0) shared_answer = take_ticket(counter, count - 1) == count - 1u;
    __syncthreads();
    return shared_answer;
}
