"""The training loop, its back ends, and checkpoints."""
