"""Times swift-rlhf and its peers on the same workloads, one after another, and prints the table."""

import argparse
import contextlib
import json
import os
import statistics
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import psutil
from workloads import GROUPS, WORKLOADS

from swift.model.device import find_device, has_fast_bf16

HERE = Path(__file__).resolve().parent
US = "swift-rlhf"
US_WITH_VLLM = "swift-rlhf-vllm"
VLLM_PYTHON = HERE.parent / ".venv-vllm/bin/python"
TORCH = "torch==2.13.0"
# Each peer needs an environment of its own; ms-swift even has our import name.
PEER_PACKAGES = {
    "trl": ["trl==1.21.0", "peft", "pillow"],
    "trl-vllm": ["trl==1.21.0", "peft", "vllm"],
    "ms-swift": ["ms-swift==4.6.0", "msgspec"],
}
MS_SWIFT_FLAGS = {"model_type": "llama", "template": "chatml", "check_model": False, "lora_dropout": 0}
# No mixed precision on top of the weights' type, and a top-k that keeps the whole vocabulary, as the others do.
MS_SWIFT_FLAGS |= {"fp16": False, "bf16": False, "top_k": 49152}
VLLM_CPU_ENVIRONMENT = {"VLLM_CPU_KVCACHE_SPACE": "2", "VLLM_CPU_OMP_THREADS_BIND": "nobind"}
VLLM_ENVIRONMENT = {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1"}


@dataclass(frozen=True)
class Result:
    trainer: str
    batch_size: int
    seconds: float
    peak_gb: float
    mean_length: float | None
    start_seconds: float
    sampling_seconds: float | None


def peer_python(peer: str, folder: Path) -> Path:
    """The interpreter of a peer's environment, which is set up unless it is already there."""
    python = folder / peer / "bin" / "python"
    if not python.exists():
        subprocess.run([sys.executable, "-m", "venv", folder / peer], check=True)
        for packages in ([TORCH], PEER_PACKAGES[peer]):
            subprocess.run([python, "-m", "pip", "install", "--quiet", *packages], check=True)
    return python


def command_for(trainer: str, python: Path, flags: dict[str, object], on_gpu: bool) -> list[str]:
    if trainer.startswith("trl"):
        return [str(python), str(HERE / "run_trl.py"), json.dumps(flags | {"use_vllm": trainer == "trl-vllm"})]
    flags = flags | {"external_plugins": HERE / "plugin.py", "callbacks": "stopwatch"}
    if trainer == US_WITH_VLLM:
        flags |= {"use_vllm": True, "vllm_max_model_len": 2048, "vllm_gpu_memory_utilization": 0.3}  # as TRL has them
    if trainer == "ms-swift":
        flags |= MS_SWIFT_FLAGS | {"use_cpu": not on_gpu}
        if "temperature" not in flags:
            del flags["top_k"]
        flags["train_dataloader_shuffle"] = flags.get("dataset_shuffle", True)
        if "teacher_model" in flags:
            flags["teacher_model_type"] = "llama"
    command = flags.pop("rlhf_type") if flags["rlhf_type"] == "sft" else "rlhf"
    return [str(python.with_name("swift")), command, *(f"--{name}={value}" for name, value in flags.items())]


def peak_resident_bytes(process: psutil.Popen) -> int:
    """Waits for the process, and returns the most memory that it and its children held together."""
    peak = 0
    while process.poll() is None:
        with contextlib.suppress(psutil.NoSuchProcess):
            peak = max(peak, sum(member.memory_info().rss for member in [process, *process.children(recursive=True)]))
        time.sleep(0.1)
    return peak


def measure(name: str, trainer: str, batch_size: int, python: Path, options: argparse.Namespace) -> Result | None:
    folder = options.work_dir / f"{name}-{trainer}-{batch_size}"
    folder.mkdir(exist_ok=True)
    workload, steps = WORKLOADS[name], options.peer_steps if trainer in PEER_PACKAGES else options.steps
    flags = workload.flags(options.work_dir / f"{name}.jsonl", batch_size, options.dtype, steps)
    command = command_for(trainer, python, flags | {"output_dir": str(folder)}, options.on_gpu)
    environment = os.environ | VLLM_ENVIRONMENT | {"USE_HF": "1", "BENCHMARK_DTYPE": options.dtype}
    environment["BENCHMARK_RESULT"] = str(folder / "result.json")
    if not options.on_gpu:
        threads = max(1, psutil.cpu_count(logical=False) // workload.processes)
        environment |= VLLM_CPU_ENVIRONMENT | {"OMP_NUM_THREADS": str(threads)}
    if workload.processes > 1 and trainer.startswith("trl"):
        launcher = f"-m torch.distributed.run --nproc_per_node={workload.processes} --master_addr=127.0.0.1"
        command[1:1] = launcher.split()
    elif workload.processes > 1:
        environment["NPROC_PER_NODE"] = str(workload.processes)
    started = time.time()
    with (folder / "log.txt").open("w") as log:
        process = psutil.Popen(command, env=environment, cwd=folder, stdout=log, stderr=log)
        resident = peak_resident_bytes(process)
    if process.returncode:
        print(f"{name}: {trainer} failed, see {folder / 'log.txt'}", file=sys.stderr)
        return None
    raw = json.loads((folder / "result.json").read_text())
    length, sampling = (statistics.mean(raw[key]) if raw[key] else None for key in ("lengths", "sampling"))
    peak_gb, start = (raw["gpu_bytes"] or resident) / 1e9, raw["first_step_at"] - started
    result = Result(trainer, batch_size, statistics.median(raw["seconds"]), peak_gb, length, start, sampling)
    print(f"{name}: {result}", file=sys.stderr)
    return result


def table(results: dict[str, list[Result]]) -> str:
    lines = [
        "| Workload | Trainer | Micro-batch | s/step | Peak GB | Mean length | Start | Sampling | vs fastest peer |",
        "|---" * 9 + "|",
    ]
    for name, rows in results.items():
        fastest_peer = min((row.seconds for row in rows if row.trainer in PEER_PACKAGES), default=None)
        for row in rows:
            length = f"{row.mean_length:.0f}" if row.mean_length else ""
            ratio = f"{fastest_peer / row.seconds:.2f}x" if fastest_peer else ""
            cells = [name, row.trainer, row.batch_size, f"{row.seconds:.1f}", f"{row.peak_gb:.2f}", length]
            cells += [f"{row.start_seconds:.0f}", f"{row.sampling_seconds:.1f}" if row.sampling_seconds else "", ratio]
            lines.append("| " + " | ".join(map(str, cells)) + " |")
    return "\n".join(lines)


def parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("gsm8k", type=Path, help="GSM8K's train.jsonl: a question and an answer on each line")
    parser.add_argument("--workloads", nargs="+", choices=GROUPS | WORKLOADS, default=["main"])
    parser.add_argument(
        "--trainers", nargs="+", choices=[US, US_WITH_VLLM, *PEER_PACKAGES], default=[US, "trl", "ms-swift"]
    )
    parser.add_argument("--batch_sizes", nargs="*", type=int, default=[1], help="more to try on the fastest peer")
    parser.add_argument("--steps", type=int, default=4, help="optimiser steps per run; the first is not counted")
    parser.add_argument("--peer_steps", type=int, default=2, help="the same for the peers, whose steps are long")
    parser.add_argument("--dtype", choices=["bfloat16", "float32"], help="default: bfloat16 where the device has it")
    parser.add_argument("--work_dir", type=Path, default=Path("output/benchmark"), help="for logs and peers")
    return parser


def main(argv: list[str] | None = None) -> int:
    options = parser().parse_args(argv)
    options.on_gpu = find_device().type == "cuda"
    if options.dtype is None:
        options.dtype = "bfloat16" if has_fast_bf16(find_device()) else "float32"
    options.work_dir = options.work_dir.resolve()
    options.work_dir.mkdir(parents=True, exist_ok=True)
    ours = {US: Path(sys.executable), US_WITH_VLLM: VLLM_PYTHON}
    pythons = {
        trainer: ours.get(trainer) or peer_python(trainer, options.work_dir / "envs") for trainer in options.trainers
    }
    results, failed = {}, False
    for name in (name for given in options.workloads for name in GROUPS.get(given, [given])):
        workload = WORKLOADS[name]
        workload.write_prompts(options.gsm8k, options.work_dir / f"{name}.jsonl")
        # ms-swift has no entry for SmolVLM.
        trainers = [trainer for trainer in pythons if (name, trainer) != ("grpo-images", "ms-swift")]
        trainers = [one for one in trainers if not (name in ("sft", "dpo") and one.endswith("vllm"))]
        measured = [measure(name, trainer, workload.batch_size, pythons[trainer], options) for trainer in trainers]
        if peers := [result for result in measured if result and result.trainer in PEER_PACKAGES]:
            fastest = min(peers, key=lambda result: result.seconds).trainer
            sizes = [size for size in options.batch_sizes if size != workload.batch_size]
            measured += [measure(name, fastest, size, pythons[fastest], options) for size in sizes]
        results[name] = [result for result in measured if result]
        failed |= None in measured
    print(f"{options.dtype}, {options.steps} steps a run, or {options.peer_steps} for a peer\n\n{table(results)}")
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
