"""The history with ten million requests in it: how soon it answers, and what it adds to latency.

    python -m benchmarks.gateway.history fill FILE      # 5 GB
    python -m benchmarks.gateway.history measure FILE

The requests are spread over 30 days, 200 users and 16 workers. Latency is measured as in
`routers.py`, beside a gateway whose history is in memory and one whose history is unhooked.
"""

import argparse
import contextlib
import json
import sqlite3
import subprocess
import sys
import time
import urllib.request
from datetime import UTC, datetime, timedelta
from pathlib import Path

from benchmarks.gateway import rig, routers
from coda.gateway.config import HistoryConfig
from coda.gateway.history import file
from coda.gateway.history.figures import STEPS_S
from coda.gateway.history.record import ID_TIME_SHIFT, Record
from coda.gateway.history.search import key_of
from coda.gateway.history.store import Store
from testkit.servers import CODA, free_port

DAYS, NUM_USERS, NUM_WORKERS = 30, 200, 16
KNOWN_ID = "the-one-to-find"
UNHOOKED = """
from coda.cli.main import main
from coda.gateway.history.ledger import Ledger
from coda.gateway.workers.events import Observer
for event in vars(Observer):
    if not event.startswith("_"):
        setattr(Ledger, event, getattr(Observer, event))
main()
"""
TYPICAL = Record(
    id=0,
    team="a team",
    client="claude-code",
    model="Qwen/Qwen3-Coder-30B-A3B-Instruct",
    endpoint="messages",
    is_stream=True,
    status=200,
    preset="coda",
    mode="active",
    reason="affinity",
    num_attempts=1,
    duration_ms=8450,
    parts_ms={"upload": 4, "intake": 60, "memory": 900, "prefill": 380, "decode": 7100},
    first_token_ms=1340,
    allowed_first_token_ms=5000,
    allowed_ms_per_token=100.0,
    met_slo=True,
    prompt_tokens=64_000,
    cached_tokens=62_000,
    reused_tokens={"gpu": 62_000},
    output_tokens=300,
    gpu_ms=910.5,
    tools=["Bash"],
)
VARYING = {
    "id": f"at << {ID_TIME_SHIFT} | n % 1024",
    "arrived_ms": "at",
    "request_id": "lower(hex(randomblob(16)))",
    "response_id": "'chatcmpl-' || lower(hex(randomblob(16)))",
    "user_id": f"printf('%016x', n % {NUM_USERS})",
    "user": f"'user ' || (n % {NUM_USERS})",
    "session": f"printf('%016x-%032x', n % {NUM_USERS}, n / 10000)",
    "worker": f"'http://10.0.0.' || (n % {NUM_WORKERS}) || ':8000'",
    "request_key": "random() >> 32",
    "response_key": "CASE WHEN n % 3 = 0 THEN random() >> 32 END",
    "is_notable": "n % 19 = 0",
}


def numbers(name: str, count: str) -> str:
    return f"{name}(n) AS (SELECT 0 UNION ALL SELECT n + 1 FROM {name} WHERE n + 1 < {count})"


