"""`python -m keras_opt --build` and the wheel's hook. `check.py` tries both from nothing."""

import dataclasses
import os
import re
import shutil
import subprocess
import sys

import pytest

from keras_opt import __main__ as command_line
from keras_opt._build import compiler, loader, nvrtc
from keras_opt._kernels.native import loops
from keras_opt._kernels.selection import selector
from tests.install.check import NO_COMPILER, ROOT, TRAIN, ready

once = pytest.mark.once


def python(*arguments, **settings):
    environment = {**os.environ, **{name: str(value) for name, value in settings.items()}}
    command = [sys.executable, *arguments]
    return subprocess.run(command, env=environment, cwd=ROOT, capture_output=True, text=True)


@pytest.mark.only("tensorflow", path="fused")
def test_what_build_lists_is_all_that_a_compiled_fit_needs(tmp_path):
    built = python("-m", "keras_opt", "--build", CUDA_VISIBLE_DEVICES="")
    assert built.returncode == 0, built.stderr
    for path in ready(built.stdout):
        shutil.copy(path, tmp_path)
        shutil.copy(compiler.seal_beside(path), tmp_path)
    script = f"import runpy; runpy.run_path({str(TRAIN)!r})['train'](jit_compile=True)"
    trained = python("-c", script, KERAS_OPT_CACHE=tmp_path, **NO_COMPILER)
    assert trained.returncode == 0, trained.stderr


@pytest.fixture
def build(monkeypatch, tmp_path, capsys):
    """Runs `--build` in this process, with no compiler, NVRTC or GPU, and gives its output."""
    monkeypatch.setattr(loader, "opened", list(loader.opened))
    monkeypatch.setattr(nvrtc, "_places", list)
    monkeypatch.setattr(nvrtc, "installed", nvrtc.installed.__wrapped__)
    monkeypatch.setattr(loops, "_tried", set())
    monkeypatch.setattr(loops, "problem", None)

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["keras_opt", "--build", *arguments])
        for name, value in {**NO_COMPILER, "KERAS_OPT_CACHE": tmp_path}.items():
            monkeypatch.setenv(name, str(value))
        command_line.main()
        return capsys.readouterr().out

    return run


def names(output):
    return [path.name.split("-")[0] for path in ready(output) if "loop-" not in path.name]


@once
def test_with_no_gpu_build_leaves_its_kernels_out_and_says_what_is_missing(build):
    output = build()
    assert names(output) == ["core", "torch"]
    for line in (
        "Left out: the GPU kernels",
        "FusedAdam: fused",
        "NVRTC: .*pip install",
        "Driver: ",
    ):
        assert re.search(f"^{line}", output, re.MULTILINE)


@once
@pytest.mark.parametrize(
    ("gpu", "complaint"),
    [("sm_75", "NVRTC was not found.*pip install"), ("sm_61", "sm_61 is too old")],
)
def test_build_fails_without_gpu_kernels_that_were_asked_for(gpu, complaint, build):
    with pytest.raises(SystemExit, match=complaint):
        build("--gpu", gpu)


@once
@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [(["--build", "--gpu", "T4"], "such as sm_75"), (["--gpu", "sm_75"], "Add --build")],
)
def test_a_wrong_use_of_the_gpu_flag_is_explained(arguments, complaint, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["keras_opt", *arguments])
    with pytest.raises(SystemExit):
        command_line.main()
    assert complaint in capsys.readouterr().err


@once
def test_build_fails_if_it_cannot_keep_what_it_built(build, tmp_path):
    loader.opened.append(tmp_path / "built for one process.so")
    with pytest.raises(SystemExit, match="is not writable"):
        build()


@once
def test_build_fails_where_the_kernels_do_not_load(build, monkeypatch):
    monkeypatch.setattr(selector, "problem", "no C++ compiler was found")
    with pytest.raises(SystemExit, match="compiler was found"):
        build()
    monkeypatch.setattr(selector, "mode", "reference")
    with pytest.raises(SystemExit, match="switches the kernels off"):
        build()


@once
def test_a_release_that_would_lack_a_library_is_refused(tmp_path):
    build = ("-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path)
    done = python(*build, KERAS_OPT_RELEASE=1, CXX="no-such-compiler")
    assert "the wheel would lack a library" in done.stdout + done.stderr
    assert done.returncode
    assert list(tmp_path.iterdir()) == []


def write_intact(path):
    path.touch()
    compiler.place_sealed(path, path.parent)


@once
def test_a_jax_binding_is_taken_from_an_older_interface_but_never_a_newer(monkeypatch, tmp_path):
    binding = compiler.jax_binding()
    stem, _, minor = binding.built_for.rpartition(".")
    older, newer = (
        tmp_path / dataclasses.replace(binding, built_for=f"{stem}.{int(minor) + step}").file_name
        for step in (-1, 1)
    )
    monkeypatch.setenv("KERAS_OPT_CACHE", str(tmp_path))
    monkeypatch.setenv("CXX", "no-such-compiler")
    write_intact(newer)
    with pytest.raises(compiler.BuildError, match="no-such-compiler"):
        next(compiler.candidates(binding))
    write_intact(older)
    assert next(compiler.candidates(binding)) == older


@once
def test_a_library_that_does_not_load_is_blamed_beside_the_missing_compiler(monkeypatch, tmp_path):
    monkeypatch.setenv("KERAS_OPT_CACHE", str(tmp_path))
    monkeypatch.setenv("CXX", "no-such-compiler")
    write_intact(tmp_path / compiler.CORE.file_name)

    def refuse(path):
        raise OSError("GLIBC_2.99 not found")

    with pytest.raises(compiler.BuildError, match=r"GLIBC_2\.99.*no-such-compiler"):
        loader.load(compiler.CORE, refuse)


@once
@pytest.mark.parametrize("blank", ["", " ", "\t"])
def test_a_blank_compiler_setting_counts_as_unset(blank, monkeypatch):
    monkeypatch.delenv("CXX", raising=False)
    usual = compiler.compiler()
    monkeypatch.setenv("CXX", blank)
    assert compiler.compiler() == usual


@once
def test_a_compiler_setting_that_is_no_command_is_named(monkeypatch):
    monkeypatch.setenv("CXX", "g++ '-O2")
    with pytest.raises(compiler.BuildError, match=r"CXX=.*not a command"):
        compiler.compiler()
