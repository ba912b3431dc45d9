"""The files under requirements/, parsed."""

from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name


def read_requirements(name):
    lines = (Path(__file__).parents[1] / "requirements" / f"{name}.txt").read_text().splitlines()
    return [line for line in lines if line and not line.startswith("#")]


def read_pins(name):
    pairs = (line.split("==") for line in read_requirements(name))
    return {canonicalize_name(package): version for package, version in pairs}


def find_conflicts(requirements, pins_name):
    """Return the names of the pinned packages whose version violates one of `requirements`."""
    versions = read_pins(pins_name)
    return sorted(
        name
        for requirement in map(Requirement, requirements)
        if (name := canonicalize_name(requirement.name)) in versions
        and (not requirement.marker or requirement.marker.evaluate())
        and versions[name] not in requirement.specifier
    )
