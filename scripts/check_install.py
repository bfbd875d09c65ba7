"""Installs Coda outside the checkout, as a user would, and runs it.

    python -m scripts.check_install

Once from a wheel and once from the git URL, both of the last commit: first without extras, then
with `vllm`. It needs uv, and about 9 GB in uv's cache.
"""

import argparse
import json
import os
import resource
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.request
from pathlib import Path

from testkit import tiny_model
from testkit.servers import running

ROOT = Path(__file__).resolve().parents[1]
UV = shutil.which("uv") or str(Path(sys.executable).with_name("uv"))
MAX_HELP_S = 0.3
MAX_TOKENS = 8

failures: list[str] = []


def run(*command: object, **options: object) -> str:
    return subprocess.check_output(list(map(str, command)), text=True, **options)


def expect(holds: object, claim: str) -> None:
    print(f"{'ok' if holds else 'FAILED'}: {claim}", flush=True)
    if not holds:
        failures.append(claim)


def get(url: str, body: object = None) -> bytes:
    data = None if body is None else json.dumps(body).encode()
    request = urllib.request.Request(url, data, {"Content-Type": "application/json"})
    with urllib.request.urlopen(request, timeout=300) as response:
        return response.read()


def install(folder: Path, source: str, extra: str = "") -> Path:
    """A new environment's `coda`. Its packages are the newest allowed, not the lock's."""
    run(UV, "venv", "--quiet", "--python", sys.executable, folder)
    # Compiling all of vLLM's packages takes minutes. Python compiles what it imports.
    compiling = [] if extra else ["--compile-bytecode"]
    run(UV, "pip", "install", "-q", "-p", folder, *compiling, f"coda-serve{extra} @ {source}")
    return folder / "bin/coda"


def check_files(coda: Path) -> None:
    [package] = coda.parents[1].glob("lib/*/site-packages/coda")
    names = run("git", "ls-tree", "-r", "--name-only", "HEAD:src/coda", cwd="clone").splitlines()
    missing = [name for name in names if not (package / name).exists()]
    expect(names and not missing, f"all {len(names)} files are installed {missing or ''}")
    heavy = [name for name in ("torch", "vllm", "ray") if package.with_name(name).exists()]
    expect(not heavy, "no torch, vLLM or Ray came with it")


def check_help(coda: Path, by_cpu_time: bool) -> None:
    def cpu_time() -> float:
        return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])

    clock, times = cpu_time if by_cpu_time else time.perf_counter, []
    for _ in range(9):
        started = clock()
        run(coda, "--help")
        times.append(clock() - started)
    median = statistics.median(times)
    expect(median < MAX_HELP_S, f"coda --help takes {median:.3f} s{' of CPU' * by_cpu_time}")


def check_without_vllm(coda: Path, worker_url: str) -> None:
    refusal = subprocess.run([coda, "serve", "--port=0"], capture_output=True, text=True).stderr
    expect("[vllm]" in refusal and "Traceback" not in refusal, "coda serve names the extra")
    trace = f"{coda.parents[1]}.jsonl"
    run(coda, "trace", "generate", "--sessions=3", "--output", trace)
    expect(json.loads(run(coda, "trace", "stats", trace, "--json"))["sessions"] == 3, "coda trace")
    with running(coda, "gateway", f"--worker={worker_url}") as gateway:
        expect(b"<html" in get(f"{gateway.url}/dashboard").lower(), "the dashboard is served")
        load = "--agents=1 --scale=0.002 --output-scale=0.01 --max-gap=0 --warmup=0 --duration=5"
        result = json.loads(run(coda, "bench", f"--url={gateway.url}", "--json", *load.split()))
        expect(result["requests"] and not result["failed"], "coda bench, through coda gateway")


def check(name: str, source: str, model: Path, by_cpu_time: bool) -> None:
    print(f"From the {name}:", flush=True)
    base = install(Path.cwd() / f"{name}-base", source)
    check_files(base)
    check_help(base, by_cpu_time)
    full = install(Path.cwd() / f"{name}-vllm", source, "[vllm]")
    with running(full, "serve", model, "--dram=64MiB", "--kv-cache-memory-bytes=64M") as server:
        request = {"prompt": "w5 w6", "max_tokens": MAX_TOKENS, "ignore_eos": True}
        usage = json.loads(get(f"{server.url}/v1/completions", request))["usage"]
        expect(usage["completion_tokens"] == MAX_TOKENS, "with the extra, coda serve answers")
        check_without_vllm(base, server.url)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=("wheel", "git"))
    parser.add_argument("--cpu-time", action="store_true", help="for --help, on a busy machine")
    args = parser.parse_args()
    for name in ("PYTHONPATH", "PYTHONDONTWRITEBYTECODE", "VIRTUAL_ENV"):
        os.environ.pop(name, None)
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        os.environ["CODA_HOME"] = f"{folder}/home"
        run("git", "clone", "--quiet", ROOT, "clone")
        run(UV, "build", "--quiet", "--out-dir=dist", "clone")  # The wheel comes from the sdist.
        [wheel] = Path(folder).glob("dist/*.whl")
        model = tiny_model.write(Path(folder, "model"))
        for name, source in (("wheel", wheel.as_uri()), ("git", f"git+{ROOT.as_uri()}")):
            if args.only in (None, name):
                check(name, source, model, args.cpu_time)
    sys.exit(bool(failures))


if __name__ == "__main__":
    main()
