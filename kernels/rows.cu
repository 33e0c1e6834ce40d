// Operations on each row by itself.

constexpr int ROW_THREADS = 128;

// A warp takes a row.
DEVICE int warp_row() {
    return blockIdx.x * (ROW_THREADS / 32) + threadIdx.x / 32;
}

// Four values from `col`, with zeros past `width`.
DEVICE float4 four_of(const float* x, int col, int width) {
    if (col + 4 <= width && reinterpret_cast<size_t>(x) % 16 == 0) return *reinterpret_cast<const float4*>(x + col);
    const auto at = [&](int i) { return col + i < width ? x[col + i] : 0.0f; };
    return {at(0), at(1), at(2), at(3)};
}

// A warp goes through a row up to `end`, four values to a lane. Each lane has several loads in flight.
template <typename Use>
DEVICE void for_each_four(const float* x, int width, int end, const Use& use) {
#pragma unroll 1
    for (int first = threadIdx.x % 32 * 4; first < end; first += 512) {
        float4 values[4];
#pragma unroll
        for (int i = 0; i < 4; i++) values[i] = four_of(x, first + 128 * i, width);
#pragma unroll
        for (int i = 0; i < 4; i++) {
            if (first + 128 * i < end) use(first + 128 * i, values[i]);
        }
    }
}

// A layer norm has a bias, and centres its input. An RMS norm does neither.
struct Normaliser {
    const float *x, *weight, *bias;
    float mean, scale;
};

DEVICE Normaliser measure(const float* x, int cols, const float* weight, const float* bias, float epsilon) {
    float mean = 0.0f, squares = 0.0f;
    if (bias) {
        for_each_four(x, cols, cols, [&](int, const float4& v) { mean += v.x + v.y + v.z + v.w; });
        mean = warp_sum(mean) / cols;
    }
    for_each_four(x, cols, cols, [&](int col, const float4& v) {
        const auto square = [&](int i, float value) { return col + i < cols ? (value - mean) * (value - mean) : 0.0f; };
        squares += square(0, v.x) + square(1, v.y) + square(2, v.z) + square(3, v.w);
    });
    return {x, weight, bias, mean, rsqrtf(warp_sum(squares) / cols + epsilon)};
}

// As `for_each_four`, with the values normalised if there is a weight, and with the same values of `other`, if there is
// one. All are loaded before any is used, since a store in `use` would hold up the loads after it.
template <typename Use>
DEVICE void for_each_normalised(const Normaliser& n, const float* other, int width, int end, const Use& use) {
#pragma unroll 1
    for (int first = threadIdx.x % 32 * 4; first < end; first += 512) {
        float4 values[4], weights[4], biases[4], others[4];
#pragma unroll
        for (int i = 0; i < 4; i++) {
            const auto load = [&](const float* from) { return four_of(from, first + 128 * i, from ? width : 0); };
            values[i] = load(n.x), weights[i] = load(n.weight), biases[i] = load(n.bias), others[i] = load(other);
        }
#pragma unroll
        for (int i = 0; i < 4; i++) {
            const auto normed = [&](float value, float weight, float bias) { return n.weight ? (value - n.mean) * n.scale * weight + bias : value; };
            const float4 &v = values[i], &w = weights[i], &b = biases[i];
            if (first + 128 * i < end) {
                use(first + 128 * i, {normed(v.x, w.x, b.x), normed(v.y, w.y, b.y), normed(v.z, w.z, b.z), normed(v.w, w.w, b.w)}, others[i]);
            }
        }
    }
}

// Stores those of four values from `col` that come before `width`.
DEVICE void store_four(float* out, int col, int width, const float4& v) {
    out[col] = v.x;
    if (col + 1 < width) out[col + 1] = v.y;
    if (col + 2 < width) out[col + 2] = v.z;
    if (col + 3 < width) out[col + 3] = v.w;
}

