"""`swift rlhf` as a script or module, for launchers and profilers."""

import sys

from swift.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["rlhf", *sys.argv[1:]]))
