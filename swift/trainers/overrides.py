"""Methods of transformers', TRL's and ms-swift's trainers that this loop never calls, so an override is refused."""

from swift.utils.errors import UserError

_METHODS_BY_ADVICE = {
    "Choose the loss with --loss_type and its flags.": "compute_loss _compute_loss compute_liger_loss "
    "_compute_loss_and_metrics _compute_loss_single dpo_loss generalized_jsd_loss get_batch_loss_metrics "
    "concatenated_forward compute_loss_context_manager _get_per_token_logps _get_per_token_logps_and_entropies "
    "get_high_entropy_mask compute_ref_log_probs",
    "Use --advantage_estimator, --scale_rewards or a reward function.": "_compute_advantages _calculate_rewards "
    "_compute_rewards_per_func _score_completions _dynamic_sampling",
    "Use the optimiser's and the schedule's flags.": "create_optimizer create_scheduler create_optimizer_and_scheduler "
    "get_optimizer_cls_and_kwargs get_decay_parameter_names _clip_grad_norm",
    "Use the sampling flags, or a --multi_turn_scheduler.": "_generate_and_score_completions _generate_completions "
    "_generate _generate_single_turn _fast_infer _infer_single_or_multi_turn generate_on_policy_outputs "
    "_move_model_to_vllm",
    "Prepare the rows before passing them as train_dataset.": "get_train_dataloader get_eval_dataloader "
    "get_test_dataloader _get_train_sampler _get_eval_sampler get_batch_samples _prepare_inputs _prepare_input "
    "_prepare_batch_inputs _prepare_dataset tokenize_row _set_signature_columns_if_needed",
    "Use a callback.": "training_step prediction_step evaluation_loop _inner_training_loop _maybe_log_save_evaluate "
    "_save_checkpoint _save_optimizer_and_scheduler _load_from_checkpoint _load_optimizer_and_scheduler "
    "_load_best_model _determine_best_metric _wrap_model save_model save_state create_model_card _save",
}


def check_overrides(trainer: object) -> None:
    """A method may come from a subclass, from a mixin, or from an assignment to the class or the instance."""
    problems = [
        f"{type(trainer).__name__}.{name} would never be called: overriding it is not supported. {advice}"
        for advice, names in _METHODS_BY_ADVICE.items()
        for name in names.split()
        if hasattr(trainer, name)
    ]
    if problems:
        raise UserError("\n".join(problems))
