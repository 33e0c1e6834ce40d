"""Builds the stand-in driver of tests/cuda. As a script, runs one of its planted bugs."""

import ctypes
import hashlib
import os
import re
import subprocess
import sys
from pathlib import Path

import zstandard

ROOT = Path(__file__).parents[2]
SOURCES = ROOT / "tests/cuda"
IS_REAL = os.environ.get("ANTIPHON_TEST_DRIVER") == "real"
HOOKS = ["-fsanitize=thread", "--param=tsan-instrument-func-entry-exit=0"]
UNDEFINED = ["-fsanitize=alignment,bounds,signed-integer-overflow", "-fno-sanitize-recover"]
# For each build: the flags of the kernels, and of everything else.
BUILDS = {
    "plain": (["-O2"], []),
    "bounds": (["-O1", *HOOKS, *UNDEFINED], ["-DBOUNDS", "-lubsan"]),
    "race": (["-O1", *HOOKS], ["-DRACE"]),
}


def kernels():
    """Each kernel of the embedded PTX, with the most threads that it takes."""
    ptx = zstandard.decompress((ROOT / "kernels/built/compute_80.ptx.zst").read_bytes()).decode()
    return dict(re.findall(r"\.entry (\w+)\([^)]*\)\s*\.maxntid (\d+)", ptx))


def build(name):
    """Gives the folder that holds its libcuda.so."""
    planted = re.findall(r"^(?:PLANTED|HASTY)\((\w+)\)", (SOURCES / "planted.cu").read_text(), re.MULTILINE)
    entries = kernels() | dict.fromkeys(planted, 64)
    unit = "".join(f'#include "{file}"\n' for file in ["twins.h", "all.cu", "planted.cu"])
    unit += "".join(
        f'static bool has_{kernel} = enrol("{kernel}", {kernel}, {most});\n' for kernel, most in entries.items()
    )
    inputs = [Path(__file__), *sorted(SOURCES.iterdir()), *sorted((ROOT / "kernels").glob("*.cu*"))]
    digest = hashlib.sha256(unit.encode() + b"".join(file.read_bytes() for file in inputs)).hexdigest()
    folder = ROOT / "target/standin" / name
    if not (folder / digest).exists():
        folder.mkdir(parents=True, exist_ok=True)
        for stale in folder.iterdir():
            stale.unlink()
        compiler = "g++ -std=c++17 -fPIC -fvisibility=hidden -fno-strict-aliasing -mavx2 -mfma -mf16c".split()
        compiler += ["-Wall", "-Werror", "-Wno-unknown-pragmas", f"-I{SOURCES}", f"-I{ROOT / 'kernels'}"]
        for_kernels, for_rest = BUILDS[name]
        subprocess.run(
            [*compiler, *for_kernels, "-c", "-xc++", "-", "-o", folder / "kernels.o"], input=unit.encode(), check=True
        )
        rest = [*SOURCES.glob("*.cpp"), folder / "kernels.o", *for_rest]
        subprocess.run(
            [*compiler, "-O3", "-shared", "-Wl,--no-undefined", *rest, "-o", folder / "libcuda.so"], check=True
        )
        (folder / digest).touch()
    return folder


def environment(name="plain", **settings):
    """For a process that is to find this build as its driver."""
    return (
        os.environ
        | {"LD_LIBRARY_PATH": str(build(name))}
        | {f"STANDIN_{key.upper()}": str(value) for key, value in settings.items()}
    )


def driver(name="plain", **settings):
    """The same, or with ANTIPHON_TEST_DRIVER=real the machine's own."""
    return dict(os.environ) if IS_REAL else environment(name, **settings)


def unit_tests(module, environment):
    """Runs a module's unit tests, with those that need a driver, and gives their number."""
    command = f"cargo test --release --locked --lib -- --include-ignored --nocapture --test-threads 1 {module}".split()
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, env=environment)
    assert result.returncode == 0, result.stdout + result.stderr
    print(result.stdout)
    return int(re.search(r"test result: ok. (\d+) passed", result.stdout)[1])


def run_planted(kernel):
    """Prints the values that it leaves, unless it faults."""
    driver = ctypes.CDLL("libcuda.so")
    context, module, function, stream, values, pinned = (ctypes.c_void_p() for _ in range(6))
    size, new = ctypes.c_size_t(512), ctypes.byref
    driver.cuDevicePrimaryCtxRetain(new(context), 0)
    driver.cuCtxSetCurrent(context)
    driver.cuModuleLoadData(new(module), kernel.encode())
    assert driver.cuModuleGetFunction(new(function), module, kernel.encode()) == 0
    driver.cuStreamCreateWithPriority(new(stream), 0, 0)
    driver.cuMemAlloc_v2(new(values), size)
    driver.cuMemHostAlloc(new(pinned), ctypes.c_size_t(4096), 0)
    floats = (ctypes.c_float * 128).from_address(pinned.value)
    floats[:] = range(128)
    driver.cuMemcpyHtoDAsync_v2(values, pinned, size, stream)
    driver.cuLaunchKernel(function, 2, 1, 1, 64, 1, 1, 0, stream, (ctypes.c_void_p * 1)(ctypes.addressof(values)), None)
    driver.cuMemcpyDtoHAsync_v2(pinned, values, size, stream)
    if driver.cuStreamSynchronize(stream):
        sys.exit(1)
    print(*floats)


if __name__ == "__main__":
    run_planted(sys.argv[1])
