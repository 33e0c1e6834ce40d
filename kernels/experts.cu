// A mixture of experts, with no word from the host: a row's experts are chosen, the choices are sorted into groups
// of one expert, each group is a block's rows in a GEMV or a GEMM, and the results are summed. No grid depends on what
// was chosen, so the launches can be replayed. A slot is one choice of one row.

constexpr int MAX_EXPERTS = 1024;

// A block takes a row of scores. With `shared` experts, which every row takes, their gate's score comes last.
//
// It also sorts, by counting. Each expert has a place in `slots` for every row, and `groups` gets the first place of
// each `group_size` that are taken. `tally` starts at zero, and counts the groups and then each expert's slots. The
// order within an expert differs from run to run, but no row's result depends on it.
KERNEL(ROW_THREADS, 1)
route_rows(const float* scores, int experts, int shared, int chosen, int renormalises, int group_size, int* tally,
           int* groups, int* slots, float* shares) {
    await_inputs();
    typedef float Ranked[MAX_EXPERTS];
    SHARED(Ranked, ranked);
    scores += static_cast<size_t>(blockIdx.x) * (experts + (shared > 0));
    const int first = blockIdx.x * (chosen + shared);
    const auto assign = [&](int slot, int expert) {
        const int before = atomicAdd(tally + 1 + expert, 1), place = expert * gridDim.x + before;
        slots[place] = first + slot;
        if (before % group_size == 0) groups[atomicAdd(tally, 1)] = place;
    };
    // A row that only pads a batch may hold NaNs, and must still name experts that exist.
    const auto score = [&](int expert) { return fmaxf(scores[expert], LOWEST); };
    for (int expert = threadIdx.x; expert < experts; expert += ROW_THREADS) {
        const float own = score(expert);
        int rank = 0;
#pragma unroll 8
        for (int other = 0; other < experts; other++) rank += score(other) > own || (score(other) == own && other < expert);
        ranked[rank] = own;
        if (rank < chosen) assign(rank, expert);
    }
    __syncthreads();
    for (int slot = threadIdx.x; slot < chosen + shared; slot += ROW_THREADS) {
        if (slot >= chosen) {
            assign(slot, experts + slot - chosen);
            shares[first + slot] = sigmoid(scores[experts]);
            continue;
        }
        float total = 0.0f;
        for (int rank = 0; rank < (renormalises ? chosen : experts); rank++) total += __expf(ranked[rank] - ranked[0]);
        shares[first + slot] = __expf(ranked[slot] - ranked[0]) / total;
    }
}

// The grid goes over the rows, and across the columns. It also clears the tally for the next mixture.
KERNEL(ROW_THREADS, 1)
add_slots(const float* results, const float* shares, int slots_per_row, int cols, float* out, int* tally, int experts) {
    await_inputs();
    for (int at = threadIdx.x; blockIdx.x + blockIdx.y == 0 && at <= experts; at += ROW_THREADS) tally[at] = 0;
    const size_t first = static_cast<size_t>(blockIdx.x) * slots_per_row;
    const int col = blockIdx.y * ROW_THREADS + threadIdx.x;
    if (col >= cols) return;
    float sum = 0.0f;
#pragma unroll 8
    for (int slot = 0; slot < slots_per_row; slot++) sum += shares[first + slot] * results[(first + slot) * cols + col];
    out[static_cast<size_t>(blockIdx.x) * cols + col] += sum;
}
