// What the kernels of paged attention share: their tables, and a warp's running softmax over pages of the cache, in
// which no scores reach memory (Dao, https://arxiv.org/abs/2307.08691).

constexpr int PAGE = 32;

// One row of a step. A row that only pads a batch has a length of zero. It sees no position before `first_seen`.
struct Row {
    int position, length, first_page, first_seen;
};

// The rows of one sequence.
struct Span {
    int first_row, rows, length, first_page;
};

// In the cache a head is padded to whole chunks of 16 bytes.
DEVICE int padded_dim(int dim) {
    return (dim + 7) / 8 * 8;
}

// One layer's keys and values: by page, head, keys or values, token and dimension.
DEVICE size_t keys_at(int page, int page_size, int head, int dim) {
    return static_cast<size_t>(page) * page_size + head * 2 * PAGE * padded_dim(dim);
}

struct Attention {
    // Each row of `x` starts with its queries.
    const float* x;
    int cols;
    half* kv;
    const int* pages;
    int page_size, heads, kv_heads, dim, causal;
    float* out;
};

#define ATTENTION_PARAMETERS \
    const float *x, int cols, half *kv, const int *pages, int page_size, int heads, int kv_heads, int dim, int causal, float *out
#define ATTENTION {x, cols, kv, pages, page_size, heads, kv_heads, dim, causal, out}

// Dimension `d` of a head whose values `at` gives. `angles` are the cosines and then the sines, or null for none.
template <typename At>
DEVICE float rotated(const At& at, const float* angles, int dim, int d) {
    if (!angles) return at(d);
    const int middle = dim / 2, i = d < middle ? d : d - middle;
    return at(d) * angles[i] + (d < middle ? -at(d + middle) : at(i)) * angles[middle + i];
}

// Starts the copy of a page's keys and then its values, as one group, among `threads`. A slot that was never written
// may hold a NaN, which even a weight of zero would spread, so tokens outside `from..to` are copied as zeros. So are
// the dimensions from `dim` to `DIM`.
template <int DIM>
DEVICE void fetch_page(uint4* page, const half* keys, int dim, int from, int to, int thread, int threads) {
    constexpr int CHUNKS = DIM / 8;
#pragma unroll 4
    for (int at = thread; at < 2 * PAGE * CHUNKS; at += threads) {
        const int row = at / CHUNKS, chunk = at % CHUNKS, token = row % PAGE;
        const bool is_there = token >= from && token < to && 8 * chunk < dim;
        copy_async(&page[swizzled<CHUNKS>(row, chunk)], keys + (is_there ? row * padded_dim(dim) + 8 * chunk : 0), is_there);
    }
    end_copy_group();
}

// For a warp's 16 queries, laid out as the tensor cores have them: a lane has parts of queries g and g + 8.
template <int DIM>
struct Softmax {
    unsigned queries[DIM / 16][4];
    float sums[DIM / 8][4] = {}, top[2] = {LOWEST, LOWEST}, total[2] = {};
};

// A lane's two queries see the page's tokens from `from`, each up to its own `to`. Each must see some token of this
// page or of an earlier one.
template <int DIM>
DEVICE void attend_page(Softmax<DIM>& s, const uint4* page, int from, const int (&to)[2]) {
    constexpr int CHUNKS = DIM / 8;
    const int lane = threadIdx.x % 32;
    float scores[4][4] = {};
#pragma unroll
    for (int i = 0; i < DIM / 8; i++) {
        const int part = i / 2, n = i % 2 * 2;
        unsigned keys[4];
        load_matrices(keys, &page[swizzled<CHUNKS>(8 * n + lane % 8 + lane / 16 * 8, 2 * part + lane / 8 % 2)]);
        mma_half(scores[n], s.queries[part], keys[0], keys[1]);
        mma_half(scores[n + 1], s.queries[part], keys[2], keys[3]);
    }

    unsigned weights[2][4];
#pragma unroll
    for (int r = 0; r < 2; r++) {
        float top = s.top[r];
#pragma unroll
        for (int i = 0; i < 8; i++) {
            const int token = i / 2 * 8 + lane % 4 * 2 + i % 2;
            float& score = scores[i / 2][2 * r + i % 2];
            if (token < from || token >= to[r]) score = LOWEST;
            top = fmaxf(top, score);
        }
        top = warp_max(top, 4);
        const float fade = exp2f(s.top[r] - top);
        s.top[r] = top;
        s.total[r] *= fade;
#pragma unroll
        for (int n = 0; n < DIM / 8; n++) s.sums[n][2 * r] *= fade, s.sums[n][2 * r + 1] *= fade;
#pragma unroll
        for (int n = 0; n < 4; n++) {
            const float low = exp2f(scores[n][2 * r] - top), high = exp2f(scores[n][2 * r + 1] - top);
            s.total[r] += low + high;
            weights[n / 2][n % 2 * 2 + r] = round_pair(low, high);
        }
    }

#pragma unroll
    for (int i = 0; i < DIM / 8; i++) {
        const int part = i % 2, n = i / 2 * 2;
        unsigned values[4];
        load_matrices_transposed(values, &page[swizzled<CHUNKS>(PAGE + 16 * part + lane % 16, n + lane / 16)]);
        mma_half(s.sums[n], weights[part], values[0], values[1]);
        mma_half(s.sums[n + 1], weights[part], values[2], values[3]);
    }
}
