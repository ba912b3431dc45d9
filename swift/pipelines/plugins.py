"""Importing users' plugin files, which register things as they run."""

import sys
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path

from swift.utils.errors import UserError


def import_plugin(file: str) -> None:
    path = Path(file).expanduser().resolve()
    # Under a name of our own, because a plugin called math.py or two called plugin.py must all be run.
    spec = spec_from_file_location(f"swift_plugin_{len(sys.modules)}_{path.stem}", path)
    if not (path.is_file() and spec and spec.loader):
        raise UserError(f"--external_plugins {file} is not a Python file.")
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))
    sys.modules[spec.name] = module = module_from_spec(spec)
    spec.loader.exec_module(module)
