// Products of a few rows, which are bound by reading the weights. Those go from memory straight to registers, 16 bytes
// to a load, and the first are on their way before the kernel that makes the inputs has finished.
//
// A warp takes a tile. In each round the block rounds some of every row's inputs to 16 bits, after scaling them so that
// they cannot overflow. An RMS norm is a factor for each row, and is applied at the end.

// The blocks of a round: a warp has 4 KB of weights in flight.
template <Format FORMAT>
constexpr int ROUND = FORMAT == INT8 ? 4 : 2;

template <Format FORMAT, int ROWS, int WARPS>
union GemvShared {
    // One is read while the other is written. An odd number of chunks keeps neighbouring rows in different banks.
    struct {
        uint4 inputs[ROWS][8 * ROUND<FORMAT> + 1];
        float scales[ROWS];
    } rounds[2];
    Sums<ROWS, WARPS * TILE> sums;
};

// A lane's share of one block of one tile: for outputs g and g + 8.
template <Format FORMAT>
struct GemvWeights {
    uint4 chunks[2][WEIGHT_CHUNKS<FORMAT> / 4];
    half steps[2];
};

// A warp stages one row's inputs of a round, of which a lane has four in every 128. Gives what it divided them by.
template <Format FORMAT>
DEVICE float stage_round(const float4 (&values)[ROUND<FORMAT> / 2], uint4* to) {
    float top = 0.0f;
#pragma unroll
    for (const float4& v : values) top = fmaxf(fmaxf(fmaxf(fabsf(v.x), fabsf(v.y)), fmaxf(fabsf(v.z), fabsf(v.w))), top);
    // A power of two that brings the largest just under 2^14.
    const int exponent = max(static_cast<int>(__reduce_max_sync(~0u, __float_as_uint(top)) >> 23), 14);
    const float inverse = __uint_as_float((267 - exponent) << 23);
    const auto pair = [&](float low, float high) { return (FORMAT == BF16 ? round_pair_bf16 : round_pair)(inverse * low, inverse * high); };
    // The lane at place t reads chunks 2t and 2t + 1 of a block. In 16 bits its weights are chunks t and t + 4.
    const int lane = threadIdx.x % 32, chunk = lane % 16 / 2, place = FORMAT == INT8 ? chunk : chunk % 4 * 2 + chunk / 4;
#pragma unroll
    for (int i = 0; i < ROUND<FORMAT> / 2; i++) {
        const float4& v = values[i];
        store_whole(reinterpret_cast<uint2*>(to + 16 * i + lane / 16 * 8 + place) + lane % 2, {pair(v.x, v.y), pair(v.z, v.w)});
    }
    return __uint_as_float((exponent - 13) << 23);
}

