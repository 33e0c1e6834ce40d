// Products of many rows on the tensor cores. A convolution is the same product, whose taps are offsets into the
// staged rows, so nothing is unfolded. Three blocks of inputs are in shared memory or on their way at any time.

constexpr int STAGES = 3;

template <bool INT8, int SIDE>
struct GemmStage {
    uint4 inputs[SIDE * 8];
    uint4 weights[SIDE * (INT8 ? 4 : 8)];
    uint4 steps[SIDE / 8];
};

struct Operands {
    const half* staged;
    // Null, or what each staged row was divided by.
    const float* scales;
    const uint4* weights;
    const uint4* steps;
    // Null if each output row has the staged row and the skip row of its own number.
    const Sources* sources;
    int tiles, blocks, taps, dilation;
};

// A block of threads computes a square of `SIDE`, and a warp `SIDE / 2` rows by 32 outputs of that.
template <bool INT8, int SIDE>
DEVICE void gemm(const Operands& in, const Output& out) {
    constexpr int THREADS = 2 * SIDE, CHUNKS = INT8 ? 4 : 8, DOWN = SIDE / 32;
    typedef GemmStage<INT8, SIDE> Stages[STAGES];
    SHARED_BY_LAUNCH(Stages, stages);
    const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, group = lane / 4, place = lane % 4;
    const int top = blockIdx.x * SIDE, first_tile = blockIdx.y * (SIDE / TILE);
    const int warp_top = warp % 2 * (SIDE / 2), warp_left = warp / 2 * 32, depth = in.taps * in.blocks;
    const bool has_work = top + warp_top < out.rows && first_tile + warp_left / TILE < in.tiles;

    // Past an edge the last row or tile is read again, and its sums are not stored.
    int first_taps[SIDE * 8 / THREADS];
#pragma unroll
    for (int turn = 0; turn < SIDE * 8 / THREADS; turn++) {
        const int row = min(top + turn * (THREADS / 8) + static_cast<int>(threadIdx.x) / 8, out.rows - 1);
        first_taps[turn] = in.sources ? in.sources[row].staged : row;
    }
    const auto fetch = [&](int k) {
        if (k < depth) {
            GemmStage<INT8, SIDE>& stage = stages[k % STAGES];
            const int tap = k / in.blocks, block = k - tap * in.blocks;
#pragma unroll
            for (int turn = 0; turn < SIDE * 8 / THREADS; turn++) {
                const int row = turn * (THREADS / 8) + threadIdx.x / 8, chunk = threadIdx.x % 8;
                const size_t source = first_taps[turn] + tap * in.dilation;
                copy_async(&stage.inputs[swizzled<8>(row, chunk)], in.staged + (source * in.blocks + block) * BLOCK + chunk * 8);
            }
            const auto run = [&](int tile) { return static_cast<size_t>(min(first_tile + tile, in.tiles - 1)) * depth + k; };
#pragma unroll
            for (int turn = 0; turn < SIDE * CHUNKS / THREADS; turn++) {
                const int at = turn * THREADS + threadIdx.x, row = at / CHUNKS;
                const uint4* source = in.weights + run(row / TILE) * TILE * CHUNKS + at % (TILE * CHUNKS);
                copy_async(&stage.weights[INT8 ? at : swizzled<8>(row, at % 8)], source);
            }
            if (INT8 && threadIdx.x < SIDE / 8) copy_async(&stage.steps[threadIdx.x], in.steps + run(threadIdx.x / 2) * 2 + threadIdx.x % 2);
        }
        end_copy_group();
    };

    float sums[DOWN][4][4] = {};
    for (int k = 0; k < STAGES - 1; k++) fetch(k);
    for (int k = 0; k < depth; k++) {
        await_copies<STAGES - 2>();
        // This stage has arrived for every thread, and all have finished with the one that is filled next.
        __syncthreads();
        fetch(k + STAGES - 1);
        if (!has_work) continue;
        const GemmStage<INT8, SIDE>& stage = stages[k % STAGES];
        uint4 bytes[4];
        unsigned steps[4];
        if (INT8) {
#pragma unroll
            for (int n = 0; n < 4; n++) {
                bytes[n] = stage.weights[(warp_left + 8 * n) * 4 + lane];
                steps[n] = 0x10001u * reinterpret_cast<const half*>(stage.steps)[warp_left + 8 * n + group];
            }
        }
#pragma unroll
        for (int part = 0; part < 4; part++) {
            unsigned b[2][4];
#pragma unroll
            for (int tile = 0; tile < 2; tile++) {
                if (INT8) {
#pragma unroll
                    for (int i = 0; i < 4; i++) {
                        // 0x64 before a byte is the half 1024 + byte, and 0x6480 is 1024 + 128.
                        const unsigned pair = __byte_perm(word(bytes[2 * tile + i / 2], part), 0x64u, i % 2 ? 0x4342 : 0x4140);
                        b[tile][i] = offset_and_scale(pair, 0x64806480u, steps[2 * tile + i / 2]);
                    }
                } else {
                    const int row = warp_left + tile * TILE + lane % 8 + lane / 16 * 8;
                    load_matrices(b[tile], &stage.weights[swizzled<8>(row, 2 * part + lane / 8 % 2)]);
                }
            }
#pragma unroll
            for (int m = 0; m < DOWN; m++) {
                unsigned a[4];
                load_matrices(a, &stage.inputs[swizzled<8>(warp_top + 16 * m + lane % 16, 2 * part + lane / 16)]);
#pragma unroll
                for (int n = 0; n < 4; n++) mma_half(sums[m][n], a, b[n / 2][n % 2 * 2], b[n / 2][n % 2 * 2 + 1]);
            }
        }
    }

#pragma unroll
    for (int m = 0; m < 2 * DOWN; m++) {
        const int row = top + warp_top + 8 * m + group;
        if (row >= out.rows) continue;
        const Sources sources = in.sources ? in.sources[row] : Sources{row, row};
        const float scale = in.scales ? in.scales[sources.staged] : 1.0f;
        Output own = out;
        if (out.skip) own.skip += static_cast<long long>(sources.skip - row) * out.cols;
#pragma unroll
        for (int n = 0; n < 4; n++) {
            const int tile = first_tile + warp_left / TILE + n / 2, at = m % 2 * 2 + n % 2;
            const float first = sums[m / 2][n / 2 * 2][at], second = sums[m / 2][n / 2 * 2 + 1][at];
            if (tile < in.tiles) finish(own, row, tile, 2 * place + n % 2, scale * first, scale * second);
        }
    }
}

#define GEMM(name, INT8, SIDE)                                                                                       \
    KERNEL(2 * SIDE, INT8 ? 1 : 2)                                                                                   \
    name(const half* staged, const float* scales, const uint4* weights, const uint4* steps, const Sources* sources,  \
         int tiles, int blocks, int taps, int dilation, float* values, const float* bias, const float* skip,         \
         int rows, int cols, int activation, int accumulate) {                                                       \
        gemm<INT8, SIDE>({staged, scales, weights, steps, sources, tiles, blocks, taps, dilation},                   \
                         {values, bias, skip, rows, cols, activation, accumulate});                                  \
    }

GEMM(gemm_half_64, false, 64)
GEMM(gemm_half_128, false, 128)
GEMM(gemm_int8_64, true, 64)
GEMM(gemm_int8_128, true, 128)
