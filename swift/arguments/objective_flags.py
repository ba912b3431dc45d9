"""The flags that choose what is learnt: the losses, the advantages, the rewards and the teacher."""

from dataclasses import dataclass

from swift.utils.flags import flag

# An estimator's defaults for --scale_rewards and --kl_in_reward.
ESTIMATOR_DEFAULTS = {"grpo": ("group", False), "rloo": ("none", True), "reinforce_plus_plus": ("batch", True)}
CISPO_CAP = 5.0
GRPO_LOSSES = ("grpo", "bnpo", "dr_grpo", "dapo", "cispo", "sapo", "fipo", "real")
DPO_LOSSES = ("sigmoid", "robust", "hinge", "ipo", "nca_pair", "sppo_hard", "apo_zero", "apo_down", "discopop")


@dataclass(kw_only=True)
class DivergenceFlags:
    """GRPO, GKD and DPO."""

    beta: float = flag(
        None,
        "GRPO: weight of the KL to the reference (default 0.04; 0 needs no reference). GKD: where the divergence lies "
        "between 0, KL(teacher, student), and 1, KL(student, teacher) (default 0.5). "
        "DPO: the scale of the log-ratios (default 0.1).",
        at_least=0,
    )
    loss_type: str = flag(
        None,
        "GRPO's loss (from grpo, the default, to real) or DPO's (from sigmoid, the default).",
        choices=GRPO_LOSSES + DPO_LOSSES,
    )


@dataclass(kw_only=True)
class AdvantageFlags:
    """GRPO: groups and advantages."""

    num_generations: int = flag(8, "Completions of each prompt, which are compared with each other.", at_least=1)
    num_generations_eval: int | None = flag(
        None, "The same in evaluation. Default: --num_generations, or 1 if that is greedy.", at_least=1
    )
    num_iterations: int = flag(1, "Times that each rollout is trained on.", at_least=1)
    advantage_estimator: str = flag("grpo", "How rewards become advantages.", choices=tuple(ESTIMATOR_DEFAULTS))
    scale_rewards: str = flag(
        None,
        "What divides the advantages. Default: group; none for rloo; batch for reinforce_plus_plus.",
        choices=("group", "batch", "none", "gdpo"),
    )
    kl_in_reward: bool = flag(
        None, "Take the KL off the reward instead of adding it to the loss. Default: for rloo and reinforce_plus_plus."
    )
    dynamic_sample: bool = flag(False, "Replace groups whose rewards are all equal with fresh prompts' groups.")
    dynamic_sample_rewards: list[str] = flag(
        [],
        "The rewards that --dynamic_sample compares, by their names in --reward_funcs, --reward_model or the log. "
        "Default: all but soft_overlong, repetition and the length term of cosine.",
    )
    max_resample_times: int = flag(3, "Most extra rollouts that --dynamic_sample takes to fill one.", at_least=0)


@dataclass(kw_only=True)
class PolicyLossFlags:
    """GRPO: the loss."""

    importance_sampling_level: str = flag(
        "token", "Whose probability ratio a token gets.", choices=("token", "sequence", "sequence_token")
    )
    epsilon: float = flag(0.2, "The probability ratio is clipped below at 1 - epsilon.", at_least=0)
    epsilon_high: float = flag(
        None, "And above at 1 + epsilon_high (default: --epsilon). For cispo, the cap itself (default 5).", at_least=0
    )
    delta: float | None = flag(None, "Also cap the ratio at this, which bounds a negative advantage's term.", above=1)
    overlong_filter: bool = flag(False, "Do not train on completions that the length limit cut off.")
    top_entropy_quantile: float = flag(
        1.0, "Keep the policy term only for this share of tokens, those of highest entropy.", above=0, at_most=1
    )
    log_entropy: bool = flag(False, "Log the policy's entropy.")
    tau_pos: float = flag(1.0, "sapo: steepness of the gate for positive advantages.", above=0)
    tau_neg: float = flag(1.05, "sapo: and for the others.", above=0)
    real_tau: float = flag(0.5, "real: divides a completion's mean log-ratio.", above=0)
    fipo_decay_rate: float = flag(32.0, "fipo: tokens after which a later token counts half.", above=0)
    fipo_clip_range: float = flag(0.2, "fipo: a token's weight stays within this of 1; 0 for no limit.", at_least=0)
    fipo_clip_high_only: bool = flag(True, "fipo: the weight never goes below 1.")
    fipo_safety_threshold: float = flag(
        4.0, "fipo: above this ratio, a negative advantage's weight stays between 0.8 and 1.", above=0
    )


@dataclass(kw_only=True)
class OffPolicyFlags:
    """GRPO: the gap between the sampler and the trainer."""

    rollout_importance_sampling_mode: str | None = flag(
        None,
        "Weight each token's loss by the trainer's probability over the sampler's.",
        choices=("token_truncate", "token_mask", "sequence_truncate", "sequence_mask"),
    )
    rollout_importance_sampling_threshold: float = flag(2.0, "Where that weight is truncated or masked.", above=0)
    log_rollout_offpolicy_metrics: bool = flag(False, "Log rollout_correction/... even without that weight.")
    off_policy_sequence_mask_delta: float | None = flag(
        None, "Drop a completion with negative advantage whose mean log-prob has fallen by more than this."
    )


