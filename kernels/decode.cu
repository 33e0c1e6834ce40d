// Attention for one row at a time. One sequence would fill only a corner of the GPU, so its pages are dealt out among
// the warps of several blocks, and the last block to finish merges their parts. The lengths are in memory, so a launch
// can be replayed.
//
// In a decode step it also does all that comes between the projection and attention: the norms of the heads, rotary
// positions, and the write to the cache.

constexpr int DECODE_WARPS = 4;
// Query heads that share one reading of the cache.
constexpr int BUNDLE = 16;

struct Decode {
    const Row* rows;
    // Each row ends with its own keys and values, which are not yet in the cache.
    int stores;
    // Null, or RMS norms: a row for each head of the queries, and then of the keys.
    const float* norms;
    float epsilon;
    const float* rotary;
    float* parts;
    unsigned* tickets;
};

// A part is a head's weighted sums, then their largest score, and then their total weight. It is padded for the banks.
template <int DIM>
constexpr int PART = DIM + 8;

template <int DIM>
struct DecodeShared {
    // Each warp's page, and at the end its parts.
    uint4 pages[DECODE_WARPS][2 * PAGE * DIM / 8];
    // The queries, and after them the row's own key and value.
    uint4 heads[(BUNDLE + 2) * DIM / 8];
    int is_last;
};

// A warp rounds head `head` of a row to halves, as row `to` of the block's heads.
template <int DIM>
DEVICE void prepare_head(const Attention& in, const Decode& own, int head, float factor, uint4* heads, int to) {
    const float* x = in.x + static_cast<size_t>(blockIdx.x) * in.cols + head * in.dim;
    const bool is_value = head >= in.heads + in.kv_heads;
    const float* weight = own.norms && !is_value ? own.norms + head * in.dim : nullptr;
    const float* angles = own.rotary && !is_value ? own.rotary + static_cast<size_t>(blockIdx.x) * in.dim : nullptr;
    const int lane = threadIdx.x % 32;
    if (weight) {
        float squares = 0.0f;
#pragma unroll
        for (int i = 0; i < DIM / 32; i++) squares += lane + 32 * i < in.dim ? x[lane + 32 * i] * x[lane + 32 * i] : 0.0f;
        factor *= rsqrtf(warp_sum(squares) / in.dim + own.epsilon);
    }
    const auto at = [&](int d) { return weight ? x[d] * weight[d] : x[d]; };
    const auto value = [&](int d) { return d < in.dim ? factor * rotated(at, angles, in.dim, d) : 0.0f; };
#pragma unroll
    for (int i = 0; i < DIM / 64; i++) {
        const int d = 64 * i + 2 * lane;
        reinterpret_cast<unsigned*>(heads + swizzled<DIM / 8>(to, d / 8))[lane % 4] = to_halves(value(d), value(d + 1));
    }
}

struct Merged {
    float sum, top, total;
};

// Dimension `d` of `count` parts that are `stride` apart.
template <int DIM>
DEVICE Merged merge(const float* parts, int stride, int count, int d) {
    Merged all = {0.0f, LOWEST, 0.0f};
#pragma unroll 4
    for (int i = 0; i < count; i++) {
        const float* part = parts + i * stride;
        const float top = fmaxf(all.top, part[DIM]), fade = exp2f(all.top - top), share = exp2f(part[DIM] - top);
        all = {all.sum * fade + share * part[d], top, all.total * fade + share * part[DIM + 1]};
    }
    return all;
}

