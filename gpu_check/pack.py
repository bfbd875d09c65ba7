"""Packs the GPU check for a host with no network: `python -m gpu_check.pack FOLDER`.

The host has PyTorch, Triton, transformers and the few other large packages in `ON_HOST`. All else
is packed at the version that is installed here. Copy the folder's files there and run `run.sh`.
"""

import argparse
import hashlib
import json
import os
import shutil
import subprocess
import tarfile
import tempfile
from collections.abc import Callable, Collection, Iterable
from fnmatch import fnmatch
from importlib import metadata
from itertools import count
from pathlib import Path

from packaging.requirements import Requirement
from packaging.tags import parse_tag
from packaging.utils import canonicalize_name

from benchmarks.simulated.simulations import TRACE
from gpu_check import older_torch
from gpu_check.host import MANIFEST, ROOT, commit

PART_BYTES = 60 << 20
"""An upload may hold 64 MiB, which leaves room for the small files beside a part."""
SOURCES = ("gpu_check", "testkit", "benchmarks", "tests", "pyproject.toml")

ON_HOST = frozenset(
    """torch torchaudio torchvision triton transformers tokenizers huggingface-hub safetensors
    sentencepiece tiktoken regex numpy scipy numba matplotlib pillow opencv-python-headless
    protobuf grpcio ninja setuptools six uvloop""".split()  # noqa: SIM905
)
LEFT_OUT = frozenset(
    """flashinfer-python tilelang nvidia-cudnn-frontend nvidia-cutlass-dsl
    quack-kernels tokenspeed-mla humming-kernels fastsafetensors instanttensor torchcodec
    pynvvideocodec""".split()  # noqa: SIM905
)
"""Large, and for other kernels, loaders and media than the check's. The report names each."""
LEFT_OUT_FILES = {
    "vLLM's kernels for mixtures of experts": ["vllm/_moe_C*"],
    "vLLM's kernels for MLA, sparse and Kimi attention": ["vllm/_flash*", "vllm/_deepselect*"],
    "DeepGEMM": ["vllm/third_party/deep_gemm/*"],
    "the CUDA sources of vLLM's Blackwell attention": ["vllm/third_party/fmha_sm100/cutlass/*"],
    "vLLM's Rust front end": ["vllm/vllm-rs"],
    "Mistral's vocabularies, pycountry's translations and zstandard's PyPy backend": [
        *("mistral_common/data/*", "pycountry/locales/*", "zstandard/_cffi*")
    ],
}


def needed(
    roots: Iterable[str],
    python: str,
    excluded: Collection[str],
    requires: Callable[[str], list[str] | None] = metadata.requires,
) -> set[str]:
    """The distributions that `roots` need under that Python, without what only `excluded` need."""
    target = {"python_version": python, "python_full_version": f"{python}.0"}
    pending, seen = [Requirement(root) for root in roots], set[tuple[str, str]]()
    while pending:
        requirement = pending.pop()
        name = canonicalize_name(requirement.name)
        for extra in ("", *requirement.extras):
            if name not in excluded and (name, extra) not in seen:
                seen.add((name, extra))
                own, environment = map(Requirement, requires(name) or ()), target | {"extra": extra}
                pending += [r for r in own if not r.marker or r.marker.evaluate(environment)]
    return {name for name, _ in seen}


def runs_under(python: str, wheel_file: str) -> bool:
    """Whether a wheel, given by the text of its `WHEEL` file, works under another CPython."""
    lines = (line.removeprefix("Tag:") for line in wheel_file.splitlines() if line[:4] == "Tag:")
    minor = int(python.split(".")[1])
    return any(
        (tag.abi == "none" and tag.interpreter == "py3")
        or tag.interpreter == f"cp3{minor}"
        or (tag.abi == "abi3" and int(tag.interpreter.removeprefix("cp3")) <= minor)
        for line in lines
        for tag in parse_tag(line.strip())
    )


def is_packed(path: str) -> bool:
    """`path` is relative to site-packages. Scripts lie outside it, and name this host's Python."""
    patterns = ["../*", "bin/*", "*.pyc", *(p for each in LEFT_OUT_FILES.values() for p in each)]
    return not any(fnmatch(path, pattern) for pattern in patterns)


