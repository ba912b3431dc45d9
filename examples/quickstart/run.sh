#!/usr/bin/env bash
# Sets up .venv, writes the task's data and trains on it. Arguments override the flags in grpo.yaml.
set -eo pipefail
cd "$(dirname "$0")/../.."
SWIFT_PACKAGE=. source requirements/activate.sh
python examples/quickstart/task.py output/quickstart/pets.jsonl
swift rlhf examples/quickstart/grpo.yaml "$@"
