// Kernels with one bug each, which test the stand-in itself. Two blocks of 64 threads get 128 floats, of which the
// first is zero.

#define HASTY(name) KERNEL(64, 1) name(float* values)
#define PLANTED(name)                                       \
    DEVICE void name##_body(float* values);                 \
    HASTY(name) { await_inputs(), name##_body(values); }    \
    DEVICE void name##_body(float* values)

typedef float Floats[64];

DEVICE float& own(float* values) { return values[blockIdx.x * 64 + threadIdx.x]; }

PLANTED(sound) {
    SHARED(Floats, shared);
    shared[threadIdx.x] = own(values);
    __syncthreads();
    own(values) = shared[63 - threadIdx.x];
}

PLANTED(missing_barrier) {
    SHARED(Floats, shared);
    shared[threadIdx.x] = own(values);
    own(values) = shared[63 - threadIdx.x];
}

// A shuffle brings the lanes together, but does not order their accesses to memory.
PLANTED(missing_warp_barrier) {
    SHARED(Floats, shared);
    shared[threadIdx.x] = own(values);
    own(values) = warp_sum(0.0f);
    own(values) = shared[threadIdx.x ^ 1];
}

PLANTED(overwritten_while_read) {
    SHARED(Floats, shared);
    shared[threadIdx.x] = 1.0f;
    __syncthreads();
    own(values) = shared[63 - threadIdx.x];
    shared[threadIdx.x] = 2.0f;
}

PLANTED(copy_not_awaited) {
    typedef uint4 Chunks[16];
    SHARED(Chunks, shared);
    if (threadIdx.x < 16) copy_async(&shared[threadIdx.x], values + blockIdx.x * 64 + 4 * threadIdx.x);
    end_copy_group();
    await_copies<1>();
    __syncthreads();
    const float value = reinterpret_cast<float*>(shared)[63 - threadIdx.x];
    await_copies<0>();
    __syncthreads();
    own(values) = value;
}

PLANTED(write_past_the_end) { values[blockIdx.x * 64 + threadIdx.x + 1] = 1.0f; }

PLANTED(read_past_the_end) {
    if (blockIdx.x == 1 && threadIdx.x == 63) own(values) = values[128];
}

PLANTED(shared_write_past_the_end) {
    SHARED(Floats, shared);
    float* volatile unsized = shared;
    unsized[threadIdx.x + 1] = own(values);
}

PLANTED(unwritten_shared) {
    SHARED(Floats, shared);
    if (threadIdx.x > 0) shared[threadIdx.x] = 0.0f;
    __syncthreads();
    own(values) = fmaxf(shared[threadIdx.x], 0.0f);
}

PLANTED(sum_across_blocks) { values[threadIdx.x] += 1.0f; }

PLANTED(divergent_barrier) {
    if (threadIdx.x < 32) __syncthreads();
    own(values) = 0.0f;
}

PLANTED(misaligned_load) {
    if (blockIdx.x == 0 && threadIdx.x == 0) values[0] = reinterpret_cast<const float4*>(values + 1)->y;
}

HASTY(never_waits) { own(values) = 0.0f; }

HASTY(write_before_the_wait) {
    own(values) = 0.0f;
    await_inputs();
}

// The block that comes last reads a value of the other's. The first float is their counter.
DEVICE void exchange(float* values, bool writes_late) {
    SHARED(int, answer);
    if (threadIdx.x == 1 && !writes_late) own(values) = 1.0f;
    const bool is_last = is_last_block(reinterpret_cast<unsigned*>(values), 2, answer);
    if (threadIdx.x == 1 && writes_late) own(values) = 1.0f;
    if (is_last && threadIdx.x == 2) own(values) = values[65 - blockIdx.x * 64];
}

PLANTED(sound_reduction) { exchange(values, false); }
PLANTED(part_written_after_its_ticket) { exchange(values, true); }

// Lanes that are two words apart meet in pairs: one further pass for each of the four warps.
PLANTED(two_way_conflict) {
    typedef float Wide[128];
    SHARED(Wide, shared);
    shared[2 * threadIdx.x] = own(values);
}

// Rows of 128 bytes with no swizzle: seven further passes for each of a warp's four matrices.
PLANTED(unswizzled_matrices) {
    typedef uint4 Rows[32][8];
    SHARED(Rows, shared);
    unsigned loaded[4];
    load_matrices(loaded, shared[threadIdx.x % 32]);
}
