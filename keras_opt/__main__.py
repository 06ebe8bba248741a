"""`python -m keras_opt` prints which path each rule takes. `--build` prepares the kernels."""

import argparse
import sys

from keras_opt import _built_in, kernel_report
from keras_opt._backend import compiler, loader, native
from keras_opt._kernels import loops
from keras_opt._kernels.selection import selector


def build() -> None:
    """Builds all that a later process needs to run fused without a compiler, or raises."""
    cuda = compiler.cuda_choice()
    if selector.mode == "reference":
        raise compiler.BuildError("KERAS_OPT_KERNELS=reference switches the kernels off. Unset it")
    if selector.problem:  # importing the package has tried the core and the binding
        raise compiler.BuildError(selector.problem)
    _check_kept()
    native.build_ahead()
    loops.load(_built_in.default_loops())
    if loops.problem:
        print(f"Left out: the rules' loops, which the core can also interpret: {loops.problem}.")
    if cuda is not False:
        try:
            loader.load_cuda_core()
        except compiler.BuildError as error:
            if cuda or compiler.has_nvcc():
                raise compiler.BuildError(f"{error}, or set KERAS_OPT_BUILD_CUDA=0") from error
            print(f"Left out: the CUDA library, which only a GPU needs: {error}.")
    _check_kept()
    for path in loader.opened:
        print(f"Ready: {path}")


def _check_kept() -> None:
    """Without a cache to write to, a library is built for one process and then deleted."""
    if not all(path.exists() for path in loader.opened):
        raise compiler.BuildError(
            f"{compiler.cache_folder()} is not writable. Point KERAS_OPT_CACHE at a folder that is"
        )


def main() -> None:
    parser = argparse.ArgumentParser("python -m keras_opt", description="Prints the kernel report.")
    parser.add_argument(
        "--build",
        action="store_true",
        help="first build all that KERAS_BACKEND would compile on first use, or fail",
    )
    if parser.parse_args().build:
        try:
            build()
        except compiler.BuildError as error:
            sys.exit(f"keras_opt cannot build its kernels: {error}.")
    print(kernel_report())


if __name__ == "__main__":
    main()
