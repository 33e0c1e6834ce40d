// For `antiphon doctor`: each wrapper of ptx.cuh by itself, and the device's limits.
//
// If a wrapper and its twin share a misreading of the manual, these say which on the first real GPU.

// One warp. `in` is a matrix of 16 by 16 small whole numbers. Each probe writes 256 values, by row.
KERNEL(32, 1)
probe_wrappers(const float* in, const uint4* in_halves, unsigned* counter, float* out) {
    await_inputs();
    typedef uint4 Matrix[32];
    SHARED(Matrix, shared);
    const int lane = threadIdx.x, g = lane / 4, t = lane % 4;
    const auto write_pair = [&](int row, int col, unsigned pair) {
        out[row * 16 + col] = from_half(static_cast<half>(pair));
        out[row * 16 + col + 1] = from_half(static_cast<half>(pair >> 16));
    };
    const auto write_sums = [&](int left, const float (&c)[4]) {
        for (int i = 0; i < 4; i++) out[(g + i / 2 * 8) * 16 + left + 2 * t + i % 2] = c[i];
    };
    const auto pair_at = [&](int row, int col) { return round_pair(in[row * 16 + col], in[row * 16 + col + 1]); };

    // The matrix, through the conversions; then (matrix - 1) * 2; then through a load.
    for (int i = 0; i < 8; i += 2) write_pair(lane / 2, lane % 2 * 8 + i, pair_at(lane / 2, lane % 2 * 8 + i));
    out += 256;
    for (int i = 0; i < 8; i += 2) write_pair(lane / 2, lane % 2 * 8 + i, offset_and_scale(pair_at(lane / 2, lane % 2 * 8 + i), 0x3c003c00u, 0x40004000u));
    out += 256;
    for (int i = 0; i < 8; i++) out[8 * lane + i] = half_of(load_once(in_halves + lane), i);
    out += 256;

    // Its first 15 rows and a row of zeros, through a copy; then that again, and transposed, through ldmatrix.
    copy_async(&shared[lane], in_halves + lane, lane < 30);
    end_copy_group();
    await_copies<0>();
    __syncthreads();
    for (int i = 0; i < 8; i++) out[8 * lane + i] = half_of(shared[lane], i);
    out += 256;
    unsigned loaded[4];
    load_matrices(loaded, &shared[lane % 16 * 2 + lane / 16]);
    for (int m = 0; m < 4; m++) write_pair(g + m % 2 * 8, 2 * t + m / 2 * 8, loaded[m]);
    out += 256;
    load_matrices_transposed(loaded, &shared[lane % 16 * 2 + lane / 16]);
    for (int m = 0; m < 4; m++) write_pair(g + m / 2 * 8, 2 * t + m % 2 * 8, loaded[m]);
    out += 256;

    // The matrix times its transpose, in halves and then in tf32.
    const unsigned a[4] = {pair_at(g, 2 * t), pair_at(g + 8, 2 * t), pair_at(g, 2 * t + 8), pair_at(g + 8, 2 * t + 8)};
    for (int left = 0; left < 16; left += 8) {
        float c[4] = {};
        mma_half(c, a, pair_at(left + g, 2 * t), pair_at(left + g, 2 * t + 8));
        write_sums(left, c);
    }
    out += 256;
    for (int left = 0; left < 16; left += 8) {
        float c[4] = {};
        for (int k = t; k < 16; k += 8) {
            const auto at = [&](int row, int col) { return round_tf32(in[row * 16 + col]); };
            const unsigned wide[4] = {at(g, k), at(g + 8, k), at(g, k + 4), at(g + 8, k + 4)};
            mma_tf32(c, wide, at(left + g, k), at(left + g, k + 4));
        }
        write_sums(left, c);
    }
    out += 256;

    // The same in bf16. Then 16 more than the largest value of each two rows; and tickets that wrap after 3.
    const auto bf16_at = [&](int row, int col) { return round_pair_bf16(in[row * 16 + col], in[row * 16 + col + 1]); };
    const unsigned narrow[4] = {bf16_at(g, 2 * t), bf16_at(g + 8, 2 * t), bf16_at(g, 2 * t + 8), bf16_at(g + 8, 2 * t + 8)};
    for (int left = 0; left < 16; left += 8) {
        float c[4] = {};
        mma_bf16(c, narrow, bf16_at(left + g, 2 * t), bf16_at(left + g, 2 * t + 8));
        write_sums(left, c);
    }
    out += 256;
    for (int i = 0; i < 8; i++) out[32 * i + lane] = __reduce_max_sync(~0u, static_cast<unsigned>(in[32 * i + lane] + 16.0f));
    out += 256;
    for (int i = 0; lane == 0 && i < 256; i++) out[i] = take_ticket(counter, 3);
}

// Does nothing but multiply: eight independent products in each round.
KERNEL(256, 2)
probe_peak(int rounds, float* out) {
    await_inputs();
    const unsigned a[4] = {0x3c003c00u + threadIdx.x, 0x38003a00u, 0xbc003400u, 0x3c00b800u};
    float sums[8][4] = {};
    for (int round = 0; round < rounds; round++) {
#pragma unroll
        for (int i = 0; i < 8; i++) mma_half(sums[i], a, 0x2c002800u + i, 0xa8002c00u);
    }
    float total = 0.0f;
#pragma unroll
    for (int i = 0; i < 32; i++) total += sums[i / 4][i % 4];
    out[blockIdx.x * 256 + threadIdx.x] = total;
}
