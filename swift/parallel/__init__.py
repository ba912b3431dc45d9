"""The processes of a run: how they share out work, and how they stop together."""
