"""`python -m keras_opt` prints which path each rule takes."""

import argparse
import sys

from keras_opt import kernel_report
from keras_opt._backend import kernels


def main() -> int:
    parser = argparse.ArgumentParser("python -m keras_opt", description="Prints the kernel report.")
    parser.add_argument(
        "--build",
        action="store_true",
        help="fail unless the kernels of KERAS_BACKEND are built and load",
    )
    must_load = parser.parse_args().build
    # Importing the package has built whatever was missing.
    print(kernel_report())
    return int(must_load and kernels.problem is not None)


if __name__ == "__main__":
    sys.exit(main())
