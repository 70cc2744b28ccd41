"""The transformers interface: base classes, batches, task heads, the loss, saving."""