KERNEL(ROW_THREADS, 1)
norm_rows(const float* x, int rows, int cols, const float* weight, const float* bias, float epsilon, int activation,
          float* out, int accumulate) {
    await_inputs();
    if (warp_row() >= rows) return;
    x += static_cast<size_t>(warp_row()) * cols, out += static_cast<size_t>(warp_row()) * cols;
    for_each_normalised(measure(x, cols, weight, bias, epsilon), accumulate ? out : nullptr, cols, cols, [&](int col, float4 v, const float4& old) {
        const auto own = [&](float value) { return activate(activation, value, 0.0f); };
        store_four(out, col, cols, {own(v.x) + old.x, own(v.y) + old.y, own(v.z) + old.z, own(v.w) + old.w});
    });
}

// An RMS norm of each of the `heads` that start a row, in place. A warp takes one head of one row.
KERNEL(ROW_THREADS, 1)
norm_heads(float* x, int rows, int cols, const float* weight, int heads, int dim, float epsilon) {
    await_inputs();
    if (warp_row() >= rows * heads) return;
    const int head = warp_row() % heads;
    x += static_cast<size_t>(warp_row() / heads) * cols + head * dim;
    const Normaliser normaliser = measure(x, dim, weight + head * dim, nullptr, epsilon);
    __syncwarp();
    for_each_normalised(normaliser, nullptr, dim, dim, [&](int col, float4 v, const float4&) { store_four(x, col, dim, v); });
}

// One sequence of a convolution, with where it starts among the staged rows and in the output.
struct ConvSpan {
    int first_staged, first_out, first, rows, valid_start, valid_end, skip;
};

// Makes the left operand of a GEMM: rows for weights of this `format`, padded to whole blocks, with zeros for rows
// that are not valid. Any norm and leaky ReLU happen on the way. With `scales`, each row is first brought within a
// half's range. With `spans` it also fills in `sources`, and without them each row is its own.
KERNEL(ROW_THREADS, 1)
stage_rows(const float* x, int cols, const ConvSpan* spans, int span_count, int stride, Sources* sources, float leak,
           const float* weight, const float* bias, float epsilon, int format, int blocks, unsigned* staged, float* scales, int rows) {
    await_inputs();
    const int row = warp_row(), lane = threadIdx.x % 32;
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
    const Normaliser normaliser = weight && width ? measure(source, cols, weight, bias, epsilon) : Normaliser{source, nullptr, nullptr, 0.0f, 0.0f};
    float inverse = 1.0f;
    if (scales) {
        float top = 0.0f;
        for_each_four(source, width, width, [&](int, const float4& v) { top = fmaxf(fmaxf(fmaxf(fabsf(v.x), fabsf(v.y)), fmaxf(fabsf(v.z), fabsf(v.w))), top); });
        const float scale = fmaxf(warp_max(top), 1e-20f) / 16384.0f;
        if (lane == 0) scales[row] = scale;
        inverse = 1.0f / scale;
    }
    staged += static_cast<size_t>(row) * blocks * 32;
    for_each_normalised(normaliser, nullptr, width, blocks * (format == F32 ? 32 : BLOCK), [&](int col, float4 v, const float4&) {
        const auto leaked = [&](float value) { return inverse * (value < 0.0f ? value * leak : value); };
        v = {leaked(v.x), leaked(v.y), leaked(v.z), leaked(v.w)};
        if (format == F32) {
            *reinterpret_cast<float4*>(staged + col) = v;
            return;
        }
        // With int8 weights a lane of the GEMM has 16 inputs in a run. Reordering these to match costs nothing here.
        const int first = format == INT8 ? col / BLOCK * 32 + col % 16 * 2 + col % BLOCK / 16 : col / 2;
        staged[first] = format == BF16 ? round_pair_bf16(v.x, v.y) : to_halves(v.x, v.y);
        staged[first + (format == INT8 ? 4 : 1)] = format == BF16 ? round_pair_bf16(v.z, v.w) : to_halves(v.z, v.w);
    });
}