def write_parts(files: dict[str, Path], stem: Path, part_bytes: int = PART_BYTES) -> list[Path]:
    """A compressed archive of the files, by their names in it, cut into `STEM.00` and so on."""
    parts = []
    with tempfile.TemporaryFile() as whole:
        with tarfile.open(fileobj=whole, mode="w:gz", compresslevel=6, dereference=True) as archive:
            for name, path in sorted(files.items()):
                archive.add(path, name)
        whole.seek(0)
        for number in count():
            if not (data := whole.read(part_bytes)):
                break
            parts.append(stem.with_name(f"{stem.name}.{number:02}"))
            parts[-1].write_bytes(data)
    return parts


def finish(folder: Path, parts: Iterable[Path]) -> None:
    """Adds the script that unpacks and runs, and the checksums by which it knows every part."""
    sums = (f"{hashlib.sha256(part.read_bytes()).hexdigest()}  {part.name}\n" for part in parts)
    (folder / "SHA256SUMS").write_text("".join(sums))
    shutil.copy(Path(__file__).with_name("run.sh"), folder)


def _install(requirements: list[str], python: str, target: Path) -> dict[str, Path]:
    command = ["uv", "pip", "install", "--quiet", "--no-deps", f"--target={target}"]
    command += [f"--python-version={python}", "--python-platform=x86_64-manylinux_2_28"]
    subprocess.run([*command, *requirements], check=True)
    names = {str(path.relative_to(target)): path for path in target.rglob("*") if path.is_file()}
    return {f"site/{name}": path for name, path in names.items() if is_packed(name)}


def _libraries(python: str, scratch: Path) -> dict[str, Path]:
    """The installed files. What was compiled for this Python alone is fetched for the host's."""
    files, fetched = {}, []
    for name in needed(["coda-serve[vllm]"], python, ON_HOST | LEFT_OUT) - {"coda-serve"}:
        installed = metadata.distribution(name)
        if runs_under(python, installed.read_text("WHEEL") or ""):
            own = (path for path in installed.files or () if is_packed(str(path)))
            files |= {f"site/{path}": Path(path.locate()) for path in own}
        else:
            fetched.append(f"{name}=={installed.version}")
    return files | (_install(fetched, python, scratch) if fetched else {})


def _coda(python: str, scratch: Path) -> dict[str, Path]:
    files = _install(["--reinstall", str(ROOT)], python, scratch / "site")
    listing = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", *SOURCES]
    names = os.fsdecode(subprocess.check_output(listing, cwd=ROOT)).split("\0")
    files |= {f"coda/{name}": ROOT / name for name in names if (ROOT / name).is_file()}
    stand_ins = [older_torch.STAND_IN, *(f"Left out of the pack: {x}." for x in LEFT_OUT_FILES)]
    written = {
        MANIFEST: json.dumps({"version": 1, "commit": commit(), "stand_ins": stand_ins}),
        "gpu_check-1.dist-info/METADATA": "Metadata-Version: 2.1\nName: gpu-check\nVersion: 1\n",
        "gpu_check-1.dist-info/entry_points.txt": (
            f"[vllm.general_plugins]\nolder_torch = {older_torch.__name__}:install\n"
        ),
    }
    for name, text in written.items():
        files[f"coda/{name}"] = path = scratch / Path(name).name
        path.write_text(text)
    if TRACE.exists():
        files[str(TRACE.relative_to(ROOT.parent))] = TRACE
    return files


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m gpu_check.pack", description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--python", default="3.12", choices=["3.11", "3.12", "3.13", "3.14"])
    parser.add_argument(
        "--keep-libraries", action="store_true", help="pack only Coda anew, after a change to it"
    )
    args = parser.parse_args()
    folder, libraries = args.folder, sorted(args.folder.glob("libraries.tar.gz.*"))
    if args.keep_libraries and not libraries:
        parser.error(f"{folder} holds no libraries to keep")
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        if not args.keep_libraries:
            for part in libraries:
                part.unlink()
            files = _libraries(args.python, scratch / "libraries")
            libraries = write_parts(files, folder / "libraries.tar.gz")
        parts = libraries + write_parts(_coda(args.python, scratch), folder / "coda.tar.gz")
    finish(folder, parts)
    for part in parts:
        print(f"{part.stat().st_size / 2**20:5.1f} MiB  {part}")
    if not TRACE.exists():
        print(f"There is no {TRACE}, so the check will replay the generated workload.")
    print(f"Copy every file of {folder} into one folder on the host, and run `bash run.sh` there.")


if __name__ == "__main__":
    main()
