"""A pytest plugin that chooses the cases of a suite, which is one backend on one path.

The marks `only` and `once` say which suites a case belongs to. With `--sample`, which `make test`
passes, `sample` then chooses among them. Nothing else leaves a case out to save time.
"""

import collections
import zlib
from collections.abc import Sequence

import pytest

from tests.support import BACKEND, PATH

Suite = tuple[str, str]

# torch compiles nothing, so it is the quickest to run a case.
SUITES = [
    (backend, path) for path in ("fused", "reference") for backend in ("torch", "jax", "tensorflow")
]
ONE_IN = {"fused": 12, "reference": 24}

_left_out = pytest.StashKey[list[pytest.Item]]()


def sample(items: Sequence[pytest.Item], suite: Suite) -> set[pytest.Item]:
    """The rule of `make test`.

    A case runs in the first of SUITES that it belongs to, and in all of them if it is marked
    `unsampled`. Each later suite repeats its own share of the other cases, one in ONE_IN. Only the
    names of the cases decide the share.
    """
    chosen, cases_of = set(), collections.defaultdict(list)
    for item in items:
        if item.get_closest_marker("unsampled") or suites_of(item)[0] == suite:
            chosen.add(item)
        else:
            cases_of[item.nodeid.partition("[")[0]].append(item)
    one_in = ONE_IN[suite[1]]
    for test, cases in cases_of.items():
        # Shuffled, or a suite could get the same value of a parameter in all its cases.
        cases.sort(key=lambda item: zlib.crc32(item.nodeid.encode()))
        turn = zlib.crc32(test.encode()) + SUITES.index(suite)
        chosen.update(cases[turn % one_in :: one_in])
    return chosen


def suites_of(item: pytest.Item) -> list[Suite]:
    suites = SUITES[:1] if item.get_closest_marker("once") else SUITES
    for only in item.iter_markers("only"):
        suites = [
            (backend, path)
            for backend, path in suites
            if backend in (only.args or [backend]) and only.kwargs.get("path") in (None, path)
        ]
    return suites


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--sample", action="store_true", help="run only what `make test` runs")


# First, so that `-k` and `-m` narrow the sample and do not change it.
@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    here = [item for item in items if (BACKEND, PATH) in suites_of(item)]
    chosen = sample(here, (BACKEND, PATH)) if config.getoption("sample") else set(here)
    config.stash[_left_out] = [item for item in here if item not in chosen]
    config.hook.pytest_deselected(items=[item for item in items if item not in chosen])
    items[:] = [item for item in items if item in chosen]


def pytest_terminal_summary(
    terminalreporter: pytest.TerminalReporter, config: pytest.Config
) -> None:
    if not (left_out := config.stash.get(_left_out, [])):
        return
    terminalreporter.section(f"{len(left_out)} cases left out on {BACKEND}, {PATH}")
    if config.get_verbosity() >= 0:
        lines = [item.nodeid for item in left_out]
    else:
        files = collections.Counter(item.path.stem for item in left_out)
        lines = [", ".join(f"{name} {count}" for name, count in files.items())]
    lines.append(
        f"Another suite runs each of them. `make test-{BACKEND}-{PATH}` runs them here, and with "
        'ARGS="--sample --collect-only -v" names them.'
    )
    terminalreporter.write_line("\n".join(lines))
