#!/usr/bin/env bash
# Sets up .venv and runs the tests. Arguments go to pytest.
set -eo pipefail
cd "$(dirname "$0")/.."
source requirements/activate.sh
python -m pytest --durations=10 "$@"