def fill(path: Path, num_requests: int) -> None:
    """With SQL, because Python would take ten times as long."""
    if path.exists():
        sys.exit(f"{path} exists. Name a new file.")
    Store(path, HistoryConfig().days * 86400, HistoryConfig().max_bytes).close(is_sound=True)
    db, now = sqlite3.connect(path, isolation_level=None), int(time.time())
    db.executescript("PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF")
    indexes = db.execute(
        "SELECT name, sql FROM sqlite_schema WHERE type = 'index' AND sql NOT NULL"
    )
    for name, _ in (indexes := indexes.fetchall()):
        db.execute(f"DROP INDEX {name}")
    values = {name: getattr(TYPICAL, name) for name in file.COLUMNS}
    values |= {name: json.dumps(values[name], separators=",:") for name in file.JSON_COLUMNS}
    columns = (VARYING.get(name, f":{name}") for name in file.COLUMNS + file.SEARCH_COLUMNS)
    arrival = f"{(now - DAYS * 86400) * 1000} + n * {DAYS * 86_400_000} / :count"
    db.execute(
        f"WITH {numbers('rows', ':count')} INSERT INTO requests SELECT {', '.join(columns)} FROM "
        f"(SELECT n, {arrival} AS at FROM rows)",
        {**values, "count": num_requests},
    )
    db.execute(
        "UPDATE requests SET request_id = ?, request_key = ? "
        "WHERE id = (SELECT min(id) FROM requests)",
        [KNOWN_ID, key_of(KNOWN_ID)],
    )
    for _, statement in indexes:
        db.execute(statement)
    _fill_sums(db, now, num_requests // DAYS // NUM_USERS)
    db.close()


def _fill_sums(db: sqlite3.Connection, now: int, each: int) -> None:
    """As many rows as the gateway would have made, with 60 counts for each worker and step."""
    db.execute(
        f"""WITH {numbers("d", str(DAYS))}, {numbers("u", str(NUM_USERS))} INSERT INTO days
        SELECT {now // 86400} - d.n, printf('%016x', u.n), 'user ' || u.n, 'a team', ?,
            'interactive', {each}, 0, {each // 10}, {each * 8450}, {each * 64_000}, {each * 62_000},
            {each * 300}, {each * 910}, 0, 0 FROM d, u""",
        [TYPICAL.model],
    )
    db.execute(
        f"WITH {numbers('w', str(NUM_WORKERS))} INSERT INTO sources SELECT n, {now}, "
        "'http://10.0.0.' || n || ':8000', 'coda', 'active', ?, 'interactive' FROM w",
        [TYPICAL.model],
    )
    names = ["requests", "met", "missed", "output", "prompt", "cached", "tasks", "task_ms"]
    names += [f"{histogram}:{number}" for histogram in ("task", "ttft") for number in range(30, 56)]
    for step, kept_s in STEPS_S.items():
        num_steps = int(min(kept_s, DAYS * 86400)) // step
        db.execute(
            f"WITH {numbers('t', str(num_steps))} INSERT INTO figures "
            f"SELECT {step}, ({now // step - num_steps} + n) * {step}, sources.id, value, 1 "
            "FROM t CROSS JOIN sources CROSS JOIN json_each(?)",
            [json.dumps(sorted(names)[:: 1 if step > 60 else 3])],
        )


def seconds_of(call) -> float:
    began = time.perf_counter()
    call()
    return time.perf_counter() - began


def measure(path: Path, num_requests: int) -> None:
    commands = {
        "in the file": [*CODA, "gateway", f"--history={path}"],
        "in memory": [*CODA, "gateway"],
        "unhooked": [sys.executable, "-c", UNHOOKED, "gateway"],
    }
    with contextlib.ExitStack() as stack:
        direct, urls = stack.enter_context(rig.mock_workers())
        ports = {}
        for name, command in commands.items():
            port = ports[name] = free_port()
            flags = [f"--port={port}", *(f"--worker={url}" for url in urls)]
            stack.enter_context(rig.running([*command, *flags], port))
        url = f"http://127.0.0.1:{ports['in the file']}"
        long_ago = f"{datetime.now(UTC) - timedelta(DAYS // 2):%Y-%m-%dT%H:%MZ}"
        print(f"{path.stat().st_size / 1e9:.1f} GB. Seconds for each whole command or call:")
        for words in (
            ("why", "--help"),
            ("why", KNOWN_ID),
            ("why", "--user=user 7", f"--at={long_ago}"),
            ("usage", "--by=user,team,model,day"),
        ):
            command = [*CODA, *words, f"--url={url}"]
            took_s = seconds_of(lambda c=command: subprocess.check_output(c))
            print(f"  {took_s:5.2f}  coda {' '.join(words)}")
        for query in (
            "span_s=900",
            "span_s=86400",
            f"span_s={DAYS * 86400}",
            "find=nothing&span_s=86400",
        ):
            state = f"{url}/dashboard/state?{query}"
            print(f"  {seconds_of(lambda s=state: urllib.request.urlopen(s).read()):5.2f}  {state}")
        for title, num_bytes in (("400 KB", 400_000), ("1 KB", 1000)):
            found = routers.latencies_ms(
                ports | {"direct": direct.port}, num_bytes, num_requests, True
            )
            added = {name: found[name] - found["direct"] for name in ports}
            print(f"{title}: added ms at p50 and p99, and the ratios to the unhooked gateway's")
            for name, ms in added.items():
                ratios = ms / added["unhooked"]
                print(f"  {name:12} {ms[0]:5.2f} {ms[1]:5.2f}   {ratios[0]:5.2f} {ratios[1]:5.2f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("action", choices=["fill", "measure"])
    parser.add_argument("file", type=Path)
    parser.add_argument("--stored", type=int, default=10_000_000)
    parser.add_argument("--requests", type=int, default=1500)
    options = parser.parse_args()
    if options.action == "fill":
        fill(options.file, options.stored)
    else:
        measure(options.file, options.requests)
