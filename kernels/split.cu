// Attention for a few queries. One sequence would fill only a corner of the GPU, so its pages are dealt out among
// several warps, and a second kernel joins their parts. The lengths are in memory, so a launch can be replayed.

// Query heads that share one reading of the cache.
constexpr int TOGETHER = 4;

// Embeddings of the distances from -reach to reach, for keys and for values. Null for most models.
struct Relative {
    const float *keys, *values;
    int reach;
};

template <int DIM>
struct SplitShared {
    float queries[TOGETHER][DIM];
    float weights[TOGETHER][PAGE];
};

// A part is a head's weighted sums, then their largest score, and then their total weight.
template <int DIM>
DEVICE void split(const Attention& in, const Row* rows, const Relative& relative, float* parts) {
    SHARED(SplitShared<DIM>, shared);
    const Row row = rows[blockIdx.x];
    const int lane = threadIdx.x, sharing = in.heads / in.kv_heads, bundles = (sharing + TOGETHER - 1) / TOGETHER;
    const int kv_head = blockIdx.y / bundles, first_head = kv_head * sharing + blockIdx.y % bundles * TOGETHER;
    const int live = min(TOGETHER, (kv_head + 1) * sharing - first_head);
    const int seen = in.causal ? min(row.position + 1, row.length) : row.length;
    const float* x = in.x + static_cast<size_t>(blockIdx.x) * in.cols + first_head * in.dim;
    const float scale = rsqrtf(static_cast<float>(in.dim)) * LOG2_E;
#pragma unroll
    for (int at = lane; at < TOGETHER * DIM; at += 32) {
        const int h = at / DIM, d = at % DIM;
        shared.queries[h][d] = h < live && d < in.dim ? x[h * in.dim + d] * scale : 0.0f;
    }

    // For the scores a lane is a token. For the sums it is two neighbouring dimensions of every 64.
    float sums[TOGETHER][DIM / 32] = {}, top[TOGETHER] = {LOWEST, LOWEST, LOWEST, LOWEST}, total[TOGETHER] = {};
    for (int index = blockIdx.z; index * PAGE < seen; index += gridDim.z) {
        const half* keys = in.kv + keys_at<DIM>(in.pages[row.first_page + index], in.page_size, kv_head);
        const int tokens = min(PAGE, seen - index * PAGE), distance = index * PAGE - row.position + relative.reach;
        __syncwarp();
        float scores[TOGETHER] = {};
        if (lane < tokens) {
#pragma unroll 8
            for (int chunk = 0; chunk < DIM / 8; chunk++) {
                const uint4 key = reinterpret_cast<const uint4*>(keys + lane * DIM)[chunk];
#pragma unroll
                for (int i = 0; i < 8; i++) {
                    const float value = half_of(key, i);
#pragma unroll
                    for (int h = 0; h < TOGETHER; h++) scores[h] += value * shared.queries[h][8 * chunk + i];
                }
            }
            if (relative.keys && distance + lane >= 0 && distance + lane <= 2 * relative.reach) {
                for (int d = 0; d < in.dim; d++) {
#pragma unroll
                    for (int h = 0; h < TOGETHER; h++) scores[h] += relative.keys[(distance + lane) * in.dim + d] * shared.queries[h][d];
                }
            }
        }
#pragma unroll
        for (int h = 0; h < TOGETHER; h++) {
            float weight = 0.0f;
            if (h < live) {
                const bool is_seen = lane < tokens && index * PAGE + lane >= row.first_seen;
                const float score = is_seen ? scores[h] : LOWEST;
                const float new_top = fmaxf(top[h], warp_max(score)), fade = exp2f(top[h] - new_top);
                weight = is_seen ? exp2f(score - new_top) : 0.0f;
                top[h] = new_top;
                total[h] = total[h] * fade + weight;
#pragma unroll
                for (int i = 0; i < DIM / 32; i++) sums[h][i] *= fade;
            }
            shared.weights[h][lane] = weight;
        }
        __syncwarp();

#pragma unroll 8
        for (int token = 0; token < tokens; token++) {
            const bool is_near = relative.values && distance + token >= 0 && distance + token <= 2 * relative.reach;
#pragma unroll
            for (int i = 0; i < DIM / 32; i++) {
                const int d = i / 2 * 64 + 2 * lane + i % 2;
                const unsigned pair = reinterpret_cast<const unsigned*>(keys + (PAGE + token) * DIM)[d / 2];
                float value = from_half(static_cast<half>(pair >> i % 2 * 16));
                if (is_near && d < in.dim) value += relative.values[(distance + token) * in.dim + d];
#pragma unroll
                for (int h = 0; h < TOGETHER; h++) sums[h][i] += shared.weights[h][token] * value;
            }
        }
    }

#pragma unroll
    for (int h = 0; h < TOGETHER; h++) {
        if (h >= live) continue;
        float* part = parts + ((static_cast<size_t>(blockIdx.x) * in.heads + first_head + h) * gridDim.z + blockIdx.z) * (DIM + 2);
        const float weight = warp_sum(total[h]);
#pragma unroll
        for (int i = 0; i < DIM / 32; i++) part[i / 2 * 64 + 2 * lane + i % 2] = sums[h][i];
        if (lane == 0) part[DIM] = top[h], part[DIM + 1] = weight;
    }
}

#define SPLIT(name, DIM)                                                                                             \
    KERNEL(32, 8)                                                                                                    \
    name(const float* x, int cols, const half* kv, const int* pages, int page_size, int heads, int kv_heads, int dim, \
         int causal, const Row* rows, const float* near_keys, const float* near_values, int reach, float* parts) {   \
        split<DIM>({x, cols, kv, pages, page_size, heads, kv_heads, dim, causal}, rows, {near_keys, near_values, reach}, parts); \
    }

SPLIT(split_64, 64)
SPLIT(split_128, 128)

// A block takes one head of one row, and a thread one dimension.
KERNEL(128, 1)
join_parts(const float* parts, int count, int padded, int dim, float* out) {
    if (static_cast<int>(threadIdx.x) >= dim) return;
    parts += static_cast<size_t>(blockIdx.x) * count * (padded + 2);
    float top = LOWEST, sum = 0.0f, total = 0.0f;
#pragma unroll 8
    for (int i = 0; i < count; i++) top = fmaxf(top, parts[i * (padded + 2) + padded]);
#pragma unroll 8
    for (int i = 0; i < count; i++) {
        const float* part = parts + i * (padded + 2);
        const float share = exp2f(part[padded] - top);
        sum += share * part[threadIdx.x];
        total += share * part[padded + 1];
    }
    out[static_cast<size_t>(blockIdx.x) * dim + threadIdx.x] = total > 0.0f ? sum / total : 0.0f;
}
