"""`swift infer`: a model's answers to a dataset, with their rewards, or to a person."""

import time
from collections import defaultdict
from collections.abc import Iterator
from copy import copy
from dataclasses import replace
from datetime import datetime
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import TrainerState

from swift.arguments import InferArguments
from swift.arguments.base import log_idle
from swift.dataset.row_sets import RowSet
from swift.dataset.rows import Malformed, Row
from swift.infer_engine.chat_engine import built_in_engine, sync_engine
from swift.infer_engine.protocol import Engine
from swift.infer_engine.vllm_engine import VllmEngine, check_engine_kwargs
from swift.model.adapters import cast_adapters, language_model
from swift.model.device import configure_device, find_device, naming_memory_errors
from swift.model.export import adapter_rank, exported_weights
from swift.model.loading import DeferredModel, context_length, default_dtype, obtain
from swift.model.probe import build_policy, usable_vocab_size
from swift.model.vocabulary import check_vllm_vocabulary
from swift.model.weights import Weights
from swift.parallel.world import World
from swift.pipelines.assembly import read_rows, reward_models, template_of
from swift.pipelines.chat import ReplyPrinter, chat
from swift.pipelines.models import finished_model
from swift.rl_core.advantages import scored
from swift.rl_core.data import GRPOSample, by_group
from swift.rl_core.evaluation import Estimate, mean_estimate, rate_estimate
from swift.rl_core.requests import without_reply
from swift.rlhf_trainers.engines import check_tied_weights
from swift.rlhf_trainers.grpo_setup import rewards_for
from swift.rlhf_trainers.reward_board import RewardBoard
from swift.rlhf_trainers.rollouts import build_rollout, build_scheduler, sampling_params, turn_rules, with_tools
from swift.rollout.prompts import PromptEncoder
from swift.rollout.single_turn import SingleTurnRollout
from swift.rollout.tools import tools as registered_tools
from swift.trainers.metrics import Metrics
from swift.trainers.run_folder import append_jsonl
from swift.utils.errors import UserError
from swift.utils.logger import get_logger, printable

_NO_FILTERS = {"top_k": -1, "top_p": 1.0, "min_p": 0.0, "repetition_penalty": 1.0}


class Results(list[dict[str, Any]]):
    metrics: dict[str, Estimate]


def infer(args: InferArguments) -> Results:
    job, results = Inference(copy(args)), Results()
    if job.rows is None:
        results.extend(chat(job.answer, bool(job.template.picture_reader), args.stream))
    else:
        results.extend(job.answer_all(job.rows))
    results.metrics = job.estimates()
    if results.metrics:
        print(printable(_table(results.metrics, job)))
    return results


