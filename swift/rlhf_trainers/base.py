"""What every objective shares: rows to encoded samples, and a model ready for passes over them."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence, Sized
from dataclasses import replace
from fractions import Fraction
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any, ClassVar

from peft import PeftModel
from torch import Tensor

from swift.dataset.row_sets import RowStream, as_rows
from swift.dataset.rows import Row
from swift.model.adapters import language_model
from swift.model.capabilities import select_compiled_layers, select_fast_paths
from swift.model.checkpointing import set_gradient_checkpointing, train_without_dropout
from swift.model.experts import router_loss_weight
from swift.model.fingerprint import compute_fingerprint
from swift.model.loading import ModelSource, processor_of
from swift.model.memory import estimate_token_bytes
from swift.model.policy import Policy
from swift.model.probe import probe, usable_vocab_size
from swift.model.weights import Weights
from swift.rl_core.data import OnPolicySample
from swift.rlhf_trainers.advisors import Advisor, check_is_model
from swift.rlhf_trainers.dry_run import dry_run
from swift.rlhf_trainers.identity import check_identity, data_identity, weights_identity
from swift.rlhf_trainers.passes import Passes
from swift.rollout.prompts import PromptEncoder
from swift.template import Template, get_template
from swift.trainers.checkpoint import is_format1_run, read_progress
from swift.trainers.loop import Trainer
from swift.trainers.metrics import Metrics
from swift.trainers.overrides import check_overrides
from swift.trainers.spreading import build_backend, obtain_for
from swift.utils.errors import UserError

EVAL_ROWS = 256  # taken together


class SampleTrainer(Trainer):
    """Set up by `read_rows`, `check_rows` and then, unless it is a dry run, `prepare_policy` and `prepare_training`."""

    objective: ClassVar[str]
    group_size = 1
    num_iterations = 1
    uses_responses = True
    model_adapter_name: str | None = None

    def read_rows(self, train_dataset: Iterable[Any], eval_dataset: Iterable[Any] | None) -> None:
        args = self.args
        self.is_format1 = bool(self.resume_from and is_format1_run(self.resume_from))
        self.train_dataset = as_rows(train_dataset, "train_dataset", self.is_format1)
        self.eval_dataset = None if eval_dataset is None else as_rows(eval_dataset, "eval_dataset", self.is_format1)
        if args.max_steps < 0 and not isinstance(self.train_dataset, Sized):
            raise UserError("A streamed dataset needs max_steps, because the number of rows is not known.")
        self.row_sets = [rows for rows in (self.train_dataset, self.eval_dataset) if rows is not None]
        self.has_images = any(row.get("images") for row in self.checked_rows())
        self.may_see = bool(self.template.picture_reader and self.has_images)
        self.stream = RowStream(self.train_dataset, args.data_seed, args.dataset_shuffle)

    def checked_rows(self) -> Iterator[Row]:
        return (row for rows in self.row_sets for row in rows.sample())

    def check_rows(self, encoder: PromptEncoder, advice: str = "") -> None:
        self.encoder = replace(encoder, expects_images=self.has_images, shared_out=self.world.shared_out)
        if self.resume_from:  # its share of overlong rows was accepted when the run started
            self.encoder.max_overlong_share = 1.0
        for kind, rows in zip(("training", "validation"), self.row_sets, strict=False):
            self.encoder.check(rows, kind, self.uses_responses, advice)
        if self.resume_from:
            self.check_resumed_flags(self.resume_from)
            self._check_identity(self.resume_from, self._data_identity)

    def prepare_policy(self, source: ModelSource) -> None:
        if self.resume_from:  # again, now that the rewards are known
            self.check_resumed_flags(self.resume_from)
        args, reader = self.args, self.template.picture_reader
        self.model = model = obtain_for(source, args.shards_weights, self.world, self.device)
        self._base_fingerprint = compute_fingerprint(model) if isinstance(model, PeftModel) else None
        self.policy = Policy(model, usable_vocab_size(self.template.tokenizer, model.config))
        router_weight = router_loss_weight(language_model(model), args.router_aux_loss_coef)
        self.backend = build_backend(self.policy, args, self.world, self.device, self.is_format1)
        self.image_examples = reader.examples() if reader and self.may_see else []
        probe(self.policy, args.share_prefixes, self.image_examples)
        select_fast_paths(self.policy, args.fast_kernels)
        set_gradient_checkpointing(
            language_model(model), args.gradient_checkpointing, args.gradient_checkpointing_kwargs
        )
        train_without_dropout(model)
        select_compiled_layers(self.policy, with_gradient=True)
        if self.device.type == "cpu":
            self.report_idle("A CPU always runs the baselines.", "fast_kernels")
        self.model_adapter_name = model.active_adapter if isinstance(model, PeftModel) else None
        in_lockstep = self.backend.in_lockstep or args.shards_teacher
        self.passes = Passes(
            args, self.template, self.device, self.world, self.policy.uses_tree, in_lockstep, router_weight
        )
        outline = self.policy.weights.outline
        token_bytes = estimate_token_bytes(language_model(outline), self.policy.dtype.itemsize)
        self.passes.token_bytes = token_bytes.checkpointed if args.gradient_checkpointing else token_bytes.training
        trained_count = sum(weight.numel() for weight in outline.parameters() if weight.requires_grad)
        self.passes.gradient_bytes = 4 * trained_count // (self.world.size if args.shards_weights else 1)

    @abstractmethod
    def backward(self, samples: list[Any]) -> None:
        """Adds the gradient of one optimiser step's loss."""

    def frozen_models(self) -> list[Weights]:
        """The models that the run consults beside the one that it trains, and that checkpoints do not hold."""
        return []

    def preview(self) -> dict[str, list[str]]:
        """What a dry run says of the objective, by heading."""
        return {}

    def train(self, resume_from_checkpoint: str | bool | None = None) -> dict[str, Any]:
        check_overrides(self)
        return dry_run(self) if self.args.dry_run else super().train(resume_from_checkpoint)

    @property
    def step_size(self) -> int:
        return self.args.step_size

    @property
    def epochs_per_step(self) -> Fraction:
        if not isinstance(self.train_dataset, Sized):
            return Fraction(1, self.args.max_steps)
        return Fraction(self.step_size, self.group_size * self.num_iterations * len(self.train_dataset))

    def next_samples(self, count: int, with_reply: bool) -> list[Any]:
        with self.metrics.timing("data"):
            samples = self.encoder.draw(self.stream, count // self.group_size, self.group_size, with_reply)
        for name, rows in self.encoder.problems.items():
            self.metrics.add_maximum(name, rows)
        return samples

    def validation_batches(self, group_size: int) -> Iterator[tuple[int, list[Any]]]:
        """Each with the number of its first row."""
        numbered = enumerate(self.eval_dataset.every() if self.eval_dataset else ())
        while rows := list(islice(numbered, EVAL_ROWS)):
            if samples := self.encoder.groups({f"eval-{i}": row for i, row in rows}, group_size, self.uses_responses):
                yield rows[0][0], samples

    def passes_of(self, advisor: Advisor) -> Passes:
        token_bytes = max(self.passes.token_bytes, advisor.token_bytes)
        return replace(self.passes, shares_prefixes=advisor.policy.uses_tree, token_bytes=token_bytes)

    def logprobs(
        self, samples: Sequence[OnPolicySample], advisor: Advisor | None, phase: str, metrics: Metrics | None = None
    ) -> list[Tensor]:
        """Of each sample's trained tokens, under the advisor or else the policy."""
        advisor = advisor or Advisor(self.policy, "the policy")
        with (
            (metrics or self.metrics).timing(phase),
            advisor.consulted() as policy,
            policy.prepacked(),
        ):
            return self.passes_of(advisor).by_sample(
                samples, lambda inputs: policy(**inputs, temperature=self.temperature).logprobs.cpu()
            )

    @property
    def temperature(self) -> float:
        return 1.0

    def choose_best_metric(self, known: list[str]) -> None:
        """The first is the default."""
        name = self.args.metric_for_best_model = self.args.metric_for_best_model or known[0]
        if name.removeprefix("eval_") not in known:
            raise UserError(f"--metric_for_best_model {name} is not measured. Use one of: {', '.join(known)}.")
        if self.args.greater_is_better is None:
            self.args.greater_is_better = name.removeprefix("eval_") not in ("loss", "teacher_kl")

    def collect_implicit_flags(self) -> dict[str, Any]:
        flags, board = super().collect_implicit_flags(), getattr(self, "board", None)
        if board and not getattr(self.args, "reward_funcs", None):
            flags["reward_names"] = [reward.name for reward in board.rewards]
        return flags

    def progress(self) -> dict[str, Any]:
        return {"rows_drawn": self.stream.position}

    def restore_progress(self, progress: dict[str, Any], folder: Path) -> None:
        self._check_identity(folder, self.identity)
        self.stream.seek(progress["rows_drawn"])

    def _check_identity(self, checkpoint_directory: Path, identity: dict[str, Any]) -> None:
        rows = self.train_dataset.sample(1)
        lacks_format1 = is_format1_run(checkpoint_directory) and not all(row.as_format1 for row in rows)
        check_identity(read_progress(checkpoint_directory)["identity"], identity, lacks_format1)

    def _needed_for_inference(self) -> dict[str, Any]:
        return super()._needed_for_inference() | {"base_fingerprint": self._base_fingerprint}

    @cached_property
    def identity(self) -> dict[str, Any]:
        chord = getattr(self, "chord", None)
        weights = weights_identity(self.policy.weights, self.frozen_models())
        return self._data_identity | weights | {"chord_checksum": chord and chord.stream.rows.compute_checksum()}

    @cached_property
    def _data_identity(self) -> dict[str, Any]:
        return data_identity(self.train_dataset, self.args)


def template_for(model: ModelSource, template: Template | None) -> Template:
    """The given template, or that of the tokenizer saved beside the model."""
    check_is_model(model)
    if template is None and not model.name_or_path:
        raise UserError("Pass template=get_template(tokenizer), and a model from get_model_processor.")
    return template or get_template(processor_of(model))
