"""Runs a command on simulated GPUs: `python -m tests.simulator COMMAND...`. See README.md."""

import hashlib
import importlib.util
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).parent
ROOT = HERE.parents[1]
DRIVER = ["device.cpp", "cuda.cpp", "kernels.cpp", "links.cpp", "nccl.cpp"]


def installed(package):
    """Where it is, without the seconds that importing it takes."""
    spec = importlib.util.find_spec(package)
    if spec is None:
        sys.exit(f"{sys.executable} lacks torch's CUDA build. Run `make setup-simulated`.")
    return Path(spec.submodule_search_locations[0])


def unwritten(nvidia):
    """C for every entry point of CUDA and NCCL, to fail by name unless a real one replaces it."""
    libraries = [*nvidia.glob("*/lib/libcudart.so.*"), *nvidia.glob("*/lib/libnccl.so.*")]
    symbols = subprocess.check_output(["nm", "-D", "--defined-only", *libraries], text=True)
    names = set(re.findall(r" [TW] ((?:__cuda|cuda|nccl)[A-Z]\w*)", symbols))
    driver = next(nvidia.glob("cu*/include/cuda.h")).read_text()
    names |= set(re.findall(r"^CUresult CUDAAPI (cu\w+)", driver, re.MULTILINE))
    stub = '__attribute__((weak)) void {0}(void) {{ unwritten("{0}"); }}\n'
    return (
        "#include <stdio.h>\n#include <stdlib.h>\n"
        "static void unwritten(const char* name) {\n"
        '  dprintf(2, "simulator: %s is not written\\n", name); abort(); }\n'
    ) + "".join(map(stub.format, sorted(names)))


def compiled(folder, sources, flags):
    """Object files, named after all that goes into them, so that each is compiled once."""
    headers = [
        *HERE.glob("*.h"),
        *ROOT.glob("extension/core/*.h"),
        ROOT / "extension/cuda/kernels.h",
    ]
    shared = "".join([*flags, *(header.read_text() for header in sorted(headers))])
    for source in sources:
        digest = hashlib.sha256((shared + source.read_text()).encode()).hexdigest()[:12]
        target = folder / f"{source.stem}-{digest}.o"
        if not target.exists():
            build(target, "-c", "-fPIC", "-w", *flags, source)
        yield target


def linked(folder, name, objects, *flags):
    digest = hashlib.sha256(repr(objects).encode()).hexdigest()[:12]
    target = folder / f"{name}-{digest}.so"
    if not target.exists():
        build(target, "-shared", *objects, *flags)
    return target


def build(target, *arguments):
    partial = target.with_suffix(f".{os.getpid()}")
    if subprocess.run([os.environ.get("CXX", "g++"), *arguments, "-o", partial]).returncode:
        sys.exit(f"{target.name} could not be built.")
    partial.rename(target)


def headers_of_cuda(nvidia, nvcc):
    """The compiler's flags for the headers of the CUDA that torch was built with."""
    steps = subprocess.run([nvcc, "--dryrun", "-c", "any.cu"], capture_output=True, text=True)
    own = re.search(r'INCLUDES="(-I[^"]+)"', steps.stderr)[1]
    if (nvidia / "cu13").exists():
        return [own]
    # CUDA 12's own wheel lacks some. Triton has all but CCCL's.
    return [f"-I{installed('triton')}/backends/nvidia/include", f"{own}/cccl"]


def main():
    torch, nvidia, nvcc = installed("torch"), installed("nvidia"), shutil.which("nvcc")
    if len(sys.argv) < 2 or nvcc is None:
        sys.exit(
            __doc__ if nvcc else "The simulator needs CUDA 13's nvcc on PATH, for its headers."
        )
    folder = Path(sys.prefix, "simulator")
    folder.mkdir(exist_ok=True)
    cuda = headers_of_cuda(nvidia, nvcc)

    stubs = folder / "unwritten.c"
    if not stubs.exists():
        stubs.write_text(unwritten(nvidia))
    flags = ["-std=c++17", "-O2", *cuda, f"-I{nvidia}/nccl/include", f"-I{ROOT}/extension"]
    flags += ["-fno-strict-aliasing", "-ffp-contract=off"]  # As the extension's bodies need.
    objects = [*compiled(folder, [HERE / name for name in DRIVER], flags)]
    objects += compiled(folder, [stubs], ["-xc"])
    driver = linked(folder, "driver", objects, "-Wl,-soname,libcuda.so.1", "-pthread", "-ldl")

    flags = ["-std=c++20", "-O1", *cuda, f"-I{torch}/include"]
    objects = [*compiled(folder, [HERE / "operators.cpp"], flags)]
    libraries = [f"-L{torch}/lib", "-ltorch_cpu", "-lc10", "-lc10_cuda"]
    operators = linked(folder, "operators", objects, *libraries)

    settings = {"LD_PRELOAD": str(driver), "SIMULATOR_OPERATORS": str(operators)}
    os.execvpe(sys.argv[1], sys.argv[1:], os.environ | settings)


if __name__ == "__main__":
    main()
