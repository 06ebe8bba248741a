"""Pairs this machine's GPUs with an NVRTC that can compile for them."""

import collections
import functools
from collections.abc import Callable

from keras_opt._backend.paths import Path
from keras_opt._build import compiler, driver, nvrtc
from keras_opt._build.compiler import BuildError


@functools.cache
def served() -> dict[nvrtc.Compiler, list[driver.Gpu]]:
    """The usable GPUs, grouped by compiler. Raises BuildError if there are none.

    A GPU that no compiler supports, such as an old display card, is left out.
    """
    found = collections.defaultdict(list)
    failure = BuildError("NVIDIA's driver lists no GPU. Check CUDA_VISIBLE_DEVICES")
    for gpu in driver.gpus():
        try:
            found[nvrtc.compiler_for(gpu.architecture, driver.version())].append(gpu)
        except BuildError as error:
            failure = error
    if not found:
        raise failure
    return dict(found)


def _identity() -> object:
    """All that the native path's results depend on, besides the package and the framework."""
    compilers = [(str(each.nvrtc), each.target, gpus) for each, gpus in served().items()]
    return driver.version(), compilers, nvrtc.sources_digest(), compiler.CORE.file_name


def report() -> str:
    """Describes the NVRTC, driver and GPUs that were found, and how to fix what is missing."""

    def answer(describe: Callable[[], str]) -> str:
        try:
            return describe()
        except BuildError as error:
            return str(error)

    def versions() -> str:
        return ", ".join(
            "{}.{} ({})".format(*each.version, each.path) for each in nvrtc.installed()
        )

    def kernels_for(gpu: driver.Gpu) -> str:
        chosen = nvrtc.compiler_for(gpu.architecture, driver.version())
        return f"{chosen.nvrtc} compiles for {chosen.target}"

    lines = [f"NVRTC: {answer(versions)}"]
    try:
        lines.append("Driver: supports CUDA {}.{}".format(*driver.version()))
    except BuildError as error:
        return "\n".join([*lines, f"Driver: {error}", "GPU: none found"])
    try:
        gpus = [
            f"GPU {x.device}: {x}; {answer(functools.partial(kernels_for, x))}"
            for x in driver.gpus()
        ]
    except BuildError as error:
        gpus = [f"GPU: none found; {error}"]
    return "\n".join([*lines, *(gpus or ["GPU: none found"])])


def path(name: str, framework: str, open_binding: Callable[[], object] | None = None) -> Path:
    """The native path on CUDA. `framework` is the framework's version."""
    return Path(
        name,
        open_binding,
        needs_check=True,
        on_cuda=True,
        identity=lambda: (framework, _identity()),
    )
