"""Packaging. The version lives in swift/version.py and the dependencies in requirements/."""

from pathlib import Path

from setuptools import setup


def requirements(name: str) -> list[str]:
    lines = (Path(__file__).parent / "requirements" / f"{name}.txt").read_text().splitlines()
    return [line for line in lines if line and not line.startswith("#")]


setup(
    install_requires=requirements("framework"),
    extras_require={extra: requirements(extra) for extra in ("vllm", "deepspeed", "bnb", "modelscope", "dev")},
)
