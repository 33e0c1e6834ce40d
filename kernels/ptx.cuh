// All the inline PTX, and the few other things that only NVIDIA's compiler knows.
//
// Each wrapper has a twin for the CPU in tests/cuda/twins.h, and `probes.cu` checks it on whatever runs it.
// In a warp, lane 4 * g + t is in group g, at place t.

#ifdef __CUDACC_RTC__

typedef unsigned short half;

#define KERNEL(threads, blocks) extern "C" __global__ void __launch_bounds__(threads, blocks)
#define DEVICE static __device__ __forceinline__
// A kernel has one or the other, once.
#define SHARED(Type, name) __shared__ __align__(16) Type name
#define SHARED_BY_LAUNCH(Type, name) \
    extern __shared__ __align__(1024) uint4 launch_shared[]; \
    Type& name = *reinterpret_cast<Type*>(launch_shared)

// From sm_90 a kernel of a graph may start while the one before it still runs (programmatic dependent launch). This
// waits for that one to finish, and lets the next start. Every thread calls it, and until then reads only matrices.
// No pointer may be `__restrict__`, since the compiler would then be free to move its loads above the wait.
DEVICE void await_inputs() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait; griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

DEVICE void prefetch(const void* address) {
    asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

// Gives the counter's value and adds one to it, or after `last` makes it zero. A thread sees all that was written
// before each earlier ticket was taken.
DEVICE unsigned take_ticket(unsigned* counter, unsigned last) {
    unsigned ticket;
    asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;" : "=r"(ticket) : "l"(counter), "r"(last) : "memory");
    return ticket;
}

DEVICE float from_half(half value) {
    float wide;
    asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(value));
    return wide;
}

// `low` goes to the lower address.
DEVICE unsigned round_pair(float low, float high) {
    unsigned pair;
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
}

DEVICE unsigned round_pair_bf16(float low, float high) {
    unsigned pair;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
}

// (a - b) * c on pairs of halves.
DEVICE unsigned offset_and_scale(unsigned a, unsigned b, unsigned c) {
    unsigned pair;
    asm("{ .reg .b32 gap; sub.rn.f16x2 gap, %1, %2; mul.rn.f16x2 %0, gap, %3; }" : "=r"(pair) : "r"(a), "r"(b), "r"(c));
    return pair;
}

// The range of a float, with the ten fraction bits of a half.
DEVICE unsigned round_tf32(float value) {
    unsigned bits;
    asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(value));
    return bits;
}

// For weights that are read once, and would only push the inputs out of the first cache. It is volatile so that
// it stays ahead of `await_inputs`.
DEVICE uint4 load_once(const uint4* from) {
    uint4 v;
    asm volatile("ld.global.nc.L1::no_allocate.v4.u32 {%0, %1, %2, %3}, [%4];"
        : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
        : "l"(from));
    return v;
}

// c (16 by 8) += a (16 by 16) times b (16 by 8). A register holds two halves that are neighbours along k:
// a = {(g, 2t), (g + 8, 2t), (g, 2t + 8), (g + 8, 2t + 8)}, b = {(2t, g), (2t + 8, g)},
// c = {(g, 2t), (g, 2t + 1), (g + 8, 2t), (g + 8, 2t + 1)}.
DEVICE void mma_half(float (&c)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {
    asm volatile("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

DEVICE void mma_bf16(float (&c)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {
    asm volatile("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

// The same with k of 8: a = {(g, t), (g + 8, t), (g, t + 4), (g + 8, t + 4)}, b = {(t, g), (t + 4, g)}.
DEVICE void mma_tf32(float (&c)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {
    asm volatile("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

DEVICE unsigned shared_address(const void* pointer) {
    return static_cast<unsigned>(__cvta_generic_to_shared(pointer));
}

// One access of 8 or 16 bytes to shared memory. Through these the stand-in counts it as one, too.
template <typename T>
DEVICE T load_whole(const T* from) {
    return *from;
}

template <typename T>
DEVICE void store_whole(T* to, const T& value) {
    *to = value;
}

// Four matrices of 8 by 8 halves. Lane 8 * m + r names row r of matrix m, and gets (g, 2t) and (g, 2t + 1) of each.
DEVICE void load_matrices(unsigned (&to)[4], const uint4* row) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
        : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
        : "r"(shared_address(row))
        : "memory");
}

// The same, but a lane gets (2t, g) and (2t + 1, g).
DEVICE void load_matrices_transposed(unsigned (&to)[4], const uint4* row) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
        : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
        : "r"(shared_address(row))
        : "memory");
}

// Starts a copy of 16 bytes from global to shared memory, or of zeros if the source `is_there` not.
DEVICE void copy_async(uint4* to, const void* from, bool is_there = true) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(to)), "l"(from), "r"(is_there ? 16 : 0) : "memory");
}

DEVICE void end_copy_group() {
    asm volatile("cp.async.commit_group;" ::: "memory");
}

// Waits until at most `OPEN` of this thread's groups are unfinished.
template <int OPEN>
DEVICE void await_copies() {
    asm volatile("cp.async.wait_group %0;" ::"n"(OPEN) : "memory");
}

#define HAS_WGMMA (__CUDA_ARCH__ == 900)
#if HAS_WGMMA

// `wgmma` sees what this thread has put in shared memory only after this, and then a barrier.
DEVICE void publish_shared() {
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

#define SUMS_1(n) "+f"(c[n][0]), "+f"(c[n][1]), "+f"(c[n][2]), "+f"(c[n][3])
#define SUMS_4(n) SUMS_1(n), SUMS_1(n + 1), SUMS_1(n + 2), SUMS_1(n + 3)
#define SUMS SUMS_4(0), SUMS_4(4), SUMS_4(8), SUMS_4(12)
#define WGMMA(type)                                                                                                  \
    asm volatile("wgmma.mma_async.sync.aligned.m64n128k16.f32." type "." type " {"                                   \
        "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, "                                     \
        "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31, "                           \
        "%32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, "                           \
        "%48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63}, "                          \
        "{%64, %65, %66, %67}, %68, 1, 1, 1, 0;"                                                                     \
        : SUMS : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b) : "memory")

// Comes between writing registers and a `wgmma` that reads them. Naming the sums keeps any write of them above it.
DEVICE void begin_products(float (&c)[16][4]) {
    asm volatile("wgmma.fence.sync.aligned;" : SUMS : : "memory");
}

// Four warps together start c (64 by 128) += a (64 by 16) times b (16 by 128). Each has 16 rows of `a` and of `c`, laid
// out as for sixteen `mma_half`. `b` describes a matrix in shared memory, which has a row for each column of `c`.
template <bool IS_BF16>
DEVICE void start_product(float (&c)[16][4], const unsigned (&a)[4], unsigned long long b) {
    if (IS_BF16) WGMMA("bf16");
    else WGMMA("f16");
}

DEVICE void end_product_group() {
    asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

// Waits until at most `OPEN` of the groups are unfinished. Naming the sums keeps any read of them below the wait.
template <int OPEN>
DEVICE void await_products(float (&c)[16][4]) {
    asm volatile("wgmma.wait_group.sync.aligned %64;" : SUMS : "n"(OPEN) : "memory");
}

#endif
#endif