// The grid goes over rows, bundles of heads, and splits of the pages.
template <int DIM>
DEVICE void decode(const Attention& in, const Decode& own) {
    constexpr int CHUNKS = DIM / 8;
    SHARED_BY_LAUNCH(DecodeShared<DIM>, shared);
    await_inputs();
    const Row row = own.rows[blockIdx.x];
    const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, sharing = in.heads / in.kv_heads, bundles = (sharing + BUNDLE - 1) / BUNDLE;
    const int kv_head = blockIdx.y / bundles, first_head = kv_head * sharing + blockIdx.y % bundles * BUNDLE;
    const int live = min(BUNDLE, (kv_head + 1) * sharing - first_head);
    const int seen = in.causal ? min(row.position + 1, row.length) : row.length;
    const int first_page = row.first_seen / PAGE, page_count = (seen + PAGE - 1) / PAGE - first_page;
    // A short sequence leaves some of the splits out.
    const int splits = max(min(static_cast<int>(gridDim.z), (page_count + DECODE_WARPS - 1) / DECODE_WARPS), 1);
    if (static_cast<int>(blockIdx.z) >= splits) return;
    const bool has_newest = own.stores && seen > 0 && (page_count - 1) / DECODE_WARPS % splits == static_cast<int>(blockIdx.z);

    uint4* page = shared.pages[warp];
    const auto keys_of = [&](int index) { return in.kv + keys_at(in.pages[row.first_page + index], in.page_size, kv_head, in.dim); };
    const auto fetch = [&](int index) {
        if (index * PAGE < seen) fetch_page<DIM>(page, keys_of(index), in.dim, row.first_seen - index * PAGE, seen - own.stores - index * PAGE, lane, 32);
    };
    int index = first_page + blockIdx.z * DECODE_WARPS + warp;
    fetch(index);
#pragma unroll 1
    for (int h = warp; seen > 0 && h < live + 2 * has_newest; h += DECODE_WARPS) {
        const int head = h < live ? first_head + h : in.heads + (h - live) * in.kv_heads + kv_head;
        prepare_head<DIM>(in, own, head, h < live ? rsqrtf(static_cast<float>(in.dim)) * LOG2_E : 1.0f, shared.heads, h);
    }
    __syncthreads();

    Softmax<DIM> softmax;
#pragma unroll
    for (int part = 0; part < DIM / 16; part++) {
        if (index * PAGE < seen) load_matrices(softmax.queries[part], shared.heads + swizzled<CHUNKS>(min(lane % 16, live - 1), 2 * part + lane / 16));
    }
#pragma unroll 1
    for (; index * PAGE < seen; fetch(index += splits * DECODE_WARPS)) {
        await_copies<0>();
        __syncwarp();
        const int end = seen - index * PAGE;
        if (own.stores && end <= PAGE) {
            if (lane < 2 * CHUNKS) {
                const uint4 chunk = load_whole(shared.heads + swizzled<CHUNKS>(live + lane / CHUNKS, lane % CHUNKS));
                const int token = lane / CHUNKS * PAGE + end - 1;
                store_whole(page + swizzled<CHUNKS>(token, lane % CHUNKS), chunk);
                const int stored = padded_dim(in.dim) / 8;
                if (blockIdx.y % bundles == 0 && lane % CHUNKS < stored) reinterpret_cast<uint4*>(keys_of(index))[token * stored + lane % CHUNKS] = chunk;
            }
            __syncwarp();
        }
        attend_page(softmax, page, row.first_seen - index * PAGE, {end, end});
        __syncwarp();
    }

#pragma unroll
    for (int r = 0; r < 2; r++) {
        const int h = lane / 4 + 8 * r;
        const float total = warp_sum(softmax.total[r], 4);
        float2* part = reinterpret_cast<float2*>(page) + h * (PART<DIM> / 2);
        if (h >= live) continue;
#pragma unroll
        for (int n = 0; n < DIM / 8; n++) store_whole(part + 4 * n + lane % 4, {softmax.sums[n][2 * r], softmax.sums[n][2 * r + 1]});
        if (lane % 4 == 0) store_whole(part + DIM / 2, {softmax.top[r], total});
    }
    __syncthreads();

    const size_t first = static_cast<size_t>(blockIdx.x) * in.heads + first_head;
    const auto write = [&](int h, int d, const Merged& all) {
        if (d < in.dim) in.out[(first + h) * in.dim + d] = all.total > 0.0f ? all.sum / all.total : 0.0f;
    };
    const auto parts_of = [&](int h) { return own.parts + (first + h) * gridDim.z * PART<DIM>; };
#pragma unroll 1
    for (int at = threadIdx.x; at < live * DIM; at += 32 * DECODE_WARPS) {
        const int h = at / DIM, d = at % DIM;
        const Merged all = merge<DIM>(reinterpret_cast<const float*>(shared.pages) + h * PART<DIM>, PAGE * DIM, DECODE_WARPS, d);
        if (splits == 1) {
            write(h, d, all);
            continue;
        }
        float* part = parts_of(h) + blockIdx.z * PART<DIM>;
        part[d] = all.sum;
        if (d == 0) part[DIM] = all.top, part[DIM + 1] = all.total;
    }
    if (splits == 1 || !is_last_block(own.tickets + blockIdx.x * gridDim.y + blockIdx.y, splits, shared.is_last)) return;
#pragma unroll 2
    for (int at = threadIdx.x; at < live * DIM; at += 32 * DECODE_WARPS) write(at / DIM, at % DIM, merge<DIM>(parts_of(at / DIM), PART<DIM>, splits, at % DIM));
}

#define DECODE(name, DIM)                                                                                            \
    KERNEL(32 * DECODE_WARPS, 2)                                                                                     \
    name(ATTENTION_PARAMETERS, const Row* rows, int stores, const float* norms, float epsilon, const float* rotary,  \
         float* parts, unsigned* tickets) {                                                                          \
        decode<DIM>(ATTENTION, {rows, stores, norms, epsilon, rotary, parts, tickets});                              \
    }

DECODE(decode_64, 64)
DECODE(decode_128, 128)
