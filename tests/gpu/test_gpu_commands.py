"""The command on one GPU, with each back end and with colocated vLLM. Each needs a process of its own."""

import subprocess
from importlib.util import find_spec
from pathlib import Path

import pytest
import serving
import tiny
from safetensors.torch import load_file

SIZES = {"hidden_size": 128, "intermediate_size": 128, "initializer_range": 0.05}  # vLLM needs heads of 32


def run_command(flags):
    """Return the logged steps, the trained adapter and the log."""
    result = subprocess.run(serving.command("rlhf", flags | {"use_cpu": False}), capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-4000:]
    (directory,) = Path(flags["output_dir"]).iterdir()
    *lines, summary = tiny.read_jsonl(directory / "logging.jsonl")
    return lines, load_file(Path(summary["last_model_checkpoint"], "adapter_model.safetensors")), result.stderr


@pytest.mark.parametrize(
    ("sharding", "skipped_paths"),
    [({"fsdp": "fsdp2"}, 0), ({"deepspeed": "zero2"}, 0), ({"deepspeed": "zero3"}, 1)],
    ids=["fsdp2", "zero2", "zero3"],
)
def test_a_single_rank_trains_as_no_sharding_does(flags, tmp_path, sharding, skipped_paths):
    if "deepspeed" in sharding and not find_spec("deepspeed"):
        pytest.skip("needs DeepSpeed")
    given = flags(max_completion_length=20, adam_epsilon=1e-3)  # so that Adam does not amplify rounding
    expected_lines, expected, _ = run_command(given | {"output_dir": tmp_path / "plain", "fast_kernels": False})
    lines, actual, log = run_command(given | sharding)
    assert log.count("runs without") == skipped_paths, log
    for name in ("reward", "grad_norm"):
        assert [line[name] for line in lines] == pytest.approx([line[name] for line in expected_lines], rel=1e-3)
    tiny.assert_same(actual, expected)


@pytest.mark.parametrize(
    "more",
    [{"sleep_level": 1}, {"sleep_level": 2, "multi_turn_scheduler": "insist", "max_turns": 2}],
    ids=["single_turn", "turns"],
)
def test_colocated_vllm_sleeps_and_follows_the_weights(flags, files, tmp_path, more):
    if not find_spec("vllm"):
        pytest.skip("needs vLLM")
    (plugin := tmp_path / "insist.py").write_text(
        f"import sys; sys.path.append({str(Path(tiny.__file__).parent)!r})\nimport turns\n"
    )
    engine = {"use_vllm": True, "vllm_enforce_eager": True, "vllm_gpu_memory_utilization": 0.05, "offload_model": True}
    engine |= {"vllm_engine_kwargs": '{"kv_cache_memory_bytes": 100000000}'}  # other tests may share the GPU
    model = {"model": tiny.save(tmp_path / "model", **SIZES), "torch_dtype": "bfloat16", "max_steps": 3}
    lines, _, _ = run_command(flags(**engine | model | more, external_plugins=[files["external_plugins"], plugin]))
    assert len(lines) == 3 and lines[-1]["kl"] > 0
    assert all(line["sampler_gap/mean"] < 0.02 and line["sync_gap"] < 0.02 for line in lines)
