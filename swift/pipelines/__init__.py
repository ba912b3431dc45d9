"""Flat arguments to a finished job, or to a running server."""

from swift.pipelines.commands import (
    deploy_main,
    export_main,
    infer_main,
    report_main,
    rlhf_main,
    rollout_main,
    sft_main,
)

__all__ = ["deploy_main", "export_main", "infer_main", "report_main", "rlhf_main", "rollout_main", "sft_main"]
