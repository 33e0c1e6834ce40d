// Choosing tokens, so that only a token and a few probabilities leave the device. A block takes a row of logits.

constexpr int MOST_PICK_THREADS = 1024;

// A run of the words that follow the rules.
struct List {
    int start, length;
};

// As `Rule` of src/compute/sampling.rs has it.
struct Rule {
    float temperature, draw, log_min_p, top_p, penalty, negative_penalty;
    int top_k;
    // The first two have a bit for each token. An empty mask allows them all.
    List mask, earlier, scored;
    // Pairs of a token and the bits of what is added to its logit, in rising order.
    List offsets;
    // Where its token, that token's log-probability and its scores go, or -1 for a row that only pads a batch.
    int result;
};

struct PickShared {
    float warps[MOST_PICK_THREADS / 32];
    float weights[MOST_PICK_THREADS];
};

// Orders tokens by their logits, and the first of equals highest.
typedef unsigned long long Rank;

DEVICE Rank rank_of(float logit, int token) {
    const unsigned bits = __float_as_uint(logit);
    return static_cast<Rank>(bits >> 31 ? ~bits : bits | 1u << 31) << 32 | ~static_cast<unsigned>(token);
}

template <bool IS_SUM>
DEVICE float over_block(float value, PickShared& shared) {
    value = IS_SUM ? warp_sum(value) : warp_max(value);
    if (blockDim.x == 32) return value;
    __syncthreads();
    if (threadIdx.x % 32 == 0) shared.warps[threadIdx.x / 32] = value;
    __syncthreads();
    value = threadIdx.x % 32 < blockDim.x / 32 ? shared.warps[threadIdx.x % 32] : IS_SUM ? 0.0f : LOWEST;
    return IS_SUM ? warp_sum(value) : warp_max(value);
}

DEVICE float log_sum_exp(const float* logits, int count, PickShared& shared) {
    float top = LOWEST, total = 0.0f;
#pragma unroll 8
    for (int token = threadIdx.x; token < count; token += blockDim.x) top = fmaxf(top, logits[token]);
    top = over_block<false>(top, shared);
#pragma unroll 8
    for (int token = threadIdx.x; token < count; token += blockDim.x) total += __expf(logits[token] - top);
    return top + logf(over_block<true>(total, shared));
}

// A rank that leaves just the fewest tokens whose sizes add up to `wanted`. It is found a bit at a time, with no sort,
// until only one token stands between what is enough and what is too little. A token of rank zero is not counted.
template <typename Ranking, typename Size>
DEVICE Rank cut(int count, const Ranking& rank, const Size& size, float wanted, PickShared& shared) {
    Rank least = 0;
    float enough = count, too_few = 0.0f;
    for (int bit = 63; bit >= 0 && enough - too_few > 1.0f; bit--) {
        const Rank trial = least | 1ull << bit;
        float tokens = 0.0f, total = 0.0f;
        for (int token = threadIdx.x; token < count; token += blockDim.x) {
            if (rank(token) >= trial) tokens += 1.0f, total += size(token);
        }
        tokens = over_block<true>(tokens, shared), total = over_block<true>(total, shared);
        if (tokens > 0.0f && total >= wanted) least = trial, enough = tokens;
        else too_few = tokens;
    }
    return least;
}

// `rows` gets each token plus `first_row`, for a later kernel to look up.
KERNEL(MOST_PICK_THREADS, 1)
pick_tokens(const float* logits, int count, const Rule* rules, const unsigned* lists, unsigned* results, int first_row, int* rows) {
    await_inputs();
    SHARED(PickShared, shared);
    const Rule rule = rules[blockIdx.x];
    const int threads = blockDim.x;
    if (rule.result < 0) {
        if (threadIdx.x == 0) rows[blockIdx.x] = 0;
        return;
    }
    logits += static_cast<size_t>(blockIdx.x) * count;
    const auto has = [&](List bits, int token) { return token / 32 < bits.length && lists[bits.start + token / 32] >> token % 32 & 1; };
    const auto allows = [&](int token) { return rule.mask.length == 0 || has(rule.mask, token); };
    const auto offset = [&](int token) {
        for (int low = 0, high = rule.offsets.length / 2; low < high;) {
            const int middle = (low + high) / 2, found = lists[rule.offsets.start + 2 * middle];
            if (found == token) return __uint_as_float(lists[rule.offsets.start + 2 * middle + 1]);
            if (found < token) low = middle + 1;
            else high = middle;
        }
        return 0.0f;
    };
    const auto logit = [&](int token) {
        const float plain = logits[token];
        const float weakened = !has(rule.earlier, token) ? plain : plain < 0.0f ? plain * rule.negative_penalty : plain / rule.penalty;
        // Adding zero would change the sign of a negative zero, and so its rank.
        const float added = offset(token);
        return added == 0.0f ? weakened : weakened + added;
    };
    const float total = log_sum_exp(logits, count, shared);
    for (int i = threadIdx.x; i < rule.scored.length; i += threads) {
        results[rule.result + 2 + i] = __float_as_uint(logits[lists[rule.scored.start + i]] - total);
    }

    float own_top = LOWEST;
    int own_best = 0;
#pragma unroll 4
    for (int token = threadIdx.x; token < count; token += threads) {
        if (logit(token) > own_top && allows(token)) own_top = logit(token), own_best = token;
    }
    const float top = over_block<false>(own_top, shared);
    // The first of equals. A float holds any token's number exactly.
    int chosen = static_cast<int>(-over_block<false>(own_top == top ? -own_best : 1 - count, shared));

    if (rule.temperature > 0.0f) {
        Rank least = 0;
        const auto rank = [&](int token) {
            const float own = logit(token);
            return own >= top + rule.log_min_p && rank_of(own, token) >= least && allows(token) ? rank_of(own, token) : 0;
        };
        const auto weight = [&](int token) { return token < count && rank(token) ? __expf((logit(token) - top) / rule.temperature) : 0.0f; };
        // Each thread adds up a run of tokens, and then one finds the run and the token that the draw falls in.
        const int run = (count + threads - 1) / threads;
        const auto own_weight = [&] {
            float own = 0.0f;
            for (int i = 0; i < run; i++) own += weight(threadIdx.x * run + i);
            return own;
        };
        if (rule.top_k > 0 && rule.top_k < count) least = cut(count, rank, [](int) { return 1.0f; }, rule.top_k, shared);
        if (rule.top_p < 1.0f) {
            const Rank nucleus = cut(count, rank, weight, rule.top_p * over_block<true>(own_weight(), shared), shared);
            if (nucleus > least) least = nucleus;
        }
        const float own = own_weight();
        shared.weights[threadIdx.x] = own;
        float left = rule.draw * over_block<true>(own, shared);
        __syncthreads();
        if (threadIdx.x == 0) {
            int thread = 0;
            while (thread + 32 < threads && left >= shared.warps[thread / 32]) left -= shared.warps[thread / 32], thread += 32;
            while (thread < threads && left >= shared.weights[thread]) left -= shared.weights[thread++];
            for (int token = thread * run; token < (thread + 1) * run && left >= 0.0f; token++) {
                left -= weight(token);
                if (left < 0.0f) chosen = token;
            }
        }
    }
    if (threadIdx.x == 0) {
        results[rule.result] = chosen;
        results[rule.result + 1] = __float_as_uint(logits[chosen] - total);
        rows[blockIdx.x] = first_row + chosen;
    }
}
