"""The models. All but `bundle.py` is published as remote code, a folder to a file."""