@dataclass(kw_only=True)
class ReferenceSyncFlags:
    """GRPO and DPO: a moving reference, in full tuning."""

    sync_ref_model: bool = flag(False, "Move the reference toward the policy from time to time.")
    ref_model_sync_steps: int = flag(512, "Steps between two moves.", at_least=1)
    ref_model_mixup_alpha: float = flag(0.6, "Share of the way that it moves.", at_least=0, at_most=1)


@dataclass(kw_only=True)
class ChordFlags:
    """GRPO: CHORD, which mixes in supervised rows with weight mu."""

    chord_sft_per_device_train_batch_size: int | None = flag(
        None, "Supervised rows for each micro-batch. Default: --per_device_train_batch_size.", at_least=1
    )
    chord_mu_peak: float | None = flag(None, "The highest mu. Required for CHORD.", at_least=0, at_most=1)
    chord_mu_valley: float = flag(0.0, "The final mu.", at_least=0, at_most=1)
    chord_mu_warmup_steps: int = flag(0, "Steps over which mu rises from 0 to the peak.", at_least=0)
    chord_mu_decay_steps: int | None = flag(
        None, "Steps over which it then falls to the valley. Default: the rest of the run.", at_least=0
    )
    chord_enable_phi_function: bool = flag(False, "Weight each supervised token by p(1 - p).")


@dataclass(kw_only=True)
class TeacherTermFlags:
    """GRPO: with a teacher."""

    teacher_kl_coef: float = flag(1.0, "Weight of the teacher's log-ratio in a token's advantage.", at_least=0)
    advantage_reweight: str | None = flag(None, "Let the teacher scale the advantage instead.", choices=("rlsd",))
    rlsd_lambda: float = flag(0.5, "rlsd: share of the advantage that is scaled.", at_least=0, at_most=1)
    rlsd_lambda_warmup_steps: int = flag(0, "rlsd: steps over which that share rises from 0.", at_least=0)
    rlsd_lambda_decay_steps: int = flag(0, "rlsd: steps over which it then falls to 0; 0 for never.", at_least=0)
    rlsd_reweight_clip_range: float = flag(0.2, "rlsd: the scale stays within this of 1.", at_least=0)
    rlsd_negative_only: bool = flag(False, "rlsd: scale negative advantages only.")
    sdar_loss_coef: float = flag(0.0, "Above 0, add SDAR's gated loss and leave the advantage alone.", at_least=0)
    sdar_gate_beta: float = flag(5.0, "sdar: steepness of the gate.", above=0)


@dataclass(kw_only=True)
class RewardFlags:
    """Rewards."""

    reward_weights: list[float] = flag([], "A weight for each reward function, then each model. Default: all 1.")
    reward_model_plugin: list[str] = flag([], "For each reward model: default, genrm, or a name in rm_plugins.")
    reward_timeout: float = flag(1800.0, "Seconds that a reward may take on one rollout.", above=0, at_most=10**6)
    pass_threshold: float = flag(1.0, "For pass@k, a completion passes if the first reward gives it at least this.")
    cosine_max_len: int | None = flag(None, "cosine: the full length. Default: --max_completion_length.", at_least=1)
    cosine_min_len_value_correct: float = flag(1.0, "cosine: a right answer's reward at length 0.")
    cosine_max_len_value_correct: float = flag(0.5, "cosine: and at the full length.")
    cosine_min_len_value_wrong: float = flag(-0.5, "cosine: a wrong answer's reward at length 0.")
    cosine_max_len_value_wrong: float = flag(0.0, "cosine: and at the full length.")
    repetition_n_grams: int = flag(3, "repetition: words in the phrases that are counted.", at_least=1)
    repetition_max_penalty: float = flag(-1.0, "repetition: the reward if all were repeats.", at_most=0)
    soft_max_length: int | None = flag(
        None, "soft_overlong: the length that gets -1. Default: --max_completion_length.", at_least=1
    )
    soft_cache_length: int | None = flag(
        None, "soft_overlong: the penalty starts so many tokens before that. Required for it.", at_least=1
    )


@dataclass(kw_only=True)
class GKDFlags:
    """GKD."""

    lmbda: float = flag(
        0.5, "Share of rollouts that the student samples. The rest use the dataset's responses.", at_least=0, at_most=1
    )
    sft_alpha: float = flag(0.0, "Weight of a cross-entropy term on the dataset's responses.", at_least=0)
    gkd_logits_topk: int | None = flag(None, "Compare over the teacher's k likeliest tokens, not all.", at_least=2)


@dataclass(kw_only=True)
class DPOFlags:
    """DPO."""

    label_smoothing: float = flag(
        0.0, "sigmoid and robust: the chance that a pair is mislabelled.", at_least=0, below=0.5
    )
    rpo_alpha: float = flag(0.0, "Weight of a cross-entropy term on the chosen responses.", at_least=0)
    ld_alpha: float = flag(1.0, "Weight of a response's tokens beyond the other one's length.", at_least=0, at_most=1)
    discopop_tau: float = flag(0.05, "discopop: how sharply it turns from one loss to the other.", above=0)
