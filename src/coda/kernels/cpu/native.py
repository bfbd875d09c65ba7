"""Compiling with a cache on disk, and running compiled code on torch's own threads."""

import ctypes
import hashlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numba
import torch
from numba.extending import register_jitable

_SOURCES = hashlib.sha256(
    b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
).hexdigest()[:12]

inlined = register_jitable(forceinline=True, error_model="numpy")
expanded = numba.njit(inline="always", error_model="numpy")
"""Inlined before typing, so that a constant argument stays one. It is slow to compile."""


def compiled(function: Callable[..., Any], signature: Any = None, variant: object = "") -> Any:
    """Compile for this CPU once, and keep the result on disk. With a signature, as a C function.

    numba's cache notices a change only in the function's own file, so its name, under which the
    cache files it, is made to stand for the whole package.
    """
    function.__qualname__ = f"{function.__name__}{variant}_{_SOURCES}"
    if signature is None:
        return numba.njit(cache=True, error_model="numpy")(function)
    return numba.cfunc(signature, cache=True, error_model="numpy")(function)


def _find_openmp() -> Any:
    try:
        parallel = ctypes.CDLL(torch._C.__file__).GOMP_parallel
    except (OSError, AttributeError):
        return None
    parallel.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint]
    parallel.restype = None
    return parallel


_openmp_parallel = _find_openmp()
_spare_threads = ThreadPoolExecutor(max_workers=256, thread_name_prefix="coda-attention")


def run_on_threads(function: Any, argument: int, num_threads: int) -> None:
    """Call the C function `void function(void *argument)` on up to `num_threads` threads at once.

    torch's OpenMP threads spin between operators, so a second pool would fight them for the
    cores. Python threads serve only where torch has no OpenMP.
    """
    if _openmp_parallel is not None:
        _openmp_parallel(function.address, argument, num_threads, 0)
        return
    call = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(function.address)
    others = [_spare_threads.submit(call, argument) for _ in range(num_threads - 1)]
    call(argument)
    for other in others:
        other.result()
