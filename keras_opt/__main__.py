"""`python -m keras_opt` prints which path each rule takes. `--build` prepares the kernels."""

import argparse
import contextlib
import re
import sys
from pathlib import Path

from keras_opt import kernel_report
from keras_opt._backend import gpus, native
from keras_opt._build import compiler, loader, nvrtc
from keras_opt._build.compiler import BuildError
from keras_opt._kernels.native import cuda, loops
from keras_opt._kernels.selection import selector
from keras_opt._tools import built_in


def build(architectures: list[int]) -> None:
    """Builds all that a later process needs to run fused without a compiler, or raises."""
    compilers = _gpu_compilers(architectures)
    if selector.mode == "reference":
        raise BuildError("KERAS_OPT_KERNELS=reference switches the kernels off. Unset it")
    if selector.problem:  # importing the package has tried the core and the binding
        raise BuildError(selector.problem)
    _check_kept(loader.opened)
    native.build_ahead()
    loops.load(built_in.default_loops())
    if loops.problem:
        print(f"Left out: the rules' loops, which the core can also interpret: {loops.problem}.")
    modules, paths = built_in.default_modules(), list(loader.opened)
    for each in compilers:
        cuda.images(modules, each)
        paths += sorted(compiler.cache_folder() / each.file_name(m.kind, m.source) for m in modules)
    _check_kept(paths)
    for path in paths:
        print(f"Ready: {path}")


def _gpu_compilers(architectures: list[int]) -> list[nvrtc.Compiler]:
    if architectures:
        return [nvrtc.compiler_for(each) for each in architectures]
    with contextlib.suppress(BuildError):  # the report says why
        return list(gpus.served())
    print("Left out: the GPU kernels. To build them with no GPU, name its kind with --gpu.")
    return []


def _check_kept(paths: list[Path]) -> None:
    """Without a cache to write to, a library is built for one process and then deleted."""
    cached = [path for path in paths if path.parent != compiler.PREBUILT]
    if any(compiler.cached_content(path) is None for path in cached):
        raise BuildError(
            f"{compiler.cache_folder()} is not writable, or other users can write to it. Point "
            "KERAS_OPT_CACHE at a folder that only you can write to"
        )


def _architectures(text: str) -> list[int]:
    names = [name.strip() for name in text.split(",")]
    if not all(re.fullmatch(r"sm_\d+", name) for name in names):
        raise argparse.ArgumentTypeError(f"must be a list such as sm_75,sm_90. Received: {text!r}")
    return sorted({int(name.removeprefix("sm_")) for name in names})


def main() -> None:
    parser = argparse.ArgumentParser("python -m keras_opt", description="Prints the kernel report.")
    parser.add_argument(
        "--build",
        action="store_true",
        help="first build all that KERAS_BACKEND would compile on first use, or fail",
    )
    parser.add_argument(
        "--gpu",
        type=_architectures,
        action="extend",
        default=[],
        metavar="sm_75,sm_90",
        help="with --build: compile for these kinds of GPU, and not for this machine's",
    )
    options = parser.parse_args()
    if options.gpu and not options.build:
        parser.error("--gpu says what --build compiles for. Add --build")
    if options.build:
        try:
            build(options.gpu)
        except BuildError as error:
            sys.exit(f"keras_opt cannot build its kernels: {error}.")
    print(kernel_report())
    print(f"\nOnly a GPU needs the following.\n{gpus.report()}")


if __name__ == "__main__":
    main()
