"""The command line of a benchmark that takes one argument: what to measure."""

import argparse
import json
from collections.abc import Callable, Mapping


def run(description: str | None, **subjects: Callable[[], Mapping[str, float]]) -> None:
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("subject", choices=subjects)
    print(json.dumps(subjects[parser.parse_args().subject]()))
