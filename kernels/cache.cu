// Rotary positions and the write to the paged cache, in one pass. A decode step has them in `decode.cu`.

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
