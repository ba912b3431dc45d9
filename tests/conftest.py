import logging

import pytest
import tiny

from swift import (
    DPOConfig,
    DPOTrainer,
    GKDConfig,
    GKDTrainer,
    GRPOConfig,
    GRPOTrainer,
    SftConfig,
    SftTrainer,
    get_logger,
    get_template,
)

PLUGIN = """
import zlib
from swift.rewards import ORM, orms

class Spread(ORM):
    def __call__(self, completions, **kwargs):
        return [zlib.crc32(text.encode()) / 2**32 for text in completions]

orms["spread"] = Spread
"""


@pytest.fixture(autouse=True)
def small_disk(tmp_path):
    """Each run's report holds the plotting library."""
    yield
    for page in tmp_path.rglob("report.html"):
        page.unlink()


@pytest.fixture(scope="session", autouse=True)
def isolate_state_directory(tmp_path_factory):
    """Servers create their key file here, and not in the home directory."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
        yield


@pytest.fixture
def log(caplog, monkeypatch):
    monkeypatch.setattr(get_logger(), "propagate", True)
    caplog.set_level(logging.INFO, "swift")
    return caplog


@pytest.fixture(scope="session")
def template():
    return get_template(tiny.tokenizer())


@pytest.fixture(scope="session")
def files(tmp_path_factory):
    """A model, a teacher with a padded head, two datasets and a plugin, on disk."""
    folder = tmp_path_factory.mktemp("files")
    (folder / "plugin.py").write_text(PLUGIN)
    return {
        "model": tiny.save(folder / "student"),
        "teacher_model": tiny.save(folder / "teacher", seed=1, hidden_size=48, vocab_size=tiny.VOCAB_SIZE + 13),
        "dataset": tiny.write_jsonl(folder / "rows.jsonl", tiny.rows()),
        "hinted_dataset": tiny.write_jsonl(folder / "hinted.jsonl", tiny.hinted_rows()),
        "external_plugins": str(folder / "plugin.py"),
    }


@pytest.fixture
def flags(files, tmp_path):
    """The flags of a quick run of either type."""

    def build(rlhf_type="grpo", **overrides):
        own = {"reward_funcs": "spread", "num_generations": 4, "teacher_model": None} if rlhf_type == "grpo" else {}
        common = {
            "rlhf_type": rlhf_type,
            "hinted_dataset": None,
            "output_dir": str(tmp_path / "out"),
            "per_device_train_batch_size": 4,
            "gradient_accumulation_steps": 2,
            "max_completion_length": 6,
            "max_steps": 2,
            "learning_rate": 1e-2,
            "logging_steps": 1,
            "use_cpu": True,  # runs are compared bit for bit, and a GPU adds in no fixed order
            "report_to": "none",
        }
        return {name: value for name, value in (files | common | own | overrides).items() if value is not None}

    return build


@pytest.fixture
def make_offline(template, tmp_path):
    """An SFT or DPO trainer from Python objects."""

    def build(kind, model, rows=None, parts=(), **overrides):
        settings = {"output_dir": tmp_path / "out", "per_device_train_batch_size": 6, "gradient_accumulation_steps": 1}
        settings |= {"max_steps": 1, "report_to": "none", "save_strategy": "no", "dataset_shuffle": False}
        trainer, config = {"sft": (SftTrainer, SftConfig), "dpo": (DPOTrainer, DPOConfig)}[kind]
        shared = {"template": template, "train_dataset": rows or tiny.pairs()} | dict(parts)
        return trainer(model, args=config(**settings | overrides), **shared)

    return build


@pytest.fixture
def make_trainer(template, tmp_path):
    """A trainer from Python objects: GKD if there is a teacher, else GRPO."""

    def mean_id(completion_ids, **kwargs):
        return [sum(ids) / len(ids) / tiny.VOCAB_SIZE for ids in completion_ids]

    def build(model, teacher=None, rewards=mean_id, rows=None, parts=(), is_gkd=False, **overrides):
        settings = {
            "output_dir": tmp_path / "out",
            "per_device_train_batch_size": 8,
            "gradient_accumulation_steps": 1,
            "max_completion_length": 12,
            "max_steps": 1,
            "report_to": "none",
            "save_strategy": "no",
        } | overrides
        shared = {"template": template, "train_dataset": rows or tiny.rows()} | dict(parts)
        if is_gkd or teacher is not None:
            return GKDTrainer(model, args=GKDConfig(**settings), **{"teacher_model": teacher} | shared)
        return GRPOTrainer(model, reward_funcs=rewards, args=GRPOConfig(**{"num_generations": 4} | settings), **shared)

    return build
