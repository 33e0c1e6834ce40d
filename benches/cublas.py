"""Times cuBLAS in f16. Takes a GPU and a JSON list of [rows, inputs, outputs], and prints the seconds of each."""

import ctypes
import json
import random
import struct
import sys
import time
from ctypes import byref, c_float, c_size_t, c_void_p
from pathlib import Path

PLAIN, TRANSPOSED, HALF, SUMS_IN_F32, ANY_ALGORITHM = 0, 1, 2, 68, -1


def load(names: list[str]) -> ctypes.CDLL:
    for name in names:
        try:
            return ctypes.CDLL(name)
        except OSError:
            continue
    sys.exit(f"{names[0]} is not installed")


def check(status: int) -> None:
    if status:
        sys.exit(f"CUDA or cuBLAS failed with code {status}")


def main(ordinal: int, shapes: list[list[int]]) -> None:
    # The toolkit's, or that of NVIDIA's Python package, which PyTorch brings.
    packaged = [str(file) for folder in sys.path for file in Path(folder).glob("nvidia/*/lib/libcublas.so.*")]
    cublas = load(["libcublas.so.13", "libcublas.so.12", *packaged])
    cuda = load(["libcuda.so.1"])
    device, context, stream, handle = ctypes.c_int(), c_void_p(), c_void_p(), c_void_p()
    check(cuda.cuInit(0))
    check(cuda.cuDeviceGet(byref(device), ordinal))
    check(cuda.cuDevicePrimaryCtxRetain(byref(context), device))
    check(cuda.cuCtxSetCurrent(context))
    check(cuda.cuStreamCreateWithPriority(byref(stream), 1, 0))
    check(cublas.cublasCreate_v2(byref(handle)))
    check(cublas.cublasSetStream_v2(handle, stream))

    # A GPU multiplies zeros faster, since they take less power.
    noise = struct.pack("<4099e", *(random.uniform(-1, 1) for _ in range(4099)))
    size = 2 * max(max(rows * inputs, inputs * outputs, rows * outputs) for rows, inputs, outputs in shapes)
    pinned, x, weights, out = (c_void_p() for _ in range(4))
    check(cuda.cuMemHostAlloc(byref(pinned), c_size_t(size), 0))
    ctypes.memmove(pinned, noise * (size // len(noise) + 1), size)
    for buffer in [x, weights, out]:
        check(cuda.cuMemAlloc_v2(byref(buffer), c_size_t(size)))
        check(cuda.cuMemcpyHtoDAsync_v2(buffer, pinned, c_size_t(size), stream))

    def seconds(calls: int, rows: int, inputs: int, outputs: int) -> float:
        # Its matrices are by column, so the weights come first.
        operands = [byref(c_float(1)), weights, HALF, inputs, x, HALF, inputs, byref(c_float(0)), out, HALF, outputs]
        arguments = [handle, TRANSPOSED, PLAIN, outputs, rows, inputs, *operands, SUMS_IN_F32, ANY_ALGORITHM]
        start = time.perf_counter()
        for _ in range(calls):
            check(cublas.cublasGemmEx(*arguments))
        check(cuda.cuStreamSynchronize(stream))
        return (time.perf_counter() - start) / calls

    def best(shape: list[int]) -> float:
        """As `doctor` times: the best of three runs, each of as many calls as fill a tenth of a second."""
        once = min(seconds(1, *shape) for _ in range(2))
        return min(seconds(min(max(int(0.1 / once), 1), 2000), *shape) for _ in range(3))

    print(json.dumps([best(shape) for shape in shapes]))


if __name__ == "__main__":
    main(int(sys.argv[1]), json.loads(sys.argv[2]))
