"""Signals, deaths, full disks and full memory, in real processes."""

import multiprocessing
import os
import random
import re
import resource
import shutil
import signal
import time
from pathlib import Path

import processes
import psutil
import pytest
import serving
import tiny
import torch
from safetensors.torch import load_file
from tiny import assert_same

from swift import RLHFArguments, rlhf_main
from swift.callbacks import TrainerCallback, callbacks_map
from swift.rewards import orms
from swift.trainers.checkpoint import list_checkpoints
from swift.utils import UserError


def run(flags):
    return rlhf_main(RLHFArguments(**flags))


def weights(checkpoint):
    return load_file(next(Path(checkpoint).glob("*.safetensors")))


@pytest.fixture
def shared(flags, tmp_path):
    """The flags of a run in two processes."""
    (tmp_path / "plugin.py").write_text(processes.PLUGIN)
    own = {"external_plugins": tmp_path / "plugin.py", "per_device_train_batch_size": 2, "add_version": False}
    return flags(max_steps=4, **own)


def on_two_machines(flags):
    common = {"NNODES": 2, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": serving.free_port(), "OMP_NUM_THREADS": 1}
    return [processes.start(flags, NODE_RANK=rank, **common) for rank in (0, 1)]


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ({"callbacks": "dies", "deepspeed": "zero3"}, "Process 1 died"),
        ({"callbacks": "raises", "fsdp": "fsdp2"}, "Process 1 failed: ZeroDivisionError: no luck"),
    ],
)
def test_a_fault_in_a_collective_pass_ends_both_machines_with_its_cause(shared, fault, cause):
    launchers = on_two_machines(shared | fault)
    first, second = (launcher.communicate(timeout=200)[0] for launcher in launchers)
    assert time.time() - float(re.search(r"fault at ([\d.]+)", second)[1]) < 30
    assert "step 1/4" in first
    assert cause in first
    assert all(launcher.returncode for launcher in launchers)


def test_two_machines_save_when_a_reward_breaks_on_one_and_then_finish(shared):
    expected = run(shared | {"per_device_train_batch_size": 4, "output_dir": f"{shared['output_dir']}-alone"})
    given = shared | {"fsdp": "fsdp2", "resume_from_checkpoint": True, "reward_funcs": "breaks"}
    for output in [one.communicate(timeout=200)[0] for one in on_two_machines(given)]:
        assert "ZeroDivisionError: no luck" in output
    assert [folder.name for folder in list_checkpoints(Path(shared["output_dir"]))] == ["checkpoint-1"]
    shared["external_plugins"].write_text(processes.PLUGIN + 'orms["breaks"] = spread\n')  # the user fixes the reward
    launchers = on_two_machines(given)
    assert [(launcher.communicate(timeout=200), launcher.returncode)[1] for launcher in launchers] == [0, 0]
    assert_same(weights(Path(shared["output_dir"], "checkpoint-4")), weights(expected["last_model_checkpoint"]), 1e-3)


def test_sigterm_to_the_launcher_saves_the_last_whole_step(shared):
    launcher = processes.start(shared | {"reward_funcs": "hangs", "deepspeed": "zero2"}, NPROC_PER_NODE=2)
    assert any("hanging" in line for line in launcher.stdout)
    children = psutil.Process(launcher.pid).children()
    launcher.terminate()
    assert "Stopped by SIGTERM" in launcher.communicate(timeout=60)[0]
    assert launcher.returncode == 128 + signal.SIGTERM
    assert len(children) == 2 and not any(child.is_running() for child in children)
    assert [folder.name for folder in list_checkpoints(Path(shared["output_dir"]))] == ["checkpoint-2"]


def test_sigkill_to_the_launcher_stops_its_workers_with_a_checkpoint(shared):
    launcher = processes.start(shared | {"reward_funcs": "hangs"}, NPROC_PER_NODE=2)
    assert any("hanging" in line for line in launcher.stdout)
    launcher.kill()
    assert "Stopped by SIGTERM" in launcher.communicate(timeout=60)[0]  # the pipe closes when the last worker exits
    assert [folder.name for folder in list_checkpoints(Path(shared["output_dir"]))] == ["checkpoint-2"]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.parametrize(("event", "saved"), [("reward", 1), ("on_pre_optimizer_step", 2), ("on_save", 3)])
def test_a_signal_waits_for_a_whole_step(flags, tmp_path, monkeypatch, number, event, saved):
    def send(state):
        if state.global_step >= 1:
            os.kill(os.getpid(), number)

    def reward(completion_ids, trainer_state):
        if event == "reward" and is_armed:
            send(trainer_state)
        return list(map(sum, completion_ids))

    monkeypatch.setitem(orms, "sum", reward)
    monkeypatch.setitem(
        callbacks_map, "send", type("Send", (TrainerCallback,), {event: lambda _, args, state, *a, **k: send(state)})
    )
    given, is_armed = flags(reward_funcs="sum", max_steps=4, save_steps=3, resume_from_checkpoint=True), True
    with pytest.raises(KeyboardInterrupt, match=signal.Signals(number).name):
        run(given | {"callbacks": "send"})
    assert [folder.name for folder in (tmp_path / "out").glob("*/checkpoint-*")] == [f"checkpoint-{saved}"]
    is_armed = False
    resumed, unbroken = (run(given | more) for more in ({}, {"resume_from_checkpoint": None}))
    assert_same(*(weights(result["last_model_checkpoint"]) for result in (resumed, unbroken)), tolerance=0)
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL


