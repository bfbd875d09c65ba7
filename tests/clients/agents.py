"""Running a real coding agent offline, with an emptied environment and a throwaway home."""

import asyncio
import contextlib
import os
import shlex
import shutil
import signal
import sys
from pathlib import Path

from tests.gateway.answers import Turn

AGENTS = ("claude", "codex", "opencode", "mini")
KEY = "made-up-key"
TASK = "Append three lines to notes.txt."
COMMANDS = [f"echo line-{number} | tee -a notes.txt" for number in range(3)]
LAST_WORDS = "All three lines are written."

_OFFLINE = {
    "claude": dict.fromkeys(
        (
            "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC",
            "DISABLE_TELEMETRY",
            "DISABLE_AUTOUPDATER",
            "DISABLE_ERROR_REPORTING",
        ),
        "1",
    ),
    "codex": {},
    "opencode": {
        f"OPENCODE_DISABLE_{what}": "1"
        for what in ("AUTOUPDATE", "MODELS_FETCH", "LSP_DOWNLOAD", "DEFAULT_PLUGINS", "SHARE")
    },
    "mini": {
        "MSWEA_CONFIGURED": "true",
        "MSWEA_COST_TRACKING": "ignore_errors",
        "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    },
}
_CODEX_OFFLINE = """
check_for_update_on_startup = false
analytics.enabled = false
feedback.enabled = false
features.plugins = false
"""
_CONNECT = f"{shlex.quote(sys.executable)} -m coda.cli connect"
_SCRIPTS = {
    "claude": f"""
        settings=$({_CONNECT} claude --url $URL)
        eval "$settings"
        claude --print "$TASK" --allowedTools Bash""",
    "codex": f"""
        mkdir ~/.codex
        {_CONNECT} codex --url $URL > ~/.codex/config.toml
        echo {shlex.quote(_CODEX_OFFLINE)} >> ~/.codex/config.toml
        codex exec --skip-git-repo-check --sandbox danger-full-access "$TASK" """,
    "opencode": f"""
        {_CONNECT} opencode --url $URL > opencode.json
        opencode run "$TASK" """,
    "mini": """
        export HOSTED_VLLM_API_BASE=$URL/v1 HOSTED_VLLM_API_KEY=$CODA_API_KEY
        mini --model hosted_vllm/mock --task "$TASK" --yolo --exit-immediately""",
}


def shell_call(agent, command):
    return {
        "claude": ("Bash", {"command": command}),
        "codex": ("exec_command", {"cmd": command}),
        "opencode": ("bash", {"command": command, "description": "Append a line"}),
        "mini": ("bash", {"command": command}),
    }[agent]


def next_turn(agent, seen):
    """The model's part: run each command that the conversation does not show yet, then stop."""
    if not seen.json.get("tools"):
        return Turn("A title")
    for command in COMMANDS:
        if command.encode() not in seen.body:
            return Turn("Writing.", [shell_call(agent, command)])
    if agent == "mini":
        return Turn(LAST_WORDS, [shell_call(agent, "echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT")])
    return Turn(LAST_WORDS)


async def run_agent(agent, programs, url, folder):
    """Sets it up from `coda connect`, runs the task in `folder`, and returns its output."""
    home, log = folder / "home", folder / "home/agent.log"
    home.mkdir()
    path = [*programs, Path(shutil.which("node")).parent, "/usr/bin", "/bin"]
    environment = {
        "HOME": str(home),
        "TMPDIR": str(home),
        "PATH": os.pathsep.join(map(str, path)),
        # Whatever the offline switches miss goes to the gateway, which refuses it.
        "HTTPS_PROXY": url,
        "NO_PROXY": "127.0.0.1",
        "CODA_API_KEY": KEY,
        "URL": url,
        "TASK": TASK,
        **_OFFLINE[agent],
    }
    with log.open("w") as output:
        process = await asyncio.create_subprocess_exec(
            *("bash", "-ec", _SCRIPTS[agent]),
            cwd=folder,
            env=environment,
            stdin=asyncio.subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
    try:
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(process.wait(), 150)
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
    assert await process.wait() == 0, log.read_text()
    return log.read_text()
