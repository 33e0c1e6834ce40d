// As much of cuBLAS as benches/cublas.py calls. It checks a product's operands, and computes nothing.

#include "standin.h"

#pragma GCC visibility push(default)
extern "C" {

int cublasCreate_v2(void** handle) { return *handle = handle, 0; }
int cublasSetStream_v2(void* handle, void* stream) { return !handle || !stream; }

// Only c = transposed a times b, in halves with sums in f32.
int cublasGemmEx(void* handle, int a_op, int b_op, int m, int n, int k, const float* alpha, const void* a, int a_type, int a_stride,
                 const void* b, int b_type, int b_stride, const float* beta, void* c, int c_type, int c_stride, int compute, int algorithm) {
    enum { INVALID_VALUE = 7, HALF = 2, COMPUTE_32F = 68 };
    const auto fits = [](const void* values, int type, int stride, int rows, size_t cols) { return type == HALF && stride == rows && standin::owner(values, 2 * rows * cols) >= 0; };
    const bool is_plain = handle && a_op == 1 && b_op == 0 && *alpha == 1 && *beta == 0 && compute == COMPUTE_32F && algorithm == -1;
    return is_plain && fits(a, a_type, a_stride, k, m) && fits(b, b_type, b_stride, k, n) && fits(c, c_type, c_stride, m, n) ? 0 : INVALID_VALUE;
}

}
#pragma GCC visibility pop