KERNEL(ROW_THREADS, 1)
embed_rows(const void* weights, const half* steps, int format, int blocks, const int* tokens, int cols, float* out) {
    await_inputs();
    const int token = tokens[blockIdx.x], size = format == F32 ? 32 : BLOCK, col = blockIdx.y * ROW_THREADS + threadIdx.x;
    if (col >= cols) return;
    const size_t run = (static_cast<size_t>(token / TILE) * blocks + col / size) * TILE + token % TILE, at = run * size + col % size;
    out[static_cast<size_t>(blockIdx.x) * cols + col] =
        format == INT8 ? (static_cast<const unsigned char*>(weights)[at] - 128) * from_half(steps[run])
        : format == F16 ? from_half(static_cast<const half*>(weights)[at])
        : format == BF16 ? __uint_as_float(static_cast<unsigned>(static_cast<const half*>(weights)[at]) << 16)
        : static_cast<const float*>(weights)[at];
}

// An upload in the middle of a graph. A thread takes a word.
KERNEL(ROW_THREADS, 1)
copy_words(const unsigned* from, int count, unsigned* to) {
    await_inputs();
    const int at = blockIdx.x * ROW_THREADS + threadIdx.x;
    if (at < count) to[at] = from[at];
}

// In these kernels the grid's second dimension goes across the columns.
DEVICE int thread_col() {
    return blockIdx.y * ROW_THREADS + threadIdx.x;
}

KERNEL(ROW_THREADS, 1)
gather_rows(const float* x, const int* rows, int cols, float* out, int accumulate) {
    await_inputs();
    if (thread_col() >= cols) return;
    const float value = x[static_cast<size_t>(rows[blockIdx.x]) * cols + thread_col()];
    out += static_cast<size_t>(blockIdx.x) * cols + thread_col();
    *out = accumulate ? *out + value : value;
}

KERNEL(ROW_THREADS, 1)
scatter_rows(const float* x, const int* rows, int cols, float* out) {
    await_inputs();
    if (thread_col() >= cols) return;
    out[static_cast<size_t>(rows[blockIdx.x]) * cols + thread_col()] = x[static_cast<size_t>(blockIdx.x) * cols + thread_col()];
}

KERNEL(ROW_THREADS, 1)
sum_rows(const float* x, const int* rows, int terms, int cols, float* out) {
    await_inputs();
    const int col = thread_col();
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
// slot. A thread takes one new value, and the grid's second dimension is the sequence.
KERNEL(ROW_THREADS, 1)
carry_rows(const float* x, int cols, const CarrySpan* spans, int kept, float* slots, float* out) {
    await_inputs();
    const CarrySpan span = spans[blockIdx.y];
    const int item = blockIdx.x * ROW_THREADS + threadIdx.x, row = item / cols, col = item % cols;
    if (row >= span.rows) return;
    const auto at = [&](int index) { return static_cast<size_t>(index) * cols; };
    x += at(span.first) + col, out += at(span.first_out) + col, slots += at(span.slot * kept) + col;
    const auto joined = [&](int index) { return index >= kept ? x[at(index - kept)] : span.is_new ? 0.0f : slots[at(index)]; };
    out[at(kept + row)] = x[at(row)];
    // A kept row moves up by the number of new rows, so one thread takes all those that replace one another.
#pragma unroll 1
    for (int first = row; first < kept; first += 8 * span.rows) {
        float values[9];
#pragma unroll
        for (int i = 0; i < 9; i++) values[i] = first + (i - 1) * span.rows < kept ? joined(first + i * span.rows) : 0.0f;
#pragma unroll
        for (int i = 0; i < 8; i++) {
            const int old = first + i * span.rows;
            if (old < kept) out[at(old)] = values[i], slots[at(old)] = values[i + 1];
        }
    }
}

KERNEL(ROW_THREADS, 1)
activate_values(const float* x, int count, int activation, float* out) {
    await_inputs();
    const int at = blockIdx.x * ROW_THREADS + threadIdx.x;
    if (at < count) out[at] = activate(activation, x[at], 0.0f);
}

KERNEL(ROW_THREADS, 1)
replace_where(const int* keys, int count, int key, int with, int* rows) {
    await_inputs();
    const int at = blockIdx.x * ROW_THREADS + threadIdx.x;
    if (at < count && keys[at] == key) rows[at] = with;
}
