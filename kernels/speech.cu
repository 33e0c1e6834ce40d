// The operations that only the voices have.

DEVICE float snake_of(float x, float frequency, float height) {
    // The square repeats every half turn. The quick sine is exact enough near zero, and the slow one needs a stack.
    const float half_turns = x * frequency * 0.318309886f, wave = __sinf((half_turns - rintf(half_turns)) * 3.14159265f);
    return x + height * wave * wave;
}

// A thread takes a value. `waves` holds each column's frequency, and then each one's height.
KERNEL(ROW_THREADS, 1)
snake(const float* x, int rows, int cols, const float* waves, float* out) {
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
    const int col = blockIdx.y * ROW_THREADS + threadIdx.x, rows = runs[blockIdx.x].rows;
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
modulate(const float* __restrict__ x, int cols, const RowRun* runs, const float* moments, float epsilon, const float* affine,
         float leak, const float* waves, float* __restrict__ out) {
    const int col = blockIdx.y * ROW_THREADS + threadIdx.x;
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
#pragma unroll 8
    for (int row = 0; row < own.rows; row++) {
        const float value = (x[start + row * cols] - mean) * factor + offset;
        out[start + row * cols] = snake_of(fmaxf(value, value * leak), frequency, height);
    }
}

// A block takes a row. Each row of `stats` holds the means, and then the logarithms of the deviations.
KERNEL(ROW_THREADS, 1)
sample_gaussians(const float* stats, const int* rows, int cols, float* noise) {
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
