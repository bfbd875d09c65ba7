import asyncio
import sys
from inspect import iscoroutine
from pathlib import Path
from pkgutil import resolve_name

from gpu_check.stage_run import StageRun

if __name__ == "__main__":
    name, folder, function, *arguments = sys.argv[1:]
    stage = resolve_name(f"gpu_check.stages.{function}")
    if iscoroutine(started := stage(StageRun(name, Path(folder)), *arguments)):
        asyncio.run(started)