template <Format FORMAT, int ROWS, int WARPS>
DEVICE void gemv(const Product& p) {
    constexpr int BLOCKS = ROUND<FORMAT>, CHUNKS = WEIGHT_CHUNKS<FORMAT>, OWN_ROWS = ROWS / WARPS;
    typedef GemvShared<FORMAT, ROWS, WARPS> Shared;
    SHARED(Shared, shared);
    const Work work = work_of<ROWS>(p);
    if (work.count == 0) return;
    const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, group = lane / 4, place = lane % 4;
    const int tile = blockIdx.y * WARPS + warp, end = tile < p.tiles ? work.end : 0;

    GemvWeights<FORMAT> weights[BLOCKS] = {};
    const auto fetch = [&](GemvWeights<FORMAT>& to, int block) {
        if (block >= end) return;
#pragma unroll
        for (int half_tile = 0; half_tile < 2; half_tile++) {
            const size_t run = (static_cast<size_t>(tile) * p.blocks + block) * TILE + 8 * half_tile + group;
#pragma unroll
            for (int i = 0; i < CHUNKS / 4; i++) to.chunks[half_tile][i] = load_once(of_expert(work, p.weights) + run * CHUNKS + 4 * i + place);
            if (FORMAT == INT8) to.steps[half_tile] = of_expert(work, p.steps)[run];
        }
    };
#pragma unroll
    for (int i = 0; i < BLOCKS; i++) fetch(weights[i], work.first + i);
    // With few rows the end is most of the wait, so its bias is fetched early too.
    const Column column = ROWS == 8 ? column_of<WARPS * TILE>(p, work) : Column{};
    if (p.norm && static_cast<int>(threadIdx.x) < 2 * (work.end - work.first)) prefetch(p.norm + work.first * BLOCK + 32 * threadIdx.x);
    await_inputs();

    float sums[ROWS / 8][4] = {}, squares[OWN_ROWS] = {};
    for (int first = work.first, side = 0; first < work.end; first += BLOCKS, side ^= 1) {
        auto& round = shared.rounds[side];
        const auto load = [&](float4 (&to)[BLOCKS / 2], const float* row) {
#pragma unroll
            for (int i = 0; i < BLOCKS / 2; i++) {
                const int col = first * BLOCK + 128 * i + 4 * lane;
                if (col < work.end * BLOCK) to[i] = *reinterpret_cast<const float4*>(row + col);
            }
        };
        float4 inputs[OWN_ROWS][BLOCKS / 2] = {}, gains[BLOCKS / 2] = {};
#pragma unroll
        for (int own = 0; own < OWN_ROWS; own++) {
            const int row = own * WARPS + warp;
            if (row < work.count) load(inputs[own], static_cast<const float*>(p.x) + static_cast<size_t>(input_row(p, work, row)) * p.blocks * BLOCK);
        }
        if (p.norm && warp < work.count) load(gains, p.norm);
#pragma unroll
        for (int own = 0; own < OWN_ROWS; own++) {
            const int row = own * WARPS + warp;
            if (row >= work.count) break;
#pragma unroll
            for (int i = 0; i < BLOCKS / 2; i++) {
                const float4 v = inputs[own][i], w = gains[i];
                squares[own] += v.x * v.x + v.y * v.y + v.z * v.z + v.w * v.w;
                if (p.norm) inputs[own][i] = {v.x * w.x, v.y * w.y, v.z * w.z, v.w * w.w};
            }
            const float scale = stage_round<FORMAT>(inputs[own], round.inputs[row]);
            if (lane == 0) round.scales[row] = scale;
        }
        __syncthreads();

        // Past the last row that one is read again, and its sums are not stored.
        float products[ROWS / 8][4] = {};
#pragma unroll
        for (int i = 0; i < BLOCKS; i++) {
            if (first + i >= end) break;
            unsigned a[4][4];
#pragma unroll
            for (int quarter = 0; quarter < 4; quarter++) {
                const auto& chunks = weights[i].chunks;
                if constexpr (FORMAT == INT8) dequantise(a[quarter], chunks[0][0], chunks[1][0], weights[i].steps, quarter);
                else for (int j = 0; j < 4; j++) a[quarter][j] = word(chunks[j % 2][quarter / 2], quarter % 2 * 2 + j / 2);
            }
#pragma unroll
            for (int n = 0; n < ROWS / 8; n++) {
                if (8 * n >= work.count) break;
                const uint4* row = &round.inputs[min(8 * n + group, work.count - 1)][8 * i + 2 * place];
                const uint4 b[2] = {load_whole(row), load_whole(row + 1)};
#pragma unroll
                for (int quarter = 0; quarter < 4; quarter++) {
                    multiply<FORMAT>(products[n], a[quarter], word(b[quarter / 2], quarter % 2 * 2), word(b[quarter / 2], quarter % 2 * 2 + 1));
                }
            }
            fetch(weights[i], first + BLOCKS + i);
        }
#pragma unroll
        for (int i = 0; i < ROWS / 2; i++) sums[i / 4][i % 4] += products[i / 4][i % 4] * round.scales[min(i / 4 * 8 + 2 * place + i % 2, work.count - 1)];
    }

    __syncthreads();
#pragma unroll
    for (int n = 0; n < ROWS / 8; n++) put_sums(p, shared.sums, warp, 8 * n, sums[n]);
#pragma unroll
    for (int own = 0; own < OWN_ROWS; own++) {
        if (own * WARPS + warp >= work.count) break;
        const float total = p.norm ? warp_sum(squares[own]) : 0.0f;
        if (lane == 0) put_row(p, work, shared.sums, own * WARPS + warp, total);
    }
    finish<2>(p, work, ROWS == 8 ? column : column_of<WARPS * TILE>(p, work), shared.sums);
}

// Each is named for its format, and for the rows and outputs of a block.
PRODUCT_KERNEL(gemv_int8_8x64, 128, 4, gemv<INT8, 8, 4>)
PRODUCT_KERNEL(gemv_f16_8x64, 128, 4, gemv<F16, 8, 4>)
PRODUCT_KERNEL(gemv_bf16_8x64, 128, 4, gemv<BF16, 8, 4>)
PRODUCT_KERNEL(gemv_int8_32x128, 256, 2, gemv<INT8, 32, 8>)
PRODUCT_KERNEL(gemv_f16_32x128, 256, 2, gemv<F16, 32, 8>)
PRODUCT_KERNEL(gemv_bf16_32x128, 256, 2, gemv<BF16, 32, 8>)
