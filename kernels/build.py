"""Compiles the kernels into kernels/built, which the binary embeds. Needs no GPU and no CUDA toolkit.

    pip install -r kernels/requirements.txt
    python kernels/build.py            after changing a kernel
    python kernels/build.py --check    fails unless kernels/built is what the sources compile to

A kernel that spills registers, keeps an array in local memory, or whose wgmma cannot overlap fails either way.
"""

import ctypes
import re
import sys
from concurrent.futures import ProcessPoolExecutor
from importlib.metadata import distribution
from pathlib import Path

import zstandard

HERE = Path(__file__).parent
# The first also runs on sm_86 and sm_89. Generations after sm_90 compile the PTX.
TARGETS = {"sm_80.cubin": "sm_80", "sm_90.cubin": "sm_90a", "compute_80.ptx": "compute_80"}


def strings(texts: list[bytes]) -> ctypes.Array[ctypes.c_char_p]:
    return (ctypes.c_char_p * len(texts))(*texts)


def compile_for(architecture: str) -> tuple[bytes, str]:
    """The image, and the compiler's log."""
    folder = Path(str(distribution("nvidia-cuda-nvrtc-cu12").locate_file("nvidia/cuda_nvrtc/lib")))
    ctypes.CDLL(str(next(folder.glob("libnvrtc-builtins.so.*"))))
    nvrtc, program = ctypes.CDLL(str(folder / "libnvrtc.so.12")), ctypes.c_void_p()

    def result(kind: str) -> bytes:
        size = ctypes.c_size_t()
        getattr(nvrtc, f"nvrtcGet{kind}Size")(program, ctypes.byref(size))
        buffer = ctypes.create_string_buffer(size.value)
        getattr(nvrtc, f"nvrtcGet{kind}")(program, buffer)
        return buffer.raw

    files = sorted(HERE.glob("*.cu*"))
    texts, names = [file.read_text().encode() for file in files], [file.name.encode() for file in files]
    nvrtc.nvrtcCreateProgram(
        ctypes.byref(program), b'#include "all.cu"', b"kernels", len(files), strings(texts), strings(names)
    )
    options = [f"-arch={architecture}", "-std=c++17", "--ptxas-options=-v"]
    failed = nvrtc.nvrtcCompileProgram(program, len(options), strings([option.encode() for option in options]))
    log = result("ProgramLog").decode().rstrip("\0")
    if failed or "warning" in log or "Performance Loss" in log:
        raise SystemExit(f"{architecture}:\n{log}")
    if architecture.startswith("sm"):
        return result("CUBIN"), log
    ptx = result("PTX")
    if re.search(rb"ld\.global\.nc(?!\.L1::no_allocate)", ptx):
        raise SystemExit("the compiler takes a pointer's memory for constant, and may read it ahead of await_inputs")
    # A driver refuses PTX that is labelled newer than itself. The kernels use nothing that CUDA 12.0 lacks.
    return re.sub(rb"(?m)^\.version \S+", b".version 8.0", ptx), log


def check_registers(name: str, log: str) -> None:
    usage = r"properties for (\w+)\D+(\d+) bytes stack frame, (\d+) bytes spill stores.*?Used (\d+) registers"
    kernels = re.findall(usage, log, re.DOTALL)
    if not kernels or len(kernels) != log.count("Compiling entry function"):
        sys.exit(f"{name}: cannot read the compiler's report:\n{log}")
    for kernel, stack, spilled, _ in kernels:
        if int(stack) or int(spilled):
            sys.exit(f"{name}: {kernel} has {stack} bytes of stack, and spills {spilled}")
    print(f"{name}: no spills; registers:", ", ".join(f"{kernel} {count}" for kernel, _, _, count in sorted(kernels)))


def main() -> None:
    with ProcessPoolExecutor() as pool:
        for name, (image, log) in zip(TARGETS, pool.map(compile_for, TARGETS.values()), strict=True):
            if name.endswith("cubin"):
                check_registers(name, log)
            built = HERE / "built" / f"{name}.zst"
            if built.exists() and zstandard.decompress(built.read_bytes()) == image:
                continue
            if "--check" in sys.argv:
                sys.exit(f"{built} is not what the sources compile to; run kernels/build.py")
            built.parent.mkdir(exist_ok=True)
            built.write_bytes(zstandard.compress(image, 19))


if __name__ == "__main__":
    main()
