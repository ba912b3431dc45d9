"""Samples, batches, the prefix tree, advantages and losses. Pure: no model and no I/O."""
