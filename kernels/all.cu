// Every kernel, as one module. `kernels/build.py` compiles it, and the binary embeds the result.

#include "ptx.cuh"

#include "common.cuh"

#include "rows.cu"
#include "gemm.cu"
#include "gemv.cu"
#include "experts.cu"
#include "cache.cu"
#include "flash.cu"
#include "split.cu"
#include "sampling.cu"
#include "conformer.cu"
#include "speech.cu"
#include "probes.cu"
