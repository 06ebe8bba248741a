"""Speed and memory of keras_opt beside its peers. `python -m benchmarks.run` runs them all."""

import os

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
