"""Runs of `swift rlhf` in two real processes. As a script under torchrun, it does the runs that a JSON file lists."""

import json
import os
import subprocess
import sys
from pathlib import Path

import serving

PLUGIN = """
import gc, json, os, signal, time, zlib
from pathlib import Path

import torch
import turns
from swift.callbacks import TrainerCallback, callbacks_map
from swift.rewards import orms
from torch._subclasses.fake_tensor import is_fake

RANK = int(os.environ.get("RANK", 0))


def spread(completions):
    return [zlib.crc32(str(text).encode()) / 2**32 for text in completions]


def only_one_row(completions, solution):
    return [score * (own == "0") for score, own in zip(spread(completions), solution)]


def breaks(completions, trainer_state):
    if RANK == 1 and trainer_state.global_step == 1:
        print("fault at", time.time(), flush=True)
        raise ZeroDivisionError("no luck")
    time.sleep(100 * trainer_state.global_step)  # so the other process has to be called away
    return spread(completions)


def hangs(completions, trainer_state):
    if trainer_state.global_step == 2:
        print("hanging", flush=True)
        time.sleep(100)
    return spread(completions)


class InLayer(TrainerCallback):
    def on_step_begin(self, args, state, control, model, **kwargs):
        if RANK == int(os.environ.get("WORLD_SIZE", 1)) - 1 and state.global_step == 1:
            self.hook = model.get_decoder().layers[1].mlp.register_forward_hook(self.during_update)

    def during_update(self, module, inputs, output):
        if torch.is_grad_enabled():
            print("fault at", time.time(), flush=True)
            return self.fault(output)

    def on_step_end(self, *args, **kwargs):
        if hasattr(self, "hook"):
            self.hook.remove()


class Raises(InLayer):
    def fault(self, output):
        raise ZeroDivisionError("no luck")


class Dies(InLayer):
    def fault(self, output):
        os.kill(os.getpid(), signal.SIGKILL)


class StopsOnOne(TrainerCallback):
    def on_save(self, args, state, control, **kwargs):
        control.should_training_stop |= state.is_world_process_zero


class NotFinite(InLayer):
    def fault(self, output):
        return output * torch.nan


def bytes_of_tensors():
    gc.collect()
    tensors = [one for one in gc.get_objects() if issubclass(type(one), torch.Tensor)]
    tensors = [one for one in tensors if not is_fake(one)]  # left by an earlier test's compilation
    tensors += [one.grad for one in tensors if one.is_leaf and one.grad is not None]
    own = [getattr(one, "_local_tensor", one) for one in tensors if not (one.is_meta or one.is_mkldnn)]
    return {one.untyped_storage().data_ptr(): one.untyped_storage().nbytes() for one in own}, tensors


EARLIER, KEPT_ALIVE = bytes_of_tensors()


class Memory(TrainerCallback):
    def on_pre_optimizer_step(self, args, state, control, **kwargs):
        held = sum(size for place, size in bytes_of_tensors()[0].items() if place not in EARLIER)
        count = sum(weight.numel() for weight in self.trainer.policy.weights.outline.parameters())
        Path(args.output_dir, f"bytes-{RANK}").write_text(str(held / count))


orms.update(spread=spread, only_one_row=only_one_row, breaks=breaks, hangs=hangs)
orms["constant"] = lambda completions: [1] * len(completions)
callbacks_map.update(raises=Raises, dies=Dies, not_finite=NotFinite, memory=Memory, stops_on_one=StopsOnOne)
"""


def start(flags, **variables):
    """The command as a user starts it."""
    environment = (
        os.environ
        | {"PYTHONPATH": str(Path(__file__).parent)}
        | {name: str(value) for name, value in variables.items()}
    )
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return subprocess.Popen(serving.command("rlhf", flags), env=environment, start_new_session=True, **pipes)


def words(flags):
    return serving.command("rlhf" if "rlhf_type" in flags else "sft", flags)[3:]


def run_all(folder, runs, timeout=600):
    """One launch for many runs, because starting takes longer than they do."""
    file = folder / "runs.json"
    file.write_text(json.dumps(list(map(words, runs))))
    launcher = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nproc_per_node=2",
        f"--master_port={serving.free_port()}",
    ]
    with (log := folder / "runs.log").open("w") as output:
        status = subprocess.call([*launcher, __file__, file], stdout=output, stderr=output, timeout=timeout)
    assert status == 0, log.read_text()[-10000:]


if __name__ == "__main__":
    from swift.cli.main import main

    for words in json.loads(Path(sys.argv[1]).read_text()):
        assert main(words) == 0, words
