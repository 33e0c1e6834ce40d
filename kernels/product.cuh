// What every kernel that multiplies rows by a matrix shares: its operands, a block's share of the work, and the end.
//
// The grid goes over groups of rows, groups of outputs, and splits of the inputs (split-K).

// Weights are stored by tile of 16 outputs, then by block of inputs, then by output. A block is 64 inputs, or 32 in
// f32. In a gated layer a tile is 8 outputs and then their 8 gates. An int8 weight is (byte - 128) times the step of
// its output's block.
constexpr int TILE = 16;
constexpr int BLOCK = 64;

enum Format { INT8, F16, BF16, F32 };

// The 16-byte chunks of one output's block.
template <Format FORMAT>
constexpr int WEIGHT_CHUNKS = FORMAT == INT8 ? 4 : 8;

// Where an output row of a convolution finds its first tap among the staged rows, and its row of the skip tensor.
struct Sources {
    int staged, skip;
};

struct Product {
    // Rows of floats for a GEMV, and for a GEMM those of `stage_rows`.
    const void* x;
    // Null, or what each staged row was divided by.
    const float* scales;
    // Null, or the weights of an RMS norm, which only a GEMV applies.
    const float* norm;
    float epsilon;
    const uint4* weights;
    const half* steps;
    const float* bias;
    int tiles, blocks, taps, dilation;
    // Null if each output row has the input row and the skip row of its own number.
    const Sources* sources;
    // Null but for experts, as `route_rows` leaves them. Slot `s` reads row `s / slots_per_row`, and writes row `s`.
    const int *tally, *groups, *slots;
    int slots_per_row, expert_bytes;
    // For joining the splits.
    float4* parts;
    unsigned* tickets;
    float* values;
    // Null, or a tensor that is added to the output.
    const float* skip;
    int rows, cols, activation, accumulate;
};

#define PRODUCT_KERNEL(name, threads, blocks_at_once, ...)                                                           \
    KERNEL(threads, blocks_at_once)                                                                                  \
    name(const void* x, const float* scales, const float* norm, float epsilon, const uint4* weights,                 \
         const half* steps, const float* bias, int tiles, int blocks, int taps, int dilation, const Sources* sources, \
         const int* tally, const int* groups, const int* slots, int slots_per_row, int expert_bytes, float4* parts,  \
         unsigned* tickets, float* values, const float* skip, int rows, int cols, int activation, int accumulate) {  \
        __VA_ARGS__({x, scales, norm, epsilon, weights, steps, bias, tiles, blocks, taps, dilation, sources, tally,  \
                     groups, slots, slots_per_row, expert_bytes, parts, tickets, values, skip, rows, cols,           \
                     activation, accumulate});                                                                       \
    }

// A block's share.
struct Work {
    // Its rows: these slots, or without experts those from `top`. A block that has none must do nothing.
    const int* slots;
    int top, count;
    // From the first expert's matrix to its own.
    size_t offset;
    // Its blocks of inputs, counted across the taps.
    int first, end;
};

template <int ROWS>
DEVICE Work work_of(const Product& p) {
    const int depth = p.taps * p.blocks, top = blockIdx.x * ROWS;
    const int first = depth * blockIdx.z / gridDim.z, end = depth * (blockIdx.z + 1) / gridDim.z;
    if (!p.tally) return {nullptr, top, min(ROWS, p.rows - top), 0, first, end};
    await_inputs();
    if (static_cast<int>(blockIdx.x) >= p.tally[0]) return {};
    const int start = p.groups[blockIdx.x], expert = start / p.rows;
    const int count = min(ROWS, p.tally[1 + expert] - start % p.rows);
    return {p.slots + start, 0, count, static_cast<size_t>(expert) * p.expert_bytes, first, end};
}

template <typename T>
DEVICE const T* of_expert(const Work& work, const T* first) {
    return reinterpret_cast<const T*>(reinterpret_cast<const char*>(first) + work.offset);
}

DEVICE int input_row(const Product& p, const Work& work, int i) {
    return work.slots ? work.slots[i] / p.slots_per_row : p.sources ? p.sources[work.top + i].staged : work.top + i;
}

