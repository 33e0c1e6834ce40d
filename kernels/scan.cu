// The state-space layer of Mamba-2. A step reads and writes each state once, so it is bound by memory.

// A warp takes this many channels of one head, and a lane has four values of each one's state.
constexpr int SCAN_CHANNELS = 4;

// The grid's second dimension is the sequence, whose rows are taken in turn with the state in registers.
KERNEL(ROW_THREADS, 4)
scan(const float* x, const float* gates, const CarrySpan* spans, int heads, int dim, int groups, int size,
     const float* constants, float* states, float* out) {
    await_inputs();
    const CarrySpan span = spans[blockIdx.y];
    const int width = heads * dim, first = warp_row() * SCAN_CHANNELS, lane = threadIdx.x % 32;
    if (first >= width) return;
    const int head = first / dim, shared_start = width + head / (heads / groups) * size;
    const float bias = constants[head], rate = constants[heads + head], skip = constants[2 * heads + head];
    states += (static_cast<size_t>(span.slot) * width + first) * size;
    float4 state[SCAN_CHANNELS];
#pragma unroll
    for (int i = 0; i < SCAN_CHANNELS; i++) state[i] = four_of(states + i * size, 4 * lane, span.is_new ? 0 : size);
#pragma unroll 1
    for (size_t row = span.first; row < static_cast<size_t>(span.first + span.rows); row++) {
        const float *inputs = x + row * (width + 2 * groups * size), *own_gates = gates + row * (width + heads);
        const float4 b = four_of(inputs + shared_start, 4 * lane, size), c = four_of(inputs + shared_start + groups * size, 4 * lane, size);
        const float raw = own_gates[width + head] + bias, step = raw > 20.0f ? raw : log1pf(expf(raw)), decay = expf(-step * rate);
        const float gate = own_gates[first + lane % SCAN_CHANNELS];
        float result = 0.0f;
#pragma unroll
        for (int i = 0; i < SCAN_CHANNELS; i++) {
            const float input = inputs[first + i], push = step * input;
            float4& s = state[i];
            s = {decay * s.x + push * b.x, decay * s.y + push * b.y, decay * s.z + push * b.z, decay * s.w + push * b.w};
            const float sum = warp_sum(s.x * c.x + s.y * c.y + s.z * c.z + s.w * c.w) + skip * input;
            if (lane == i) result = sum;
        }
        if (lane < SCAN_CHANNELS) out[row * width + first + lane] = activate(SWIGLU, gate, result);
    }
#pragma unroll
    for (int i = 0; i < SCAN_CHANNELS; i++) {
        if (4 * lane < size) *reinterpret_cast<float4*>(states + i * size + 4 * lane) = state[i];
    }
}
