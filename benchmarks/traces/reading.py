"""Time and memory to read a 1 GB log, beside a bare pass that only parses each line.

    python benchmarks/traces/reading.py LOG

LOG is a small log of Claude Code or Codex. It is repeated, with new identifiers, to fill 1 GB.
"""

import json
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

SIZE_BYTES = 10**9
IDENTIFIER = re.compile(rb'("(?:id|uuid|sessionId|tool_use_id|call_id)": ?")')
BARE_PASS = "import json, sys\nfor line in open(sys.argv[1]): json.loads(line)"


def measure(*arguments):
    """Seconds, peak resident MB and output of a Python process."""
    started = time.perf_counter()
    process = subprocess.Popen([sys.executable, *arguments], stdout=subprocess.PIPE)
    output = process.stdout.read()
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0
    return time.perf_counter() - started, usage.ru_maxrss * 1024 / 1e6, output


def main():
    template = IDENTIFIER.sub(rb"\1\0", Path(sys.argv[1]).read_bytes())
    with tempfile.NamedTemporaryFile(suffix=".jsonl") as log:
        while log.tell() < SIZE_BYTES:
            log.write(template.replace(b"\0", b"%x" % log.tell()))
        log.flush()
        bare_s, _, _ = measure("-c", BARE_PASS, log.name)
        seconds, megabytes, output = measure("-m", "coda.cli", "trace", "stats", "--json", log.name)
    print(
        f"{json.loads(output)['rounds']:,} rounds in {seconds:.1f} s and {megabytes:.0f} MB: "
        f"{seconds / bare_s:.2f} of the time that json.loads alone takes ({bare_s:.1f} s)"
    )


if __name__ == "__main__":
    main()
