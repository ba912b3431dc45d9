"""`swift sft` as a script or module, for launchers and profilers."""

import sys

from swift.cli.main import run

if __name__ == "__main__":
    run(["sft", *sys.argv[1:]])
