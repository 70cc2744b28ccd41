"""Ctrl-C at a chosen moment."""

import sys
from contextlib import contextmanager, suppress


class Moments:
    """Counts the lines of the model's own code that run, and raises at the `chosen` one."""

    def __init__(self, chosen, where):
        self.chosen, self.where, self.count = chosen, where, 0

    def __call__(self, frame, event, argument):
        name = frame.f_globals.get("__name__", "")
        is_cleanup = frame.f_code.co_name in ("__del__", "give", "wants", "nbytes", "tensors", "close")
        return self.line if name.startswith(self.where) and not is_cleanup else None

    def line(self, frame, event, argument):
        self.count += event == "line"
        if self.count == self.chosen:
            self.chosen = None
            raise KeyboardInterrupt
        return self.line


@contextmanager
def interrupted(moment, where="exaone_ernie.modeling"):
    """With a `moment` of None, it only counts."""
    moments = Moments(moment, where)
    with suppress(KeyboardInterrupt):
        sys.settrace(moments)
        try:
            yield moments
        finally:
            sys.settrace(None)
