// The GEMM of sm_90, whose tensor cores read the inputs from shared memory by themselves. The weights come to them in
// registers, so int8 is widened on the way. Each block's weights are made ready while the last block's products run.

#if HAS_WGMMA

// Sixteen inputs of each of 128 rows, whose chunks are `swizzled` from an address that is a multiple of 1024. The
// fields are the address, the bytes from each eight rows to the next, and the 128-byte swizzle.
DEVICE unsigned long long describe_rows(const uint4* rows, int quarter) {
    return (shared_address(rows + 2 * quarter) & 0x3ffff) >> 4 | 1ull << 16 | (1024ull >> 4) << 32 | 1ull << 62;
}

// A block computes 128 rows of `COLS` outputs, and a warp one tile of those.
template <Format FORMAT, int COLS>
DEVICE void wgmma(const Product& p) {
    // One stage is being multiplied, one is being widened, and two are on their way.
    constexpr int ROWS = 128, STAGES = 4;
    typedef GemmShared<FORMAT, ROWS, COLS, STAGES> Shared;
    SHARED_BY_LAUNCH(Shared, shared);
    await_inputs();
    const Work work = work_of<ROWS>(p);
    if (work.count == 0) return;
    const int tile = threadIdx.x / 32, depth = work.end - work.first;
    const auto fetch = fetcher<2 * COLS>(p, work, shared);

    float sums[ROWS / 8][4] = {};
    const auto step = [&](int k, unsigned (&a)[4][4]) {
        await_copies<1>();
        publish_shared();
        // This stage has arrived for every thread, and the products of the one that is filled next have finished.
        __syncthreads();
        fetch(k + 2);
        load_tile(a, shared, k % STAGES, tile);
        begin_products(sums);
#pragma unroll
        for (int quarter = 0; quarter < 4; quarter++) start_product<FORMAT == BF16>(sums, a[quarter], describe_rows(shared.stages.inputs[k % STAGES], quarter));
        end_product_group();
        await_products<1>(sums);
    };
#pragma unroll 1
    for (int k = 0; k < 2; k++) fetch(k);
    // A product's registers must be left alone while it runs, so two sets take turns.
    unsigned even[4][4], odd[4][4];
#pragma unroll 1
    for (int k = 0; k + 1 < depth; k += 2) {
        step(k, even);
        step(k + 1, odd);
    }
    await_products<0>(sums);
    // The compiler runs every product by itself if any is in flight across a branch.
    if (depth % 2) {
        step(depth - 1, even);
        await_products<0>(sums);
    }

    __syncthreads();
#pragma unroll
    for (int n = 0; n < ROWS / 8; n++) put_sums(p, shared.sums, tile, 8 * n, sums[n]);
    if (static_cast<int>(threadIdx.x) < work.count) put_row(p, work, shared.sums, threadIdx.x, 0.0f);
    finish<4>(p, work, column_of<COLS>(p, work), shared.sums);
}

#else

// Every image has the same kernels. The host launches these only on sm_90.
template <Format FORMAT, int COLS>
DEVICE void wgmma(const Product&) {
    __trap();
}

#endif

PRODUCT_KERNEL(wgmma_int8_128x128, 256, 2, wgmma<INT8, 128>)
PRODUCT_KERNEL(wgmma_f16_128x128, 256, 1, wgmma<F16, 128>)
PRODUCT_KERNEL(wgmma_bf16_128x128, 256, 1, wgmma<BF16, 128>)
PRODUCT_KERNEL(wgmma_int8_128x256, 512, 1, wgmma<INT8, 256>)
PRODUCT_KERNEL(wgmma_f16_128x256, 512, 1, wgmma<F16, 256>)
PRODUCT_KERNEL(wgmma_bf16_128x256, 512, 1, wgmma<BF16, 256>)
