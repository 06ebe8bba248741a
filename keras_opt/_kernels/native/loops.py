"""Generates the inner loop of a trace as C++, compiles it, and registers it with the core.

Only the arithmetic is generated. The rest is in cpu_loop.h or cpu_row.h in custom_ops/core. The
core looks a loop up by its program, and interprets any program that has no compiled loop.
"""

import ctypes
import os
import warnings
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from keras_opt._build import compiler, loader
from keras_opt._kernels.native.encoding import encoded_elements, encoded_rows
from keras_opt._kernels.native.printing import statements
from keras_opt._kernels.native.row_printing import row_statements
from keras_opt._kernels.update import Formula, Update
from keras_opt._trace.row_trace import RowProgram
from keras_opt._trace.trace import Layout, Program, Trace

_SOURCE = """\
#include "cpu_loop.h"

namespace ko::cpu {{

struct Formula {{
  using T = {type};
  static constexpr int kSlots = {slots}, kInputs = {inputs}, kValues = {values};
  static constexpr int kGiven = {precomputed}, kOutputs = {outputs};
  static constexpr bool kIsSum = {is_sum};
  static constexpr unsigned kSmallSlots = {small_slots};

  static KO_INLINE void run(T* x, T* results) {{
{body}
  }}
}};

KO_EXPORT void ko_loop(const Block<Formula::T>& block) {{ run_loop<Formula>(block); }}

}}  // namespace ko::cpu
"""

_ROW_SOURCE = """\
#include "cpu_row.h"

namespace ko::cpu {{

using T = {type};

KO_EXPORT void ko_loop(const Row<T>& given, const double* numbers) {{
  const Row<T> row = given;
{body}
}}

}}  // namespace ko::cpu
"""


class Loop(NamedTuple):
    """Everything that a compiled loop's machine code depends on."""

    code: tuple[Layout, Program] | RowProgram
    is_float64: bool = False
    small_slots: int = 0  # bit k is set if slot k is stored in 16 or 8 bits


_tried: set[Loop] = set()
# Why some loops are interpreted, if any are.
problem: str | None = None


def needed_by(updates: Sequence[Update]) -> set[Loop]:
    storages = {
        (update, p.dtype == "float64", sum(slot.is_small << k for k, slot in enumerate(p.slots)))
        for update in updates
        for p in update.parameters
    }
    return {
        loop
        for update, is_float64, small_slots in storages
        for loop in of_formula(update.formula, is_float64, small_slots)
    }


def of_formula(formula: Formula, is_float64: bool = False, small_slots: int = 0) -> list[Loop]:
    if not isinstance(formula, Trace):
        return [Loop(rows, is_float64) for rows in formula.phases if rows]
    loop = Loop((formula.layout, formula.elements), is_float64, small_slots)
    return [loop] if _is_worth_a_loop(formula) else []


def _is_worth_a_loop(trace: Trace) -> bool:
    return bool(trace.elements.instructions or trace.is_sum or trace.precomputed_tensors)


def load(loops: set[Loop]) -> None:
    """Loads each loop from the cache or compiles it. If that fails, the core interprets it."""
    if new := loops - _tried:
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            failures = [failure for failure in pool.map(_load, new) if failure]
        _tried.update(new)
        if failures:
            _tell(failures[0])


def _load(loop: Loop) -> Exception | None:
    library = compiler.loop_library(source(loop), loader.instruction_set())
    try:
        function = loader.load(library, lambda path: ctypes.CDLL(str(path)).ko_loop)
    except (compiler.BuildError, OSError) as error:  # OSError covers a full disk
        return error
    code = (
        encoded_rows(loop.code)
        if isinstance(loop.code, RowProgram)
        else encoded_elements(*loop.code)
    )
    loader.core().ko_register_loop(
        (ctypes.c_double * len(code))(*code), len(code), loop.is_float64, loop.small_slots, function
    )
    return None


def _tell(failure: Exception) -> None:
    global problem
    # A wheel must work without a compiler, so warn only if a compiler exists and fails.
    if problem is None and not isinstance(failure, compiler.NoCompiler):
        warnings.warn(
            f"keras_opt cannot compile a rule's loop: {failure}. Its kernel interprets the rule "
            "instead, which gives the same numbers somewhat more slowly.",
            RuntimeWarning,
            stacklevel=2,
        )
    problem = str(failure)


def status() -> str:
    """How the core runs traces in this process."""
    try:
        compiler.compiler()
    except compiler.BuildError as error:
        return f"interpreted, unless the cache holds their loops ({error})"
    return f"some are interpreted ({problem})" if problem else "compiled on first use"


def source(loop: Loop) -> str:
    dtype = "double" if loop.is_float64 else "float"
    if isinstance(loop.code, RowProgram):
        body = "\n".join(f"  {line}" for line in row_statements(loop.code))
        return _ROW_SOURCE.format(type=dtype, body=body)
    layout, program = loop.code
    return _SOURCE.format(
        type=dtype,
        slots=layout.slots,
        precomputed=layout.precomputed_tensors,
        is_sum=int(layout.is_sum),
        outputs=len(program.outputs),
        inputs=program.input_count,
        values=program.input_count + len(program.instructions),
        small_slots=loop.small_slots,
        body="\n".join(f"    {line}" for line in statements(program)),
    )
