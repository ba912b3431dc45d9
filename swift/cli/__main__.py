"""`python -m swift.cli`, the same as `swift`."""

from swift.cli.main import run

if __name__ == "__main__":
    run()
