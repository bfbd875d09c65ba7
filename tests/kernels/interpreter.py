"""Importing this makes Triton's interpreter several times as fast, where it is in use.

Before each call of a device function the interpreter patches all of `triton.language` again. Once
in a launch for each module is enough.
"""

import triton
from triton.runtime.interpreter import GridExecutor, InterpretedFunction

_patched = set()
_launch, _call = GridExecutor.__call__, InterpretedFunction.__call__


def launch(self, *args, **kwargs):
    _patched.clear()
    return _launch(self, *args, **kwargs)


def call(self, *args, **kwargs):
    if self.fn.__module__ in _patched:
        return self.rewrite()(*args, **kwargs)
    _patched.add(self.fn.__module__)
    return _call(self, *args, **kwargs)


if triton.knobs.runtime.interpret:
    GridExecutor.__call__, InterpretedFunction.__call__ = launch, call
