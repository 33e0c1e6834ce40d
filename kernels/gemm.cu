// Products of many rows on the tensor cores. A convolution is the same product, whose taps are offsets into the
// staged rows, so nothing is unfolded. Several blocks of inputs are in shared memory or on their way at any time.

template <Format FORMAT, int ROWS, int COLS, int STAGES>
union GemmShared {
    struct {
        uint4 inputs[STAGES][ROWS * 8];
        uint4 weights[STAGES][COLS * WEIGHT_CHUNKS<FORMAT>];
        uint4 steps[STAGES][COLS / 8];
    } stages;
    Sums<ROWS, COLS> sums;
};

// Gives a function that starts the copies of the work's `k`th block of inputs, as one group. Past an edge the last row
// or tile is read again, and its sums are not stored.
template <int THREADS, Format FORMAT, int ROWS, int COLS, int STAGES>
DEVICE auto fetcher(const Product& p, const Work& work, GemmShared<FORMAT, ROWS, COLS, STAGES>& shared) {
    constexpr int CHUNKS = WEIGHT_CHUNKS<FORMAT>, INPUTS = ROWS * 8 / THREADS, WEIGHTS = COLS * CHUNKS / THREADS;
    const int thread = threadIdx.x;
    // Where this thread's chunks of the first block are. In 32 bits they take half the registers that pointers would.
    const auto first_run = [&](int tile) { return min(static_cast<int>(blockIdx.y) * (COLS / TILE) + tile, p.tiles - 1) * p.taps * p.blocks; };
    unsigned inputs[INPUTS], weights[WEIGHTS];
#pragma unroll
    for (int turn = 0; turn < INPUTS; turn++) inputs[turn] = input_row(p, work, min((turn * THREADS + thread) / 8, work.count - 1)) * 8u * p.blocks + thread % 8;
#pragma unroll
    for (int turn = 0; turn < WEIGHTS; turn++) weights[turn] = 1u * TILE * CHUNKS * first_run((turn * THREADS + thread) / (TILE * CHUNKS)) + thread % (TILE * CHUNKS);
    const unsigned steps = 2 * first_run(thread / 2) + thread % 2;

    return [&p, &work, &shared, inputs, weights, steps](int k) {
        const unsigned depth = work.first + k, stage = k % STAGES, thread = threadIdx.x;
        if (work.first + k < work.end) {
            const unsigned tap = p.taps == 1 ? 0 : depth / p.blocks, ahead = 8 * (depth + tap * (p.dilation - 1) * p.blocks);
            // Each turn is a multiple of eight rows on, so all are swizzled alike.
            const int place = swizzled<8>(thread / 8, thread % 8);
#pragma unroll
            for (int turn = 0; turn < INPUTS; turn++) {
                copy_async(&shared.stages.inputs[stage][turn * THREADS + place], static_cast<const uint4*>(p.x) + (inputs[turn] + ahead));
            }
#pragma unroll
            for (int turn = 0; turn < WEIGHTS; turn++) {
                const uint4* source = of_expert(work, p.weights) + (weights[turn] + depth * TILE * CHUNKS);
                copy_async(&shared.stages.weights[stage][turn * THREADS + (FORMAT == INT8 ? thread : place)], source);
            }
            if (FORMAT == INT8 && thread < COLS / 8) {
                copy_async(&shared.stages.steps[stage][thread], reinterpret_cast<const uint4*>(of_expert(work, p.steps)) + (steps + 2 * depth));
            }
        }
        end_copy_group();
    };
}

