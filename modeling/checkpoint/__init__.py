"""Checks a checkpoint against its config before transformers loads it."""
