// Operations on each row by itself.

constexpr int ROW_THREADS = 128;

// A warp takes a row.
DEVICE int warp_row() {
    return blockIdx.x * (ROW_THREADS / 32) + threadIdx.x / 32;
}

// A layer norm has a bias, and centres its input. An RMS norm does neither.
struct Normaliser {
    const float *x, *weight, *bias;
    float mean, scale;
};

DEVICE Normaliser measure(const float* x, int cols, const float* weight, const float* bias, float epsilon) {
    const int lane = threadIdx.x % 32;
    float mean = 0.0f, squares = 0.0f;
    if (bias) {
#pragma unroll 4
        for (int col = lane; col < cols; col += 32) mean += x[col];
        mean = warp_sum(mean) / cols;
    }
#pragma unroll 4
    for (int col = lane; col < cols; col += 32) squares += (x[col] - mean) * (x[col] - mean);
    return {x, weight, bias, mean, rsqrtf(warp_sum(squares) / cols + epsilon)};
}

DEVICE float normalised(const Normaliser& n, int col) {
    return (n.x[col] - n.mean) * n.scale * n.weight[col] + (n.bias ? n.bias[col] : 0.0f);
}

KERNEL(ROW_THREADS, 1)
norm_rows(const float* x, int rows, int cols, const float* weight, const float* bias, float epsilon, int activation,
          float* out, int accumulate) {
    if (warp_row() >= rows) return;
    const size_t start = static_cast<size_t>(warp_row()) * cols;
    const Normaliser normaliser = measure(x + start, cols, weight, bias, epsilon);
#pragma unroll 4
    for (int col = threadIdx.x % 32; col < cols; col += 32) {
        const float value = activate(activation, normalised(normaliser, col), 0.0f);
        out[start + col] = accumulate ? out[start + col] + value : value;
    }
}

// An RMS norm of each of the `heads` that start a row, in place. A warp takes one head of one row.
KERNEL(ROW_THREADS, 1)
norm_heads(float* x, int rows, int cols, const float* weight, int heads, int dim, float epsilon) {
    if (warp_row() >= rows * heads) return;
    const int head = warp_row() % heads;
    x += static_cast<size_t>(warp_row() / heads) * cols + head * dim;
    const Normaliser normaliser = measure(x, dim, weight + head * dim, nullptr, epsilon);
    for (int d = threadIdx.x % 32; d < dim; d += 32) x[d] = normalised(normaliser, d);
}

// One sequence of a convolution, with where it starts among the staged rows and in the output.
struct ConvSpan {
    int first_staged, first_out, first, rows, valid_start, valid_end, skip;
};

// Makes the left operand of a GEMM: rows of halves, padded to whole blocks, with zeros for rows that are not valid.
// Any norm and leaky ReLU happen on the way. With `scales`, each row is first brought within a half's range.
// With `spans` it also fills in `sources`, and without them each row is its own.
KERNEL(ROW_THREADS, 1)
stage_rows(const float* x, int cols, const ConvSpan* spans, int span_count, int stride, Sources* sources, float leak,
           const float* weight, const float* bias, float epsilon, int for_int8, unsigned* staged, float* scales, int rows) {
    const int row = warp_row(), lane = threadIdx.x % 32, blocks = (cols + BLOCK - 1) / BLOCK;
    if (row >= rows) return;
    int input = row, width = cols;
    if (spans) {
        int low = 0;
        for (int high = span_count; high - low > 1;) {
            const int middle = (low + high) / 2;
            if (spans[middle].first_staged <= row) low = middle;
            else high = middle;
        }
        const ConvSpan span = spans[low];
        const int offset = row - span.first_staged, own = offset / stride;
        if (lane == 0 && offset % stride == 0 && own < span.rows) sources[span.first_out + own] = {row, span.skip + own};
        input = span.first + offset;
        if (input < span.valid_start || input >= span.valid_end) input = 0, width = 0;
    }
    const float* source = x + static_cast<size_t>(input) * cols;
    const Normaliser normaliser = weight && width ? measure(source, cols, weight, bias, epsilon) : Normaliser{};
    float inverse = 1.0f;
    if (scales) {
        float top = 0.0f;
#pragma unroll 4
        for (int col = lane; col < width; col += 32) top = fmaxf(top, fabsf(source[col]));
        const float scale = fmaxf(warp_max(top), 1e-20f) / 16384.0f;
        if (lane == 0) scales[row] = scale;
        inverse = 1.0f / scale;
    }
    const auto value = [&](int col) {
        if (col >= width) return 0.0f;
        const float plain = weight ? normalised(normaliser, col) : source[col];
        return inverse * (plain < 0.0f ? plain * leak : plain);
    };
    // With int8 weights a lane of the GEMM loads 16 inputs in a run. Reordering these to match costs nothing here.
    const int pair = for_int8 ? lane % 4 * 8 + lane / 8 * 2 + lane / 4 % 2 : lane;
#pragma unroll 4
    for (int block = 0; block < blocks; block++) {
        const int col = block * BLOCK + 2 * pair;
        staged[(static_cast<size_t>(row) * blocks + block) * 32 + lane] = to_halves(value(col), value(col + 1));
    }
}