// One tile's weights in a stage, as the left operands of its four quarters.
template <Format FORMAT, int ROWS, int COLS, int STAGES>
DEVICE void load_tile(unsigned (&a)[4][4], const GemmShared<FORMAT, ROWS, COLS, STAGES>& shared, int stage, int tile) {
    const int lane = threadIdx.x % 32;
    const uint4* weights = shared.stages.weights[stage];
    if constexpr (FORMAT == INT8) {
        const half* own = reinterpret_cast<const half*>(shared.stages.steps[stage]) + tile * TILE + lane / 4;
        const uint4 upper = load_whole(weights + 64 * tile + lane), lower = load_whole(weights + 64 * tile + 32 + lane);
        const half steps[2] = {own[0], own[8]};
#pragma unroll
        for (int quarter = 0; quarter < 4; quarter++) dequantise(a[quarter], upper, lower, steps, quarter);
    } else {
#pragma unroll
        for (int quarter = 0; quarter < 4; quarter++) load_matrices(a[quarter], weights + swizzled<8>(tile * TILE + lane % 16, 2 * quarter + lane / 16));
    }
}

// A block computes a square of `SIDE`, and a warp two tiles of that for half of its rows.
template <Format FORMAT, int SIDE>
DEVICE void gemm(const Product& p) {
    constexpr int STAGES = 3;
    typedef GemmShared<FORMAT, SIDE, SIDE, STAGES> Shared;
    SHARED_BY_LAUNCH(Shared, shared);
    await_inputs();
    const Work work = work_of<SIDE>(p);
    if (work.count == 0) return;
    const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, top = warp % 2 * (SIDE / 2), tile = warp / 2 * 2;
    const bool has_work = top < work.count && static_cast<int>(blockIdx.y) * (SIDE / TILE) + tile < p.tiles;
    const auto fetch = fetcher<2 * SIDE>(p, work, shared);

    float sums[2][SIDE / 16][4] = {};
#pragma unroll 1
    for (int k = 0; k < STAGES - 1; k++) fetch(k);
#pragma unroll 1
    for (int k = 0; k < work.end - work.first; k++) {
        await_copies<STAGES - 2>();
        // This stage has arrived for every thread, and all have finished with the one that is filled next.
        __syncthreads();
        fetch(k + STAGES - 1);
        if (!has_work) continue;
        unsigned a[2][4][4];
        load_tile(a[0], shared, k % STAGES, tile);
        load_tile(a[1], shared, k % STAGES, tile + 1);
#pragma unroll
        for (int quarter = 0; quarter < 4; quarter++) {
#pragma unroll
            for (int n = 0; n < SIDE / 16; n += 2) {
                unsigned b[4];
                load_matrices(b, &shared.stages.inputs[k % STAGES][swizzled<8>(top + 8 * n + lane % 8 + lane / 16 * 8, 2 * quarter + lane / 8 % 2)]);
#pragma unroll
                for (int i = 0; i < 4; i++) multiply<FORMAT>(sums[i / 2][n + i % 2], a[i / 2][quarter], b[i % 2 * 2], b[i % 2 * 2 + 1]);
            }
        }
    }

    __syncthreads();
#pragma unroll
    for (int i = 0; i < SIDE / 8; i++) put_sums(p, shared.sums, tile + i % 2, top + i / 2 * 8, sums[i % 2][i / 2]);
    if (static_cast<int>(threadIdx.x) < work.count) put_row(p, work, shared.sums, threadIdx.x, 0.0f);
    finish<4>(p, work, column_of<SIDE>(p, work), shared.sums);
}

PRODUCT_KERNEL(gemm_int8_64x64, 128, 3, gemm<INT8, 64>)
PRODUCT_KERNEL(gemm_f16_64x64, 128, 4, gemm<F16, 64>)
PRODUCT_KERNEL(gemm_bf16_64x64, 128, 4, gemm<BF16, 64>)
PRODUCT_KERNEL(gemm_f32_64x64, 128, 2, gemm<F32, 64>)
PRODUCT_KERNEL(gemm_int8_128x128, 256, 1, gemm<INT8, 128>)
PRODUCT_KERNEL(gemm_f16_128x128, 256, 2, gemm<F16, 128>)
PRODUCT_KERNEL(gemm_bf16_128x128, 256, 2, gemm<BF16, 128>)
