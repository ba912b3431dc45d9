"""The numbered run folders in an output folder."""

import re
from pathlib import Path


def run_versions(root: Path) -> list[tuple[int, Path]]:
    """Newest first."""
    found = [(int(match[1]), path) for path in root.glob("v*") if (match := re.match(r"v(\d+)-", path.name))]
    return sorted(found, reverse=True)
