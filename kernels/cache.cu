// Rotary positions and the write to the paged cache, in one pass, and moves within it. A decode step writes in `decode.cu`.

constexpr int CACHE_THREADS = 256;

// A block takes a row, which ends with its keys and values. Any queries before them are rotated in place.
KERNEL(CACHE_THREADS, 1)
store_kv(float* x, int cols, const float* rotary, const Row* rows, const int* pages, half* kv, int page_size, int heads, int dim) {
    await_inputs();
    const Row row = rows[blockIdx.x];
    if (row.length == 0) return;
    x += static_cast<size_t>(blockIdx.x) * cols;
    const int queries = cols - 2 * heads * dim;
    const float* angles = rotary ? rotary + static_cast<size_t>(blockIdx.x) * dim : nullptr;
    for (int pair = threadIdx.x; angles && pair < queries / 2; pair += CACHE_THREADS) {
        float* head = x + pair / (dim / 2) * dim;
        const auto at = [&](int d) { return head[d]; };
        const int d = pair % (dim / 2);
        const float first = rotated(at, angles, dim, d), second = rotated(at, angles, dim, d + dim / 2);
        head[d] = first;
        head[d + dim / 2] = second;
    }
    const int page = pages[row.first_page + row.position / PAGE], padded = padded_dim(dim);
    for (int at = 2 * threadIdx.x; at < 2 * heads * padded; at += 2 * CACHE_THREADS) {
        const int index = at / padded, is_value = index >= heads, d = at % padded;
        const auto source = [&](int d) { return x[queries + index * dim + d]; };
        const auto value = [&](int d) { return d < dim ? rotated(source, is_value ? nullptr : angles, dim, d) : 0.0f; };
        half* token = kv + keys_at(page, page_size, index - is_value * heads, dim) + (is_value * PAGE + row.position % PAGE) * padded;
        *reinterpret_cast<unsigned*>(token + d) = to_halves(value(d), value(d + 1));
    }
}

// A sequence's tokens from `first` to `end` move back. Its pages start at that word of the same table.
struct Shift {
    int first, end, distance, first_page;
};

// A block takes the keys or the values of one head of a sequence, and a thread one pair of their dimensions. No thread
// touches another's, so tokens may move over one another with no barrier.
KERNEL(64, 1)
shift_kv(const Shift* shifts, const float* rotary, half* kv, int page_size, int dim) {
    await_inputs();
    constexpr int RUN = 8;
    const int d = threadIdx.x, middle = dim / 2, is_value = blockIdx.y;
    if (d >= middle) return;
    const Shift shift = shifts[blockIdx.z];
    const int* pages = reinterpret_cast<const int*>(shifts) + shift.first_page;
    const float cosine = is_value ? 1.0f : rotary[blockIdx.z * dim + d], sine = is_value ? 0.0f : rotary[blockIdx.z * dim + middle + d];
    const auto token = [&](int position) {
        return kv + keys_at(pages[position / PAGE], page_size, blockIdx.x, dim) + (is_value * PAGE + position % PAGE) * padded_dim(dim) + d;
    };
    for (int first = shift.first; first < shift.end; first += RUN) {
        // A run is read before it is written, so that its loads overlap.
        float low[RUN], high[RUN];
#pragma unroll
        for (int i = 0; i < RUN; i++) {
            const half* from = token(min(first + i, shift.end - 1));
            low[i] = from_half(from[0]), high[i] = from_half(from[middle]);
        }
#pragma unroll
        for (int i = 0; i < RUN; i++) {
            if (first + i >= shift.end) break;
            const unsigned pair = to_halves(low[i] * cosine - high[i] * sine, high[i] * cosine + low[i] * sine);
            half* to = token(first + i - shift.distance);
            to[0] = static_cast<half>(pair), to[middle] = static_cast<half>(pair >> 16);
        }
    }
}