// Weights are always the left operand, so a lane has the sums of outputs g and g + 8 for rows 2t and 2t + 1.
template <Format FORMAT>
DEVICE void multiply(float (&c)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {
    if (FORMAT == INT8 || FORMAT == F16) return mma_half(c, a, b0, b1);
    if (FORMAT == BF16) return mma_bf16(c, a, b0, b1);
    // A float is the sum of two in tf32. The tensor cores round towards zero, so the running sum is kept outside them
    // (Ootomo and Yokota, https://arxiv.org/abs/2203.03341).
    const auto high = [](unsigned bits) { return round_tf32(__uint_as_float(bits)); };
    const auto low = [&](unsigned bits) { return round_tf32(__uint_as_float(bits) - __uint_as_float(high(bits))); };
    const unsigned highs[4] = {high(a[0]), high(a[1]), high(a[2]), high(a[3])}, lows[4] = {low(a[0]), low(a[1]), low(a[2]), low(a[3])};
    float products[4] = {};
    mma_tf32(products, lows, high(b0), high(b1));
    mma_tf32(products, highs, low(b0), low(b1));
    mma_tf32(products, highs, high(b0), high(b1));
#pragma unroll
    for (int i = 0; i < 4; i++) c[i] += products[i];
}

// A quarter of a block in int8, as a left operand. A lane has 16 bytes and the step of output g, and those of g + 8.
DEVICE void dequantise(unsigned (&a)[4], const uint4& upper, const uint4& lower, const half (&steps)[2], int quarter) {
#pragma unroll
    for (int i = 0; i < 4; i++) {
        // 0x64 before a byte is the half 1024 + byte, and 0x6480 is 1024 + 128.
        const unsigned pair = __byte_perm(word(i % 2 ? lower : upper, quarter), 0x64u, i / 2 ? 0x4342 : 0x4140);
        a[i] = offset_and_scale(pair, 0x64806480u, 0x10001u * steps[i % 2]);
    }
}

// A block's sums pass through shared memory, so that it writes whole lines of the output.
template <int ROWS, int COLS>
struct Sums {
    // Any gates are in the second half of a row. After those comes the sum of the squares of its inputs.
    float values[ROWS][COLS + 4];
    int targets[ROWS], skips[ROWS];
    float scales[ROWS];
    int is_last;
};

DEVICE bool is_gated(const Product& p) {
    return p.activation >= SWIGLU && p.activation <= GEGLU;
}

// Takes the results of one `multiply`: those of the block's tile `tile`, for the eight rows from `top`.
template <int ROWS, int COLS>
DEVICE void put_sums(const Product& p, Sums<ROWS, COLS>& sums, int tile, int top, const float (&c)[4]) {
    const int lane = threadIdx.x % 32, col = tile * (is_gated(p) ? 8 : TILE) + lane / 4, gap = is_gated(p) ? COLS / 2 : 8;
#pragma unroll
    for (int i = 0; i < 4; i++) sums.values[top + 2 * (lane % 4) + i % 2][col + i / 2 * gap] = c[i];
}

// One thread calls this for each of the block's rows.
template <int ROWS, int COLS>
DEVICE void put_row(const Product& p, const Work& work, Sums<ROWS, COLS>& sums, int i, float squares) {
    const int target = work.slots ? work.slots[i] : work.top + i;
    store_whole(reinterpret_cast<float4*>(&sums.values[i][COLS]), {squares, 0.0f, 0.0f, 0.0f});
    sums.targets[i] = target;
    sums.skips[i] = p.sources ? p.sources[target].skip : target;
    sums.scales[i] = p.scales ? p.scales[input_row(p, work, i)] : 1.0f;
}

// The column of the output that a thread finishes, with its bias and that of its gate.
struct Column {
    int col;
    float bias, gate_bias;
};

template <int COLS>
DEVICE Column column_of(const Product& p, const Work& work) {
    const int width = is_gated(p) ? COLS / 2 : COLS, col = blockIdx.y * width + threadIdx.x % width;
    const float* bias = of_expert(work, p.bias) + (is_gated(p) ? col / 8 * TILE + col % 8 : col);
    return {col, col < p.cols ? bias[0] : 0.0f, col < p.cols && is_gated(p) ? bias[8] : 0.0f};
}

// True in the one block of the splits that is left with their total. It adds them in order, so results are repeatable.
template <int ROWS, int COLS>
DEVICE bool join_splits(const Product& p, const Work& work, Sums<ROWS, COLS>& sums) {
    constexpr int WIDTH = (COLS + 4) / 4;
    const int group = blockIdx.y * gridDim.x + blockIdx.x, splits = gridDim.z;
    float4 *own = reinterpret_cast<float4*>(sums.values), *parts = p.parts + static_cast<size_t>(group) * splits * ROWS * WIDTH;
    for (int at = threadIdx.x; at < work.count * WIDTH; at += blockDim.x) parts[blockIdx.z * ROWS * WIDTH + at] = load_whole(own + at);
    if (!is_last_block(p.tickets + group, splits, sums.is_last)) return false;
#pragma unroll 1
    for (int at = threadIdx.x; at < work.count * WIDTH; at += blockDim.x) {
        float4 total = {};
#pragma unroll 4
        for (int split = 0; split < splits; split++) {
            const float4 part = parts[split * ROWS * WIDTH + at];
            total = {total.x + part.x, total.y + part.y, total.z + part.z, total.w + part.w};
        }
        store_whole(own + at, total);
    }
    __syncthreads();
    return true;
}

// Applies the norm, bias, activation and residuals. A thread asks for `AHEAD` residuals before it waits for any.
template <int AHEAD, int ROWS, int COLS>
DEVICE void finish(const Product& p, const Work& work, const Column& column, Sums<ROWS, COLS>& sums) {
    __syncthreads();
    if ((gridDim.z > 1 && !join_splits(p, work, sums)) || column.col >= p.cols) return;
    const int width = is_gated(p) ? COLS / 2 : COLS, own = threadIdx.x % width, stride = blockDim.x / width;
    const auto at = [&](int row) { return static_cast<size_t>(row) * p.cols + column.col; };
#pragma unroll 1
    for (int first = threadIdx.x / width; first < work.count; first += AHEAD * stride) {
        float residuals[AHEAD] = {};
#pragma unroll
        for (int turn = 0; turn < AHEAD; turn++) {
            const int i = first + turn * stride;
            if (i < work.count && p.skip) residuals[turn] = p.skip[at(sums.skips[i])];
            if (i < work.count && p.accumulate) residuals[turn] += p.values[at(sums.targets[i])];
        }
#pragma unroll
        for (int turn = 0; turn < AHEAD; turn++) {
            const int i = first + turn * stride;
            if (i >= work.count) break;
            const float* row = sums.values[i];
            const float scale = p.norm ? rsqrtf(row[COLS] / (p.blocks * BLOCK) + p.epsilon) : sums.scales[i];
            const float gate = is_gated(p) ? scale * row[own + COLS / 2] + column.gate_bias : 0.0f;
            p.values[at(sums.targets[i])] = activate(p.activation, scale * row[own] + column.bias, gate) + residuals[turn];
        }
    }
}
