"""Builds the CUDA library into the cache, and fails on any warning or register spill."""

import dataclasses
import sys

from keras_opt._backend import compiler

STRICT = (
    "--Werror=all-warnings",
    "-Xcompiler=-Wall,-Wextra,-Werror",
    "-Xptxas=--warn-on-spills,--warn-on-local-memory-usage,--warning-as-error",
)


def main() -> None:
    # These flags change no code, so they go where they leave the library's name alone.
    library = dataclasses.replace(compiler.cuda_library(), include_flags=STRICT)
    compiler.cache_folder().mkdir(parents=True, exist_ok=True)
    try:
        path = compiler.build(library, compiler.cache_folder(), compiler.nvcc())
    except compiler.BuildError as error:
        sys.exit(str(error))
    print(f"{path.name}: no warning, spill or local memory on sm_80 and sm_90.")


if __name__ == "__main__":
    main()
