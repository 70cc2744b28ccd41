"""The release. It stands at the head of every published file."""

__version__ = "0.2.0"