class Inference:
    """Everything is checked before the weights load."""

    def __init__(self, args: InferArguments) -> None:
        self.args, self._device, world = args, find_device(args.use_cpu), World()
        model = finished_model(args)
        _default_sampling(args, model.generation_config)
        if args.use_vllm:
            check_vllm_vocabulary(model)
        for name in () if args.given("tools") else set(args.tools) - registered_tools.keys():
            raise UserError(
                f"The checkpoint was trained with the tool {name}. Give --external_plugins with a file that puts it in "
                "`tools`. To sample without it, give --load_args false."
            )
        self.template, tools = with_tools(template_of(model, args), (), args.tools)
        self.rows = read_rows(args, args.val_dataset, seed=args.seed)[0] if args.val_dataset else None
        checked = list(self.rows.sample()) if self.rows else []
        scheduler = build_scheduler(args, self.template, tools, checked)
        if not scheduler:
            idle = args.given("max_turns completion_length_limit_scope tool_timeout max_tool_result_length")
            log_idle(dict.fromkeys(idle, "There is no scheduler, environment or tool."))
        has_images = any(row.get("images") for row in checked)
        self._may_see = bool(self.template.picture_reader and (has_images or scheduler or not self.rows))
        limits = (args.truncation_strategy, args.max_completion_length, context_length(model.config))
        self._encoder = PromptEncoder(self.template, GRPOSample, *limits, expects_images=self._may_see)
        self._encoder.sampler_length = args.vllm_max_model_len if args.use_vllm else None
        rewards = []
        if self.rows:
            self._encoder.check(self.rows, "given", with_reply=False)
            judges, templates = reward_models(args).values()
            rewards = rewards_for(args, args.reward_funcs, judges, templates, [self.rows], has_images)
        self.board = RewardBoard(rewards, args, world, is_only_signal=False)
        params = sampling_params(args, self.template, [model], self._may_see)
        self._stop_ids, self._path = params.stop_ids, _result_path(args)

        configure_device(self._device)
        self.board.load(self._device)
        engine = self._vllm(model) if args.use_vllm else self._built_in(model)
        rules = turn_rules(args, self.template, params, self._encoder.sampling_context, self._may_see)
        self._rollout = build_rollout(engine, scheduler, rules, world, self._device, is_brief=True)
        self._metrics = Metrics(self._device, world)
        self._means: dict[str, list[float]] = defaultdict(list)  # by name, each prompt's
        self._rates: dict[str, list[float]] = defaultdict(list)
        self.prompts = self._rows_read = self.cut_off = 0

    def answer_all(self, rows: RowSet) -> Iterator[dict[str, Any]]:
        args, start = self.args, time.perf_counter()
        upcoming = rows.spread(args.val_dataset_sample) if args.val_dataset_sample else rows.every()
        while batch := list(
            islice(upcoming, 1 if args.stream else max(1, args.write_batch_size // args.num_generations))
        ):
            if args.stream and isinstance(batch[0], Row):
                print(printable(f"<<< {without_reply(batch[0]['messages'])[-1]['content']}"))
            yield from self.answer(batch)
            if not args.stream:
                get_logger().info("%d rows answered in %.1f s.", self.prompts, time.perf_counter() - start)
        if skipped := self._rows_read - self.prompts:
            get_logger().warning("%d of %d rows were skipped, and count in no figure.", skipped, self._rows_read)
        get_logger().info("The answers are in %s", self._path)

    def answer(self, rows: list[Row | Malformed]) -> list[dict[str, Any]]:
        """A record for each completion, which is also written."""
        args, first = self.args, self._rows_read
        rows_by_id = {str(number): row for number, row in enumerate(rows, first)}
        self._rows_read += len(rows)
        samples: list[Any] = self._encoder.groups(rows_by_id, args.num_generations, with_reply=False)
        if not samples:
            return []
        rollout, printer = self._rollout, ReplyPrinter(self.template, samples[0].prompt_token_ids, self._stop_ids)
        if args.stream and isinstance(rollout, SingleTurnRollout):
            rollout = replace(rollout, on_tokens=printer.show)
        with naming_memory_errors("sampling"):
            rollout.complete(samples, (args.seed, first))
        if args.stream:
            printer.finish(samples[0].messages[-1]["content"])
        columns = self.board.score(samples, TrainerState(), self._metrics)
        self._count(samples, columns)
        records = [
            _record(sample, rows_by_id[sample.prompt_id], {name: values[index] for name, values in columns.items()})
            for index, sample in enumerate(samples)
        ]
        if self._path:
            append_jsonl(self._path, records)
        return records

    def estimates(self) -> dict[str, Estimate]:
        means = {name: mean_estimate(values) for name, values in self._means.items() if values}
        return means | {name: rate_estimate(values) for name, values in self._rates.items() if values}

    def _count(self, samples: list[Any], columns: dict[str, Any]) -> None:
        groups, names = by_group(samples), [reward.name for reward in self.board.rewards]
        self.prompts += len(groups)
        self.cut_off += sum(sample.is_truncated for sample in samples)
        shown = {"reward": "total_reward"} | {f"rewards/{name}": name for name in names} if names else {}
        for label, column in shown.items():
            values = np.array(columns[column], dtype=float)
            self._means[label] += [own.mean() for members in groups if len(own := scored(values[members]))]
        for k, chances in self.board.pass_rates(samples, self.args.num_generations).items():
            self._rates[f"pass@{k}"] += chances

    def _built_in(self, source: DeferredModel) -> Engine:
        model, reader = obtain(source, self._device), self.template.picture_reader
        examples = reader.examples() if reader and self._may_see else ()
        vocab_size = usable_vocab_size(self.template.tokenizer, model.config)
        policy = build_policy(model, vocab_size, examples=examples, fast_kernels=self.args.fast_kernels)
        cast_adapters(model, policy.dtype)  # as in training, so that a small update is not rounded away
        engine = built_in_engine(policy, self.args.sampler_max_rows)
        sync_engine(engine, policy)
        return engine

    def _vllm(self, source: DeferredModel) -> Engine:
        """vLLM loads the base itself. An adapter is then sent as it is in training, from the host's memory."""
        args = self.args
        check_engine_kwargs(args)
        args.torch_dtype = args.torch_dtype or str(default_dtype(source.config, self._device)).removeprefix("torch.")
        model = obtain(source, torch.device("cpu")) if args.adapters or args.quant_method else None
        if model:
            check_tied_weights(model)
        engine = VllmEngine(
            source.origin,
            source.config,
            usable_vocab_size(self.template.tokenizer, source.config),
            args,
            lora_rank=adapter_rank(language_model(model)) if model and args.vllm_enable_lora else None,
            takes_weights=model is not None,
            dtype=args.torch_dtype,
            max_model_len=self._encoder.sampling_context,
            seed=args.seed,
        )
        if model:
            engine.load_weights(exported_weights(Weights(model), engine.info().max_lora_rank))
        return engine


def _default_sampling(args: InferArguments, config: Any) -> None:
    samples = getattr(config, "do_sample", False)
    usual = _NO_FILTERS | {"temperature": 1.0 if samples or args.num_generations > 1 else 0.0}
    for name, value in usual.items():
        if getattr(args, name) is None:
            own = getattr(config, name, None) if samples or name == "repetition_penalty" else None
            setattr(args, name, value if own is None else own)
    get_logger().info("Sampling with %s.", ", ".join(f"{name} {getattr(args, name):g}" for name in reversed(usual)))


def _result_path(args: InferArguments) -> Path | None:
    if not (args.result_path or args.val_dataset):
        return None
    default = f"result/{Path(args.model).name}/{datetime.now():%Y%m%d-%H%M%S-%f}.jsonl"
    path = Path(args.result_path or default).expanduser()
    if path.suffix.lower() != ".jsonl" or path.resolve() in [
        Path(n.partition("#")[0]).resolve() for n in args.val_dataset
    ]:
        raise UserError(f"--result_path {path} must be a .jsonl file, and not one of --val_dataset.")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
    except OSError as error:
        raise UserError(f"Cannot write --result_path {path}: {error.strerror}.") from error
    if path.stat().st_size:
        get_logger().warning("%s has lines already. They stay, and the new ones follow them.", path)
    return path


def _record(sample: Any, row: Any, rewards: dict[str, Any]) -> dict[str, Any]:
    last = row["messages"][-1]
    own = {
        "response": sample.messages[-1]["content"],
        "labels": last["content"] if last["role"] == "assistant" else None,
        "messages": sample.messages,
        "prompt_id": int(sample.prompt_id),
        "row_origin": sample.row_origin,
        "num_tokens": sample.completion_length,
        "finish_reason": sample.finish_reason,
    } | ({"reward": rewards.pop("total_reward"), "rewards": rewards} if rewards else {})
    return own | {name: value for name, value in row.items() if name not in own}


def _table(estimates: dict[str, Estimate], job: Inference) -> str:
    width, first = max(map(len, estimates)), job.board.rewards[0].name
    lines = [f"{job.prompts} prompts x {job.args.num_generations}; {job.cut_off} completions were cut off."]
    lines.append(f"{'':{width}}  {'mean':>8}  95% interval")
    for name, (mean, low, high) in estimates.items():
        lines.append(
            f"{name:{width}}  {mean:8.3f}  {'too few prompts' if np.isnan(low) else f'{low:.3f} to {high:.3f}'}"
        )
    return "\n".join([*lines, f"A completion passes if {first} gives it at least {job.args.pass_threshold:g}."])
