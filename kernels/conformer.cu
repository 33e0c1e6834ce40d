// The operations of a conformer and of its transducer.

// Each tap names its row of `x`, counted from one, or zero for zeros. The biases follow the weights.
KERNEL(ROW_THREADS, 1)
depthwise(const float* x, int cols, const int* taps, int count, const float* weights, int activation, float* out) {
    await_inputs();
    const int col = thread_col();
    if (col >= cols) return;
    taps += static_cast<size_t>(blockIdx.x) * count;
    float sum = weights[count * cols + col];
#pragma unroll 4
    for (int tap = 0; tap < count; tap++) {
        sum += weights[tap * cols + col] * (taps[tap] ? x[static_cast<size_t>(taps[tap] - 1) * cols + col] : 0.0f);
    }
    out[static_cast<size_t>(blockIdx.x) * cols + col] = activate(activation, sum, 0.0f);
}

// A block takes a row, which has the input, forget, cell and output gates side by side.
KERNEL(ROW_THREADS, 1)
lstm_cell(const float* gates, int cols, float* cell, float* hidden) {
    await_inputs();
    const size_t start = static_cast<size_t>(blockIdx.x) * cols;
    gates += 4 * start;
    for (int col = threadIdx.x; col < cols; col += ROW_THREADS) {
        const float sum = cell[start + col] * sigmoid(gates[cols + col]) + activate(TANH_SIGMOID, gates[2 * cols + col], gates[col]);
        cell[start + col] = sum;
        hidden[start + col] = activate(TANH_SIGMOID, sum, gates[3 * cols + col]);
    }
}

struct Query {
    int row, first_key, end_key;
};

// Each lane holds this many of a head's values.
constexpr int RELATIVE_SHARE = 4;

// A warp takes one head of one query, with a running softmax. `positions` points at the row for a distance of zero.
KERNEL(ROW_THREADS, 1)
attend_relative(const float* x, const Query* queries, int rows, int heads, int dim, const float* positions,
                const float* biases, float* out) {
    await_inputs();
    if (warp_row() >= rows * heads) return;
    const Query query = queries[warp_row() / heads];
    const int width = heads * dim, lane = threadIdx.x % 32, first = warp_row() % heads * dim + lane;
    float by_content[RELATIVE_SHARE], by_position[RELATIVE_SHARE], sums[RELATIVE_SHARE];
#pragma unroll
    for (int i = 0; i < RELATIVE_SHARE; i++) {
        by_content[i] = by_position[i] = sums[i] = 0.0f;
        if (lane + 32 * i >= dim) continue;
        const float own = x[static_cast<size_t>(query.row) * 3 * width + first + 32 * i];
        by_content[i] = (own + biases[first + 32 * i]) * rsqrtf(dim);
        by_position[i] = (own + biases[width + first + 32 * i]) * rsqrtf(dim);
    }
    float top = LOWEST, total = 0.0f;
    for (int key = query.first_key; key < query.end_key; key++) {
        const float* own = x + static_cast<size_t>(key) * 3 * width + width + first;
        const float* position = positions + (query.row - key) * width + first;
        float score = 0.0f;
#pragma unroll
        for (int i = 0; i < RELATIVE_SHARE; i++) {
            if (lane + 32 * i < dim) score += by_content[i] * own[32 * i] + by_position[i] * position[32 * i];
        }
        score = warp_sum(score);
        const float new_top = fmaxf(top, score), shrink = __expf(top - new_top), weight = __expf(score - new_top);
        top = new_top;
        total = total * shrink + weight;
#pragma unroll
        for (int i = 0; i < RELATIVE_SHARE; i++) {
            if (lane + 32 * i < dim) sums[i] = sums[i] * shrink + weight * own[width + 32 * i];
        }
    }
#pragma unroll
    for (int i = 0; i < RELATIVE_SHARE; i++) {
        if (lane + 32 * i < dim) out[static_cast<size_t>(warp_row() / heads) * width + first + 32 * i] = sums[i] / total;
    }
}
