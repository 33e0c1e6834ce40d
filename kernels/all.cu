// Every kernel, as one module. `kernels/build.py` compiles it, and the binary embeds the result.

#include "ptx.cuh"

#include "common.cuh"
#include "product.cuh"
#include "attention.cuh"

#include "rows.cu"
#include "gemv.cu"
#include "gemm.cu"
#include "wgmma.cu"
#include "experts.cu"
#include "cache.cu"
#include "flash.cu"
#include "decode.cu"
#include "sampling.cu"
#include "conformer.cu"
#include "scan.cu"
#include "speech.cu"
#include "probes.cu"
