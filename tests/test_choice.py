"""What the rule of `make test` promises, tried on a small suite of its own."""

import pytest

from tests import choice

pytestmark = pytest.mark.once

TESTS = """
import pytest

many = pytest.mark.parametrize("n", range(48))

@many
def test_many(n): ...

def test_single(): ...

@many
@pytest.mark.unsampled
def test_unsampled(n): ...

@many
@pytest.mark.only("jax", "tensorflow")
def test_compiled(n): ...

@many
@pytest.mark.only(path="reference")
def test_reference(n): ...

@many
@pytest.mark.once
def test_once(n): ...
"""


@pytest.fixture
def run(pytester, monkeypatch):
    """Gives the names of the cases that a suite runs."""
    pytester.makeini("[pytest]\nmarkers =\n once\n only\n unsampled")
    pytester.makepyfile(test_small=TESTS)

    def run(suite, *arguments):
        monkeypatch.setattr(choice, "BACKEND", suite[0])
        monkeypatch.setattr(choice, "PATH", suite[1])
        done = pytester.inline_run("--collect-only", "-p", "tests.choice", *arguments)
        return {item.name for item in done.getcall("pytest_collection_finish").session.items}

    return run


def cases(test):
    return {f"{test}[{n}]" for n in range(48)}


def test_every_case_runs_in_some_suite(run):
    sampled = set().union(*(run(suite, "--sample") for suite in choice.SUITES))
    tests = ("test_many", "test_unsampled", "test_compiled", "test_reference", "test_once")
    assert sampled == {"test_single"}.union(*map(cases, tests))


@pytest.mark.parametrize("backend", ["jax", "tensorflow"])
def test_a_fused_suite_runs_its_share_and_names_the_cases_that_it_leaves_out(backend, run, capsys):
    sampled = run((backend, "fused"), "--sample")
    printed = capsys.readouterr().out.partition("cases left out")[2].split()
    assert cases("test_unsampled") <= sampled
    assert len(sampled & cases("test_many")) == 48 // choice.ONE_IN["fused"]
    named = {word.partition("::")[2] for word in printed if "::" in word}
    assert named == run((backend, "fused")) - sampled


def test_suites_take_different_shares_and_a_filter_does_not_move_them(run):
    jax, tensorflow = (run(suite, "--sample") & cases("test_many") for suite in choice.SUITES[1:3])
    assert not jax & tensorflow
    narrowed = run(("jax", "fused"), "--sample", "-k", "test_many and 1")
    assert narrowed == {name for name in jax if "1" in name}
