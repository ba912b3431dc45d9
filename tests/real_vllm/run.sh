#!/usr/bin/env bash
# Runs the tests that need a real vLLM, in an environment of their own. Arguments go to pytest.
set -eo pipefail
cd "$(dirname "$0")/../.."
source requirements/activate-vllm.sh
python -m pytest tests/real_vllm "$@"
