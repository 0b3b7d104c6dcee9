"""Hooks that watch a training program from inside it, on a small copy of its model."""