def run_on_one_thread(flags):
    torch.set_num_threads(1)
    run(flags)


@pytest.mark.thorough
def test_twenty_kills_end_with_the_weights_of_an_unbroken_run(flags, tmp_path):
    forks = multiprocessing.get_context("forkserver")  # so that a start takes no time
    slow_to_import = "swift.pipelines.assembly transformers.models.llama.modeling_llama deepspeed bitsandbytes"
    forks.set_forkserver_preload(slow_to_import.split())
    given = flags(max_steps=90, save_steps=1, save_total_limit=1, steps_per_generation=6, resume_from_checkpoint=True)

    def start(**more):
        (process := forks.Process(target=run_on_one_thread, args=[given | more])).start()
        return process

    def newest_step():
        return max((int(one.name.split("-")[1]) for one in (tmp_path / "out").glob("*/checkpoint-*")), default=0)

    unbroken, dice, cut_saves = start(output_dir=tmp_path / "unbroken"), random.Random(0), 0
    for _ in range(20):
        process, goal = start(), newest_step() + dice.choice([0, 1, 1, 2])
        while newest_step() < goal and process.is_alive():
            time.sleep(0.001)
        if dice.random() < 0.5:
            time.sleep(dice.uniform(0, 0.05))
        else:
            while not list((tmp_path / "out").glob("*/.checkpoint-*.draft/*")) and process.is_alive():
                time.sleep(0.001)
        process.kill()
        process.join()
        assert process.exitcode == -signal.SIGKILL
        cut_saves += bool(list((tmp_path / "out").glob("*/.checkpoint-*")))
    for process in (start(), unbroken):
        process.join()
    assert cut_saves
    assert not list((tmp_path / "out").glob("*/.checkpoint-*"))
    assert_same(*(weights(next((tmp_path / run).glob("*/checkpoint-90"))) for run in ("out", "unbroken")), tolerance=0)


@pytest.mark.parametrize("tuner_type", ["lora", "full"])
@pytest.mark.parametrize("share", [0.5, 1.1], ids=["weights", "optimizer"])
def test_a_write_that_the_system_refuses_leaves_the_last_checkpoint(flags, tmp_path, monkeypatch, tuner_type, share):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)

    class Fill(TrainerCallback):
        def on_save(self, args, state, control, **kwargs):
            size = next(self.trainer.last_checkpoint.glob("*.safetensors")).stat().st_size
            resource.setrlimit(resource.RLIMIT_FSIZE, (int(share * size), limits[1]))

    monkeypatch.setitem(callbacks_map, "fill", Fill)
    given = flags(tuner_type=tuner_type, save_steps=1, save_total_limit=1, resume_from_checkpoint=True)
    try:
        with pytest.raises(UserError, match=r"Cannot write .*checkpoint-2"):
            run(given | {"callbacks": "fill"})
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert [path.name for path in (tmp_path / "out").glob("*/*checkpoint*")] == ["checkpoint-1"]
    assert run(given)["global_step"] == 2


def test_the_newest_whole_checkpoint_is_found(flags, log):
    given = flags(save_steps=1, max_steps=3, resume_from_checkpoint=True)
    run(given | {"max_steps": 5, "seed": 1})  # an earlier run, which went further
    last = Path(run(given | {"resume_from_checkpoint": False})["last_model_checkpoint"])
    expected = {name: weight.clone() for name, weight in weights(last).items()}
    (last / "optimizer.pt").write_bytes(b"cut")
    assert run(given)["last_model_checkpoint"] == str(last)
    assert f"Resuming from {last.with_name('checkpoint-2')}" in log.text
    assert_same(weights(last), expected, tolerance=0)
    for step in (1, 2):
        shutil.rmtree(last.with_name(f"checkpoint-{step}"))
    (last / "optimizer.pt").unlink()
    with pytest.raises(UserError, match="missing or cut short"):
        run(given)


@pytest.mark.parametrize(
    ("grad_enabled", "message"),
    [(False, "sampling phase.*--sampler_max_rows"), (True, "update phase.*--max_tokens_per_pass")],
)
def test_running_out_of_memory_names_the_phase_and_the_flags(make_trainer, grad_enabled, message):
    def allocate(module, inputs, output):
        if torch.is_grad_enabled() == grad_enabled:
            torch.empty(2**60, dtype=torch.uint8, device=output.device)

    trainer = make_trainer(model := tiny.model())
    model.model.norm.register_forward_hook(allocate)
    with pytest.raises(UserError, match=f"Out of memory in the {message}"):
        trainer.train()


def test_another_sharding_is_refused_before_weights_load(flags, monkeypatch):
    checkpoint = run(flags())["last_model_checkpoint"]
    monkeypatch.setattr("swift.pipelines.models.load_model", lambda *args, **options: pytest.fail("weights loaded"))
    with pytest.raises(UserError, match="other sharding"):
        run(flags(resume_from_checkpoint=checkpoint, fsdp="fsdp2"))
