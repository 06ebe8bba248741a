"""An earlier release of the package under another name, so that one process can time both."""

import functools
import importlib
import io
import subprocess
import sys
import tarfile
from pathlib import Path
from types import ModuleType

ROOT = Path(__file__).parent.parent
COMMIT = "17c21f6"  # the last with a hand-written Adam
# The names of its package, its operators and its C symbols would clash with ours.
RENAMED = {b"keras_opt": b"keras_old", b"KerasOpt": b"KerasOld", b"ko_": b"old_ko_"}


@functools.cache
def package() -> ModuleType:
    home = ROOT / "build" / f"release-{COMMIT}"
    command = ["git", "archive", COMMIT, "keras_opt", "custom_ops"]
    archive = subprocess.run(command, cwd=ROOT, capture_output=True, check=True).stdout
    with tarfile.open(fileobj=io.BytesIO(archive)) as files:
        for member in filter(tarfile.TarInfo.isfile, files):
            content = files.extractfile(member).read()
            for name, new_name in RENAMED.items():
                content = content.replace(name, new_name)
            path = home / member.name.replace("keras_opt", "keras_old")
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content)
    sys.path.append(str(home))
    return importlib.import_module("keras_old")
