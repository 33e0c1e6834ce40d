// The operations that only the voices have.

DEVICE float snake_of(float x, float frequency, float height) {
    // The square repeats every half turn. The quick sine is exact enough near zero, and the slow one needs a stack.
    const float half_turns = x * frequency * 0.318309886f, wave = __sinf((half_turns - rintf(half_turns)) * 3.14159265f);
    return x + height * wave * wave;
}

// A thread takes a value. `waves` holds each column's frequency, and then each one's height.
KERNEL(ROW_THREADS, 1)
snake(const float* x, int rows, int cols, const float* waves, float* out) {
    await_inputs();
    const size_t at = static_cast<size_t>(blockIdx.x) * ROW_THREADS + threadIdx.x;
    if (at >= static_cast<size_t>(rows) * cols) return;
    const int col = at % cols;
    out[at] = snake_of(x[at], waves[col], waves[cols + col]);
}

// Some rows of one sequence, and which runs that sequence is made of.
struct RowRun {
    int first_row, rows, sequence, first_run, runs;
};

// A thread takes one column of a run, and gives its mean and its sum of squared deviations. Values are taken from the
// first row's, so that a large mean costs no precision.
KERNEL(ROW_THREADS, 1)
measure_columns(const float* x, int cols, const RowRun* runs, float* moments) {
    await_inputs();
    const int col = thread_col(), rows = runs[blockIdx.x].rows;
    if (col >= cols) return;
    x += static_cast<size_t>(runs[blockIdx.x].first_row) * cols + col;
    const float first = x[0];
    float sum = 0.0f, squares = 0.0f;
#pragma unroll 8
    for (int row = 0; row < rows; row++) {
        const float deviation = x[row * cols] - first;
        sum += deviation, squares += deviation * deviation;
    }
    moments += static_cast<size_t>(blockIdx.x) * 2 * cols + col;
    moments[0] = first + sum / rows, moments[cols] = squares - sum * sum / rows;
}

// A thread takes one column of a run. With `moments`, it first joins those of its sequence's runs into a norm.
KERNEL(ROW_THREADS, 1)
modulate(const float* x, int cols, const RowRun* runs, const float* moments, float epsilon, const float* affine,
         float leak, const float* waves, float* out) {
    await_inputs();
    const int col = thread_col();
    if (col >= cols) return;
    const RowRun own = runs[blockIdx.x];
    affine += own.sequence * 2 * cols + col;
    float factor = affine[0], mean = 0.0f;
    if (moments) {
        float count = 0.0f, squares = 0.0f;
#pragma unroll 4
        for (int run = own.first_run; run < own.first_run + own.runs; run++) {
            const float* its = moments + static_cast<size_t>(run) * 2 * cols + col;
            const float rows = runs[run].rows, gap = its[0] - mean, share = rows / (count + rows);
            mean += gap * share, squares += its[cols] + gap * gap * count * share, count += rows;
        }
        factor *= rsqrtf(fmaxf(squares / count, 0.0f) + epsilon);
    }
    const float offset = affine[cols], frequency = waves ? waves[col] : 0.0f, height = waves ? waves[cols + col] : 0.0f;
    const size_t start = static_cast<size_t>(own.first_row) * cols + col;
#pragma unroll 1
    for (int first = 0; first < own.rows; first += 8) {
        float values[8];
#pragma unroll
        for (int i = 0; i < 8; i++) values[i] = first + i < own.rows ? x[start + (first + i) * cols] : 0.0f;
#pragma unroll
        for (int i = 0; i < 8; i++) {
            const float value = (values[i] - mean) * factor + offset;
            if (first + i < own.rows) out[start + (first + i) * cols] = snake_of(fmaxf(value, value * leak), frequency, height);
        }
    }
}

// A block takes a row. Each row of `stats` holds the means, and then the logarithms of the deviations.
KERNEL(ROW_THREADS, 1)
sample_gaussians(const float* stats, const int* rows, int cols, float* noise) {
    await_inputs();
    stats += static_cast<size_t>(rows[blockIdx.x]) * 2 * cols;
    noise += static_cast<size_t>(blockIdx.x) * cols;
    for (int col = threadIdx.x; col < cols; col += ROW_THREADS) noise[col] = stats[col] + noise[col] * expf(stats[cols + col]);
}

// The least width, height and slope of a bin.
constexpr float BIN_FLOOR = 1e-3f;

// The softmax that divides a spline's range into bins.
struct Bins {
    const float* raw;
    float top, scale;
};

DEVICE Bins divide(const float* raw, int bins) {
    float top = LOWEST, total = 0.0f;
    for (int bin = 0; bin < bins; bin++) top = fmaxf(top, raw[bin]);
    for (int bin = 0; bin < bins; bin++) total += expf(raw[bin] - top);
    return {raw, top, (1.0f - BIN_FLOOR * bins) / total};
}

