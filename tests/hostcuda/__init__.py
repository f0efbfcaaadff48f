"""The real CuPy with no GPU: a stub of CUDA's driver, under which NVRTC's PTX runs on the host.

    python -m tests.hostcuda python -m gpuconv check --device cuda

A process has to start over the stub, so this package only makes the environment for one. `site/sitecustomize.py`
does the rest inside it. docs/testing.md says what a run proves.
"""

import hashlib
import os
import platform
import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).resolve().parent
SUPPORTED = sys.platform == "linux" and platform.machine() == "x86_64"
ACTIVE = "HOSTCUDA_STUB" in os.environ
"""Whether this process runs over the stub."""


def environment(**variables):
    """The environment for a subprocess whose CuPy is to run over the stub: this one's, with `variables` added.

    What is compiled is kept in $HOSTCUDA_CACHE, or else in the checkout's build/hostcuda.
    """
    if not SUPPORTED:
        raise RuntimeError(f"this is {sys.platform} on {platform.machine()}; the stub of CUDA needs linux on x86_64")
    given = os.environ | {name: str(value) for name, value in variables.items()}
    cache = Path(given.get("HOSTCUDA_CACHE") or HERE.parents[1] / "build/hostcuda").resolve()
    stub = _stub(cache)

    def ahead(name, folder):
        return {name: os.pathsep.join(filter(None, [str(folder), given.get(name)]))}

    return {
        **given,
        **ahead("LD_LIBRARY_PATH", stub.parent),
        **ahead("PYTHONPATH", HERE / "site"),
        "HOSTCUDA_CACHE": str(cache),
        "HOSTCUDA_STUB": str(stub),
        # A cubin from any other cache would have no PTX beside it.
        "CUPY_CACHE_DIR": str(cache / "cupy"),
        "GPUCONV_CACHE_DIR": str(variables.get("GPUCONV_CACHE_DIR", cache / "gpuconv")),
        "CUDA_CACHE_DISABLE": "1",
        # CUB and cuTENSOR come as machine code.
        "CUPY_ACCELERATORS": "",
    }


def compile_once(library, command, source=None):
    """Run a compiler to make a shared library, unless that exists. Processes may do so at the same time."""
    if not library.exists():
        library.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=library.parent) as folder:
            output = Path(folder, library.name)
            subprocess.run([*command, "-shared", "-fPIC", "-I", HERE, "-o", output], input=source, check=True)
            output.replace(library)
    return library


def _stub(cache):
    sources = b"".join(path.read_bytes() for path in sorted([*HERE.glob("*.h"), *HERE.glob("*.cpp")]))
    library = cache / hashlib.sha256(sources).hexdigest()[:16] / "libcuda.so.1"
    return compile_once(library, ["g++", "-std=c++17", "-O1", "-Wl,-soname,libcuda.so.1", HERE / "stub.cpp"])
