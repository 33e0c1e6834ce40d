// Attention for many queries. The warps of a block share each page, and one is multiplied while the next arrives.

// A warp takes 16 of the queries of one sequence that share a key head. The host chooses how many warps a block has.
template <int DIM>
DEVICE void flash(const Attention& in, const Span* spans) {
    typedef uint4 Pages[2][2 * PAGE * DIM / 8];
    SHARED(Pages, shared);
    await_inputs();
    const Span span = spans[blockIdx.z];
    const int lane = threadIdx.x % 32, group = lane / 4, place = lane % 4, sharing = in.heads / in.kv_heads;
    // The last queries see the most, so their blocks start first.
    const int count = span.rows * sharing, size = blockDim.x / 2, first = (gridDim.x - 1 - blockIdx.x) * size;
    const int warp_first = first + threadIdx.x / 32 * 16;
    if (first >= count) return;
    const auto seen_by = [&](int query) { return in.causal ? span.length - span.rows + min(query, count - 1) / sharing + 1 : span.length; };
    const int block_seen = seen_by(first + size - 1), warp_seen = warp_first < count ? seen_by(warp_first + 15) : 0;
    const auto fetch = [&](int index) {
        const half* keys = in.kv + keys_at(in.pages[span.first_page + index], in.page_size, blockIdx.y, in.dim);
        fetch_page<DIM>(shared[index % 2], keys, in.dim, 0, block_seen - index * PAGE, threadIdx.x, blockDim.x);
    };
    if (block_seen > 0) fetch(0);

    Softmax<DIM> softmax;
    int seen[2];
    const float scale = rsqrtf(static_cast<float>(in.dim)) * LOG2_E;
#pragma unroll
    for (int r = 0; r < 2; r++) {
        const int query = min(warp_first + group + 8 * r, count - 1);
        const float* q = in.x + static_cast<size_t>(span.first_row + query / sharing) * in.cols + (blockIdx.y * sharing + query % sharing) * in.dim;
        const auto value = [&](int d) { return d < in.dim ? q[d] * scale : 0.0f; };
        seen[r] = seen_by(query);
#pragma unroll
        for (int i = 0; i < DIM / 8; i++) softmax.queries[i / 2][i % 2 * 2 + r] = to_halves(value(8 * i + 2 * place), value(8 * i + 2 * place + 1));
    }

    for (int index = 0; index * PAGE < block_seen; index++) {
        await_copies<0>();
        __syncthreads();
        if ((index + 1) * PAGE < block_seen) fetch(index + 1);
        if (index * PAGE < warp_seen) attend_page(softmax, shared[index % 2], 0, {seen[0] - index * PAGE, seen[1] - index * PAGE});
    }

#pragma unroll
    for (int r = 0; r < 2; r++) {
        const int query = warp_first + group + 8 * r;
        const float inverse = 1.0f / warp_sum(softmax.total[r], 4);
        if (query >= count) continue;
        float* to = in.out + (static_cast<size_t>(span.first_row + query / sharing) * in.heads + blockIdx.y * sharing + query % sharing) * in.dim;
#pragma unroll
        for (int i = 0; i < DIM / 4; i++) {
            const int d = i / 2 * 8 + 2 * place + i % 2;
            if (d < in.dim) to[d] = softmax.sums[i / 2][2 * r + i % 2] * inverse;
        }
    }
}

KERNEL(256, 2) flash_64(ATTENTION_PARAMETERS, const Span* spans) { flash<64>(ATTENTION, spans); }
KERNEL(256, 1) flash_128(ATTENTION_PARAMETERS, const Span* spans) { flash<128>(ATTENTION, spans); }
