"""Compiles the CUDA kernels that updates need, loads them, and registers them with the core."""

import ctypes
import functools
import os
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor

from keras_opt._backend import gpus
from keras_opt._backend.sparse_rows import Rows
from keras_opt._build import driver, loader
from keras_opt._build.nvrtc import Compiler
from keras_opt._kernels.native.cuda_source import COMMON, Formats, Module, module_for
from keras_opt._kernels.scalars import dtype_of
from keras_opt._kernels.update import NO_RULE, Formula, Gradient, Update

_loaded: set[Module] = set()


def needed_by(updates: Sequence[Update]) -> set[Module]:
    """The modules that `updates` need, assuming that each gradient has its variable's dtype."""
    needed = {(each.formula, Formats.of(p)) for each in updates for p in each.parameters}
    # The wrappers and the masters may also get a pass of their own.
    wrapped = (p for each in updates if each.wrappers or each.masters for p in each.parameters)
    needed |= {(NO_RULE, Formats.of(parameter.without_slots())) for parameter in wrapped}
    return {module_for(*each) for each in needed}


def load_for_other_types(update: Update, gradients: Sequence[Gradient]) -> None:
    """Loads more kernels if a gradient's dtype differs from its variable's.

    A kernel is compiled for one gradient dtype, and the actual dtype is known only in the step.
    """
    pairs = ((p, gradients[p.index]) for p in update.parameters)
    given = [(p, g.values if isinstance(g, Rows) else g) for p, g in pairs if g is not None]
    one_of_each = {(p.dtype, g.dtype): g for p, g in given}
    if any(dtype_of(g) != dtype for (dtype, _), g in one_of_each.items()):
        for formats in {Formats.of(p, dtype_of(g)) for p, g in given}:
            _load_one(update.formula, formats)


def images(modules: Iterable[Module], compiler: Compiler) -> list[bytes]:
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return list(pool.map(lambda module: compiler.image(module.kind, module.source), modules))


def load(modules: set[Module]) -> None:
    """Compiles and loads `modules` on every supported GPU. Raises BuildError on failure."""
    if not (new := list({COMMON, *modules} - _loaded)):
        return
    for compiler, devices in gpus.served().items():
        for module, image in zip(new, images(new, compiler), strict=True):
            _register(module, driver.load(image, module.kernels), devices)
    _loaded.update(new)


@functools.lru_cache
def _load_one(formula: Formula, formats: Formats) -> None:
    load({module_for(formula, formats)})


def _register(module: Module, kernels: list[ctypes.c_void_p], gpus: list[driver.Gpu]) -> None:
    count = len(module.numbers)
    variant = module.rule.encode(), (ctypes.c_double * count)(*module.numbers), count
    for gpu in gpus:
        driver.copy_to(gpu, kernels)
        for name, kernel in zip(module.kernels, kernels, strict=True):
            loader.core().ko_register_kernel(gpu.device, name.encode(), *variant, kernel)
