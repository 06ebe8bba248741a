"""Choosing, building and loading the kernels. Each case needs a process of its own."""

import json
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest

import keras_opt as ko
from keras_opt._build import compiler
from tests.support import BACKEND, PATH, ROOT

pytestmark = pytest.mark.slow

ONE_STEP = """
import json, sys, warnings
import keras
before = set(sys.modules)
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    import keras_opt as ko
    w, optimizer = keras.Variable([1.0, 2.0]), ko.FusedAdam(0.25)
    for _ in range(2):
        optimizer.apply([keras.ops.convert_to_tensor([3.0, -3.0])], [w])
print(json.dumps({
    "w": w.numpy().tolist(),
    "report": ko.kernel_report(),
    "warnings": [str(w.message) for w in caught if "keras_opt" in str(w.message)],
    "frameworks": sorted({"jax", "torch", "tensorflow"} & (set(sys.modules) - before)),
    "home": ko.__file__,
}))
"""


def start(*arguments, cwd=ROOT, **settings):
    """JAX starts fastest, and the loader is the same for all."""
    environment = {**os.environ, "KERAS_BACKEND": "jax", **{k: str(v) for k, v in settings.items()}}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    command = [sys.executable, *(arguments or ("-c", ONE_STEP))]
    return subprocess.Popen(command, env=environment, cwd=cwd, **pipes)


def outcome(process):
    output, errors = process.communicate()
    assert process.returncode == 0, errors
    result = json.loads(output)
    np.testing.assert_allclose(result["w"], [0.5, 2.5], rtol=1e-5)
    return result


def failure(process):
    errors = process.communicate()[1]
    assert process.returncode != 0
    return errors.splitlines()[-1]


def copy_built(library, folder):
    folder.mkdir(parents=True, exist_ok=True)
    built = next(compiler.candidates(library))
    shutil.copy(compiler.seal_beside(built), folder)
    return Path(shutil.copy(built, folder))


@pytest.fixture
def cache(tmp_path):
    """Holds the core, which is slow to build, but not the binding."""
    return copy_built(compiler.CORE, tmp_path / "a cache with spaces").parent


def test_the_report_names_the_path_of_every_rule():
    path = "fused (" if PATH == "fused" else "keras.ops (KERAS_OPT_KERNELS=reference)"
    for rule in ("FusedAdam", "LazyAdam", "RowwiseAdagrad", "EMAInPlaceRowwiseAdagrad"):
        assert f"\n{rule}: {path}" in ko.kernel_report()


@pytest.mark.only(path="fused")
def test_importing_loads_no_other_framework_and_warns_of_nothing():
    result = outcome(start(KERAS_BACKEND=BACKEND, KERAS_OPT_KERNELS="auto"))
    assert result["frameworks"] == result["warnings"] == []
    assert "FusedAdam: fused" in result["report"]


@pytest.mark.once
def test_the_module_prints_the_report():
    output = start("-m", "keras_opt").communicate()[0]
    assert "FusedAdam: fused (JAX FFI call" in output


@pytest.mark.once
def test_a_misspelt_choice_lists_the_choices():
    error = failure(start(KERAS_OPT_KERNELS="fast"))
    assert error.startswith("ValueError")
    assert "'auto', 'fused', 'reference'" in error


@pytest.mark.once
@pytest.mark.parametrize("broken", ["no-such-compiler", "false"])
def test_without_a_working_compiler_it_warns_once_and_gives_the_same_numbers(broken, tmp_path):
    result = outcome(start(KERAS_OPT_KERNELS="auto", KERAS_OPT_CACHE=tmp_path, CXX=broken))
    (warning,) = result["warnings"]
    assert broken in warning
    assert "CXX" in warning
    assert "FusedAdam: keras.ops" in result["report"]


@pytest.mark.once
def test_without_a_compiler_the_fused_setting_is_an_error(tmp_path):
    error = failure(start(KERAS_OPT_CACHE=tmp_path, CXX="no-such-compiler"))
    assert "KERAS_OPT_KERNELS=fused" in error
    assert "no-such-compiler" in error


@pytest.mark.once
def test_two_processes_can_build_at_once(cache):
    for process in [start(KERAS_OPT_CACHE=cache) for _ in range(2)]:
        assert "FusedAdam: fused" in outcome(process)["report"]
    kinds = sorted(path.name.split("-")[0] for path in cache.iterdir())
    assert kinds == sorted(2 * ["core", "jax", "loop"])  # each with its hash


@pytest.mark.once
@pytest.mark.parametrize("rest", [b"", b"\0"], ids=["cut short", "zeroed"])
def test_half_written_and_stale_files_in_the_cache_are_built_anew(cache, rest):
    binding = copy_built(compiler.jax_binding(), cache)
    whole = binding.read_bytes()
    binding.write_bytes(damaged := whole[: len(whole) // 2] + rest * (len(whole) // 2))
    (cache / "jax-0000000000000000.so").write_bytes(b"of an older release")
    (cache / "building-interrupted").mkdir()
    assert "FusedAdam: fused" in outcome(start(KERAS_OPT_CACHE=cache))["report"]
    assert binding.read_bytes() != damaged


@pytest.mark.once
def test_a_wheel_built_with_no_compiler_works_read_only_in_a_path_with_spaces(tmp_path):
    build = ("-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path)
    process = start(*build, CXX="no-such-compiler")
    errors = process.communicate()[1]
    assert process.returncode == 0, errors
    site = tmp_path / "site packages"
    zipfile.ZipFile(next(tmp_path.glob("*-any.whl"))).extractall(site)
    copy_built(compiler.CORE, site / "keras_opt" / compiler.PREBUILT.name)
    files = set(site.rglob("*"))
    # No folder can be made under a file, not even by root.
    settings = {"KERAS_OPT_CACHE": Path(os.devnull, "cache"), "PYTHONDONTWRITEBYTECODE": 1}
    result = outcome(start(cwd=site, **settings))
    assert Path(result["home"]).is_relative_to(site)
    assert "FusedAdam: fused" in result["report"]
    assert set(site.rglob("*")) == files


@pytest.mark.once
def test_a_backend_that_is_not_installed_is_explained():
    script = "import sys; sys.modules['jax'] = None; import keras_opt"
    assert "or set KERAS_BACKEND" in start("-c", script).communicate()[1]
