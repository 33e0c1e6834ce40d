// What several kernels share. The constants and layouts here are mirrored in src/compute/cuda.

// Weights are stored by tile of 16 outputs, then by block of 64 inputs, then by output. In a gated layer a tile is
// 8 outputs and then their 8 gates. An int8 weight is (byte - 128) times the step of its output's block.
constexpr int TILE = 16;
constexpr int BLOCK = 64;
constexpr int PAGE = 32;
constexpr float LOWEST = -1e30f;
constexpr float LOG2_E = 1.44269504f;

enum Activation { NONE, RELU, GELU, GELU_TANH, TANH, SILU, SWIGLU, TANH_SIGMOID, GLU };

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
        case TANH: return 2.0f * sigmoid(2.0f * a) - 1.0f;
        case SILU: return a * sigmoid(a);
        case GLU: return a * sigmoid(b);
        case SWIGLU: return a * sigmoid(a) * b;
        case TANH_SIGMOID: return (2.0f * sigmoid(2.0f * a) - 1.0f) * sigmoid(b);
        default: return a;
    }
}

// The end of a product: bias, activation and residuals are applied while the sums are still in registers.
struct Output {
    float* values;
    const float* bias;
    // Null, or a tensor whose rows line up with the output's.
    const float* skip;
    int rows, cols, activation, accumulate;
};

DEVICE void store(const Output& out, int row, int col, float value) {
    if (col >= out.cols) return;
    const size_t at = static_cast<size_t>(row) * out.cols + col;
    if (out.skip) value += out.skip[at];
    out.values[at] = out.accumulate ? out.values[at] + value : value;
}

// Takes the sums of outputs `place` and `place + 8` of a tile.
DEVICE void finish(const Output& out, int row, int tile, int place, float first, float second) {
    first += out.bias[tile * TILE + place];
    second += out.bias[tile * TILE + place + 8];
    const bool is_gated = out.activation >= SWIGLU;
    store(out, row, tile * (is_gated ? 8 : TILE) + place, activate(out.activation, first, second));
    if (!is_gated) store(out, row, tile * TILE + place + 8, activate(out.activation, second, 0.0f));
}

// Where an output row of a convolution finds its first tap among the staged rows, and its row of the skip tensor.
struct Sources {
    int staged, skip;
};

// One row of a step. A row that only pads a batch has a length of zero. It sees no position before `first_seen`.
struct Row {
    int position, length, first_page, first_seen;
};

// The rows of one sequence.
struct Span {
    int first_row, rows, length, first_page;
};

// One layer's keys and values: by page, head, keys or values, token and dimension. A head is padded to `DIM`.
template <int DIM>
DEVICE size_t keys_at(int page, int page_size, int head) {
    return static_cast<size_t>(page) * page_size + head * 2 * PAGE * DIM;
}
