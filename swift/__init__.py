"""GRPO and GKD post-training. Names load on first use, so that importing this package is instant."""

from swift.utils.lazy import lazy_exports

__all__, __getattr__, __dir__ = lazy_exports(
    __name__,
    {
        "version": ["__version__"],
        "arguments": [
            *("DPOConfig", "GKDConfig", "GRPOConfig", "SftConfig"),
            *(
                "ExportArguments",
                "InferArguments",
                "ReportArguments",
                "RLHFArguments",
                "RolloutArguments",
                "SftArguments",
            ),
        ],
        "dataset": ["load_dataset"],
        "model": ["get_model_processor"],
        "pipelines": [
            *("deploy_main", "export_main", "infer_main", "report_main"),
            *("rlhf_main", "rollout_main", "sft_main"),
        ],
        "rlhf_trainers": ["DPOTrainer", "GKDTrainer", "GRPOTrainer", "SftTrainer"],
        "template": ["Template", "get_template"],
        "utils": ["get_logger"],
    },
)