// A thread takes a row, and passes one of its values backwards through a rational-quadratic spline.
KERNEL(ROW_THREADS, 1)
invert_spline(const float* knots, int bins, float bound, float* column, int rows, int cols) {
    await_inputs();
    const int row = blockIdx.x * ROW_THREADS + threadIdx.x;
    if (row >= rows || fabsf(column[row * cols]) > bound) return;
    knots += row * (3 * bins - 1);
    const Bins widths = divide(knots, bins), heights = divide(knots + bins, bins);
    const auto size = [&](const Bins& of, int bin) { return 2.0f * bound * (BIN_FLOOR + of.scale * expf(of.raw[bin] - of.top)); };
    const auto slope = [&](int knot) { return knot % bins == 0 ? 1.0f : BIN_FLOOR + log1pf(expf(knots[2 * bins + knot - 1])); };

    const float y = column[row * cols];
    float left = -bound, bottom = -bound;
    int bin = 0;
    for (; bin + 1 < bins && y >= bottom + size(heights, bin); bin++) left += size(widths, bin), bottom += size(heights, bin);
    const float width = size(widths, bin), height = size(heights, bin), mean_slope = height / width, rise = y - bottom;
    const float bend = rise * (slope(bin) + slope(bin + 1) - 2.0f * mean_slope);
    const float a = height * (mean_slope - slope(bin)) + bend, b = height * slope(bin) - bend, c = -mean_slope * rise;
    column[row * cols] = left + width * 2.0f * c / (-b - sqrtf(fmaxf(b * b - 4.0f * a * c, 0.0f)));
}

struct NearShared {
    float query[128], weights[PAGE];
};

// Attention with embeddings of the distances from -reach to reach, for keys and for values. A block is one warp, and
// takes one head of one row. For the scores a lane is a token, and for the sums it is one dimension of every 32.
KERNEL(32, 8)
attend_near(ATTENTION_PARAMETERS, const Row* rows, const float* near_keys, const float* near_values, int reach) {
    await_inputs();
    SHARED(NearShared, shared);
    const Row row = rows[blockIdx.x];
    const int lane = threadIdx.x, padded = padded_dim(dim), seen = causal ? min(row.position + 1, row.length) : row.length;
    x += static_cast<size_t>(blockIdx.x) * cols + blockIdx.y * dim;
    for (int d = lane; d < padded; d += 32) shared.query[d] = d < dim ? x[d] * rsqrtf(static_cast<float>(dim)) * LOG2_E : 0.0f;

    float sums[4] = {}, top = LOWEST, total = 0.0f;
    for (int index = row.first_seen / PAGE; index * PAGE < seen; index++) {
        const half* keys = kv + keys_at(pages[row.first_page + index], page_size, blockIdx.y / (heads / kv_heads), dim);
        const int from = max(row.first_seen - index * PAGE, 0), to = min(PAGE, seen - index * PAGE), distance = index * PAGE - row.position + reach;
        const auto is_near = [&](int token) { return distance + token >= 0 && distance + token <= 2 * reach; };
        __syncwarp();
        float score = LOWEST;
        if (lane >= from && lane < to) {
            score = 0.0f;
#pragma unroll 4
            for (int chunk = 0; chunk < padded / 8; chunk++) {
                const uint4 key = reinterpret_cast<const uint4*>(keys + lane * padded)[chunk];
#pragma unroll
                for (int i = 0; i < 8; i++) score += half_of(key, i) * shared.query[8 * chunk + i];
            }
            for (int d = 0; is_near(lane) && d < dim; d++) score += near_keys[(distance + lane) * dim + d] * shared.query[d];
        }
        const float new_top = fmaxf(top, warp_max(score)), fade = exp2f(top - new_top), weight = exp2f(score - new_top);
        top = new_top, total = total * fade + weight;
        shared.weights[lane] = weight;
        __syncwarp();
#pragma unroll
        for (int i = 0; i < 4; i++) {
            const int d = lane + 32 * i;
            sums[i] *= fade;
#pragma unroll 4
            for (int token = from; d < dim && token < to; token++) {
                const float value = from_half(keys[(PAGE + token) * padded + d]);
                sums[i] += shared.weights[token] * (is_near(token) ? value + near_values[(distance + token) * dim + d] : value);
            }
        }
    }
    total = warp_sum(total);
    out += (static_cast<size_t>(blockIdx.x) * heads + blockIdx.y) * dim;
#pragma unroll
    for (int i = 0; i < 4; i++) {
        if (lane + 32 * i < dim) out[lane + 32 * i] = total > 0.0f ? sums[i] / total : 0.0f;
    }
}
