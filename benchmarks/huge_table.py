"""Update both ends of a table with more than 2^31 elements, which 32-bit offsets cannot reach.

    KERAS_BACKEND=torch python -m benchmarks.huge_table

Prints, as JSON, how far the first and the last element moved. The table takes 4.3 GB, which is
why this check is not among the tests.
"""

import json

import keras
import numpy as np

import keras_opt as ko

WIDTH = 1024
ROWS = 2**31 // WIDTH + 8


def main() -> None:
    table = keras.Variable("ones", shape=(ROWS, WIDTH), dtype="bfloat16")
    ends = keras.ops.convert_to_tensor(np.array([0, ROWS - 1], "int32"))
    gradient = ko.SparseRows(ends, keras.ops.ones((2, WIDTH), "bfloat16"))
    ko.RowwiseAdagrad(0.25, stochastic_rounding=False).apply([gradient], [table])
    first, last = (keras.ops.cast(table[row], "float32") for row in (0, ROWS - 1))
    print(json.dumps({"first": 1 - float(first[0]), "last": 1 - float(last[-1])}))


if __name__ == "__main__":
    main()
