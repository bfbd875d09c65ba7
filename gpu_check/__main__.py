"""Proves Coda on this host's first GPU, or as far as it can be without one."""

import argparse
import os
import shutil
import signal
import sys
from math import inf
from pathlib import Path

from coda.fleet import devices
from gpu_check import host, runner
from gpu_check.report import Report, StageReport
from gpu_check.runner import Stage

BUDGET_S = 560
"""On a GPU. It leaves time to unpack and to clean up within ten minutes."""
CPU_SLOWDOWN = 8
"""Multiplies each stage's limit without a card, where there is no limit on the whole."""
MAX_JOBS = 8
MODELS = ("hybrid", "full")
COMPILES_FOR_H100 = ("tests/kernels/test_gpu.py", "-k", "compiles and 90")
"""With the heads of both models."""
PLANS = ("balanced", "whole", "cohorts")
DRAFTING = ("balanced", "suffix")


def stages(folder: Path, *, has_gpu: bool) -> list[Stage]:
    """The most valuable first: wrong tokens, then speed."""

    def stage(name: str, limit_s: int, *call: str, **fields) -> Stage:
        command = [sys.executable, "-m", "gpu_check.stages", name, str(folder), *call]
        limit_s *= 1 if has_gpu else CPU_SLOWDOWN
        return Stage(name=name, command=command, limit_s=limit_s, **fields)

    rehearsal = {"skip_reason": "It rehearses for a card, and here is one." * has_gpu}
    return [
        *(stage(f"{model}-stock", 240, "equality:stock", model) for model in MODELS),
        stage("kernel", 240, "kernel:launched_tests", "tests/kernels/gpu_checks.py"),
        stage("backends", 240, "kernel:launched_tests", "tests/engine/attention/gpu_checks.py"),
        stage("tunings", 180, "kernel:check_tunings"),
        stage("drafter", 120, "kernel:launched_tests", "tests/kernels/suffix_checks.py"),
        *(
            stage(
                f"{model}-drafts", 200, "equality:coda", model, *DRAFTING, after=[f"{model}-stock"]
            )
            for model in MODELS
        ),
        *(
            stage(f"{model}-{plan}", 200, "equality:coda", model, plan, after=[f"{model}-stock"])
            for plan in PLANS
            for model in MODELS
        ),
        stage("full-audit", 200, "equality:audit", "full", after=["full-stock"]),
        stage(
            "drafts-audit", 200, "equality:audit", "hybrid", "", "suffix", after=["hybrid-stock"]
        ),
        stage("hybrid-audit", 120, "equality:audit", "hybrid", "served", is_exclusive=True),
        stage("attention", 100, "kernel:benchmark", is_exclusive=True),
        stage("verdict", 130, "kernel:start_up_check", is_exclusive=True),
        stage("sweep", 90, "kernel:sweep_tunings", is_exclusive=True),
        stage("profile", 120, "replay:profile", is_exclusive=True),
        stage("replay", 180, "replay:replay", is_exclusive=True),
        stage("imports", 60, "rehearsal:imports", **rehearsal),
        stage("compile", 60, "kernel:tests", *COMPILES_FOR_H100, **rehearsal),
    ]


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m gpu_check", description=__doc__)
    add = parser.add_argument
    add("only", nargs="*", metavar="STAGE", help="run only these, on what an earlier run has left")
    add(
        "--folder",
        type=Path,
        default=Path("build/gpu-check"),
        help="for the report, logs and models",
    )
    add("--report", type=Path, help="default: report.json in the folder")
    add("--jobs", type=int, help="stages at a time; default: one for every two cores")
    add("--budget", type=float, metavar="SECONDS", help=f"default: {BUDGET_S} on a GPU")
    args = parser.parse_args()

    folder, card = args.folder.resolve(), host.card()
    chosen = stages(folder, has_gpu=bool(card))
    names = [stage.name for stage in chosen]
    if unknown := [name for name in args.only if name not in names]:
        parser.error(f"there is no stage {unknown[0]!r}. Choose from {', '.join(names)}")
    if args.jobs is not None and args.jobs < 1:
        parser.error("--jobs must be 1 or more")
    for own in (folder / "logs", folder / "work"):
        if own.exists() and not args.only:
            if not (own / ".gpu-check").exists():
                parser.error(f"{own} is not from an earlier check. Choose another --folder")
            shutil.rmtree(own)
        if not own.exists():
            own.mkdir(parents=True)
            (own / ".gpu-check").touch()

    report = Report(card=card, versions=host.versions(), stand_ins=host.stand_ins())
    _set_environment(folder, has_gpu=bool(card))
    path = args.report or folder / "report.json"
    path.parent.mkdir(parents=True, exist_ok=True)
    print(f"Checking Coda on {card or 'the CPU: there is no card'}. Logs: {folder / 'logs'}")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # The stages end with us.
    runner.run(
        [stage for stage in chosen if stage.name in (args.only or names)],
        report,
        report_path=path,
        folder=folder / "logs",
        jobs=args.jobs or min(MAX_JOBS, max(1, len(os.sched_getaffinity(0)) // 2)),
        budget_s=args.budget or (BUDGET_S if card else inf),
        on_end=_show,
    )
    verdict = "Every stage passed" if report.ok else "Some stages did NOT pass"
    print(f"{verdict}{'' if card else ', and nothing ran on a GPU'}. Report: {path}")
    return 0 if report.ok else 1


def _set_environment(folder: Path, *, has_gpu: bool) -> None:
    """For every stage. None reaches the network, or reads or writes the user's profiles."""
    os.environ.update(
        CODA_HOME=str(folder / "work" / "home"),
        HF_HUB_OFFLINE="1",
        VLLM_NO_USAGE_STATS="1",
        VLLM_HOST_IP="127.0.0.1",
        PYTHONUNBUFFERED="1",
        PATH=f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",  # For ninja.
    )
    if has_gpu:
        os.environ["CUDA_VISIBLE_DEVICES"] = devices.gpus()[0].name
        os.environ.setdefault("OMP_NUM_THREADS", "2")


def _show(stage: StageReport) -> None:
    print(f"{stage.result:<10}{stage.name:<17}{stage.seconds:5.0f} s  {stage.detail}", flush=True)


if __name__ == "__main__":
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        sys.exit(130)
