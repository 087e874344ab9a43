"""The choices of `update` and `move` that run on the engine."""
