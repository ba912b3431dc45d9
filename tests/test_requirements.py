"""The constraint files, checked offline. tests/real_vllm checks pins-vllm.txt against the installed vLLM too."""

import pytest
from pins import find_conflicts, read_pins, read_requirements

# What each vLLM release requires of the pinned packages. The numpy bound comes through mistral_common.
VLLM_REQUIREMENTS = {
    "0.32.0": [
        "fastapi>=0.133.0,<0.137.0",
        "numpy>=1.25,<2.4",
        "pillow>=12.3.0",
        "pydantic>=2.12.0",
        "tokenizers>=0.23.2",
        "torch==2.13.0",
        "transformers>=5.16.1,<5.20.0",
    ]
}


@pytest.mark.parametrize("pins_name", ["pins", "pins-vllm"])
def test_constraints_satisfy_the_package_and_its_extras(pins_name):
    for name in ("framework", "vllm", "deepspeed", "bnb", "modelscope", "dev"):
        assert find_conflicts(read_requirements(name), pins_name) == []


def test_vllm_constraints_satisfy_vllm_and_differ_only_where_it_requires():
    default_pins, vllm_pins = read_pins("pins"), read_pins("pins-vllm")
    requirements = VLLM_REQUIREMENTS[vllm_pins.pop("vllm")]
    assert find_conflicts(requirements, "pins-vllm") == []
    differing = sorted(name for name, version in vllm_pins.items() if version != default_pins[name])
    assert differing == find_conflicts(requirements, "pins")
