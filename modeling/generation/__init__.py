"""The decode loop behind `generate()`."""
