"""Records a release: its public surface, and one stored file of each format.

    git worktree add /tmp/release COMMIT
    PYTHONPATH=/tmp/release/src python -m tests.released.record COMMIT

This writes `tests/released/COMMIT/`, and the tests then hold every later Coda to it. Never edit
such a folder, and never record it again with other code: it stands for what users have.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from importlib.metadata import version
from pathlib import Path

from testkit import tiny_model
from testkit.command import coda
from testkit.servers import CODA
from tests.released import service, surface

# People write these three, so the release only reads them.
WRITTEN_BY_PEOPLE = {
    "settings.toml": f"""\
version = 1
model = "org/name"
policy = "coda"
dram = "4MiB"
worker-file = "workers.txt"
api_key_file = "keys.txt"
worker-key = "{service.WORKER_KEY}"
admin-key = "{service.ADMIN_KEY}"
alias = ["claude-*"]
log-format = "json"
max-requests = 100
prefetch = false

[vllm]
max-model-len = 2048
enforce-eager = true
speculative-config = {{ method = "ngram", num_speculative_tokens = 3 }}
""",
    "keys.txt": f"# The team\n{service.USER_KEY} user=Ann Lee\n\nkey-without-a-name\n",
    "workers.txt": "# Rack 1\nhttp://127.0.0.1:8001/v1\n",
}
FLAGS = (
    *("--dram=4MiB", "--disk=disk", "--disk-size=8MiB", "--disk-writes-per-day=1GB"),
    *("--slo-tbt-ms=50", "--hold-ms=500", "--headroom=0.5", "--max-wait-ms=9000", "--no-pause"),
)


def record(folder):
    def store(name, value):
        (folder / name).write_text(json.dumps(value, indent=1) + "\n")

    def store_names(name, names):
        (folder / name).write_text("".join(f"{line}\n" for line in sorted(names)))

    folder.mkdir()
    for name, text in WRITTEN_BY_PEOPLE.items():
        (folder / name).write_text(text)
    (folder / "flags.txt").write_text(coda("flags", *FLAGS))
    trace = folder / "trace.jsonl.gz"
    coda("trace", "generate", "--sessions=3", "-o", trace)
    store("trace-stats.json", json.loads(coda("trace", "stats", trace, "--json")))
    store("settings-read.json", surface.read_settings(folder / "settings.toml"))
    store_names("surface.txt", surface.without_a_server(folder))

    with tempfile.TemporaryDirectory() as scratch:
        tiny_model.write(Path(scratch, service.MODEL), layers=1)
        words = ["profile", service.MODEL, "--quick", "--dram=64MiB", "--disk=.", "--disk-size=1GB"]
        words += [*service.VLLM_FLAGS, f"--output={folder}/profile.json"]
        subprocess.run([*CODA, *words], cwd=scratch, check=True)

    with tempfile.TemporaryDirectory() as scratch, service.serving(folder, Path(scratch)) as served:
        text, _ = service.complete_stored_prompt(served)
        while not list(Path(scratch).glob("disk/*/*.kv")):
            time.sleep(0.1)
        shutil.copytree(Path(scratch, "disk"), folder / "disk")
        versions = {name: version(name) for name in ("vllm", "transformers")}
        store("disk.json", {"greedy_text": text, "versions": versions})
        store("result.json", service.bench(served))
        store_names("served-surface.txt", service.names(served))


if __name__ == "__main__":
    os.environ.update(VLLM_NO_USAGE_STATS="1", VLLM_HOST_IP="127.0.0.1")
    record(Path(__file__).resolve().parent / sys.argv[1])