// `steps` is null for weights in f16.
KERNEL(ROW_THREADS, 1)
embed_rows(const unsigned char* weights, const half* steps, const int* tokens, int cols, float* out) {
    const int token = tokens[blockIdx.x], blocks = (cols + BLOCK - 1) / BLOCK;
    for (int col = threadIdx.x; col < cols; col += ROW_THREADS) {
        const size_t run = (static_cast<size_t>(token / TILE) * blocks + col / BLOCK) * TILE + token % TILE;
        const size_t at = run * BLOCK + col % BLOCK;
        out[static_cast<size_t>(blockIdx.x) * cols + col] =
            steps ? (weights[at] - 128) * from_half(steps[run]) : from_half(reinterpret_cast<const half*>(weights)[at]);
    }
}

KERNEL(ROW_THREADS, 1)
gather_rows(const float* x, const int* rows, int cols, float* out, int accumulate) {
    const float* from = x + static_cast<size_t>(rows[blockIdx.x]) * cols;
    float* to = out + static_cast<size_t>(blockIdx.x) * cols;
    for (int col = threadIdx.x; col < cols; col += ROW_THREADS) to[col] = accumulate ? to[col] + from[col] : from[col];
}

KERNEL(ROW_THREADS, 1)
scatter_rows(const float* x, const int* rows, int cols, float* out) {
    const float* from = x + static_cast<size_t>(blockIdx.x) * cols;
    float* to = out + static_cast<size_t>(rows[blockIdx.x]) * cols;
    for (int col = threadIdx.x; col < cols; col += ROW_THREADS) to[col] = from[col];
}

// The grid's second dimension goes across the columns.
KERNEL(ROW_THREADS, 1)
sum_rows(const float* x, const int* rows, int terms, int cols, float* out) {
    const int col = blockIdx.y * ROW_THREADS + threadIdx.x;
    if (col >= cols) return;
    float sum = 0.0f;
#pragma unroll 8
    for (int term = 0; term < terms; term++) sum += x[static_cast<size_t>(rows[blockIdx.x * terms + term]) * cols + col];
    out[static_cast<size_t>(blockIdx.x) * cols + col] = sum;
}

// One sequence's new rows, with where they start in the input and where its rows start in the output.
struct CarrySpan {
    int first, first_out, rows, slot, is_new;
};

// Writes the `kept` rows of each sequence's slot and then its new rows, and leaves the last `kept` of those in the
// slot. The grid's second dimension is the sequence.
KERNEL(ROW_THREADS, 1)
carry_rows(const float* x, int cols, const CarrySpan* spans, int kept, float* slots, float* out) {
    const CarrySpan span = spans[blockIdx.y];
    const int row = warp_row();
    if (row >= span.rows) return;
    const auto at = [&](int index) { return static_cast<size_t>(index) * cols; };
    x += at(span.first), out += at(span.first_out), slots += at(span.slot * kept);
    for (int col = threadIdx.x % 32; col < cols; col += 32) {
        out[at(kept + row) + col] = x[at(row) + col];
        // A kept row moves up by the number of new rows, so one thread takes all those that replace one another.
        const auto joined = [&](int index) { return index >= kept ? x[at(index - kept) + col] : span.is_new ? 0.0f : slots[at(index) + col]; };
        for (int old = row; old < kept; old += span.rows) {
            out[at(old) + col] = joined(old);
            slots[at(old) + col] = joined(old + span.rows);
        }
    }
}
