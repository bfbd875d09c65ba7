"""Running a real coding agent offline, with an emptied environment and a throwaway home."""

import asyncio
import contextlib
import os
import shlex
import shutil
import signal
from pathlib import Path

from tests.gateway.answers import Turn

AGENTS = ("claude", "codex", "opencode", "qwen", "cline", "mini")
"""Those that call tools. Aider does not."""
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
    "qwen": {},
    "cline": {
        "CLINE_TELEMETRY_DISABLED": "1",
        "CLINE_NO_AUTO_UPDATE": "1",
        "CLINE_SESSION_BACKEND_MODE": "local",
    },
    "aider": {
        "AIDER_ANALYTICS": "false",
        "AIDER_CHECK_UPDATE": "false",
        "AIDER_SHOW_RELEASE_NOTES": "false",
        "LITELLM_LOCAL_MODEL_COST_MAP": "True",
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
_QWEN_OFFLINE = (
    '{"privacy": {"usageStatisticsEnabled": false}, "general": {"enableAutoUpdate": false}}'
)
_CONNECT = 'curl -fsS -H "Authorization: Bearer $CODA_API_KEY" $URL/connect'
_SETUPS = {
    "claude": f'settings=$({_CONNECT}/claude); eval "$settings"',
    "codex": f"""
        mkdir -p ~/.codex
        {_CONNECT}/codex > ~/.codex/config.toml
        echo {shlex.quote(_CODEX_OFFLINE)} >> ~/.codex/config.toml""",
    "opencode": f"{_CONNECT}/opencode > opencode.json",
    "qwen": f"""
        mkdir -p ~/.qwen
        {_CONNECT}/qwen > ~/.qwen/settings.json
        echo {shlex.quote(_QWEN_OFFLINE)} > ~/offline.json
        export QWEN_CODE_SYSTEM_SETTINGS_PATH=~/offline.json
        unset HTTP_PROXY HTTPS_PROXY  # It ignores NO_PROXY.""",
    "cline": f"""
        mkdir -p ~/.cline/data/settings
        {_CONNECT}/cline > ~/.cline/data/settings/providers.json
        export OPENAI_API_KEY=$CODA_API_KEY""",
    # With a list of models' prices in its cache, Aider does not look for one.
    "aider": f"""
        mkdir -p ~/.aider/caches
        echo '{{"none": {{}}}}' > ~/.aider/caches/model_prices_and_context_window.json
        settings=$({_CONNECT}/aider); eval "$settings" """,
    "mini": "export HOSTED_VLLM_API_BASE=$URL/v1 HOSTED_VLLM_API_KEY=$CODA_API_KEY",
}
START = {
    "claude": 'claude --print "$TASK" --permission-mode default --allowedTools Bash',
    "codex": 'codex exec --skip-git-repo-check --sandbox danger-full-access "$TASK"',
    "opencode": 'opencode run "$TASK"',
    "qwen": 'qwen --yolo "$TASK"',
    "cline": 'cline --act --auto-approve true "$TASK"',
    "aider": 'aider --no-git --yes-always --message "$TASK" notes.txt',
    "mini": 'mini --model hosted_vllm/mock --task "$TASK" --yolo --exit-immediately',
}


def shell_call(agent, command):
    return {
        "claude": ("Bash", {"command": command}),
        "codex": ("exec_command", {"cmd": command}),
        "opencode": ("bash", {"command": command, "description": "Append a line"}),
        "qwen": ("run_shell_command", {"command": command, "is_background": False}),
        "cline": ("run_commands", {"commands": [command]}),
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


async def run_agent(agent, programs, url, folder, command=None):
    """Sets it up from `/connect`, runs `command` or the task in `folder`, and returns the log."""
    home, log = folder / "home", folder / "home/agent.log"
    home.mkdir(exist_ok=True)
    path = [*programs, Path(shutil.which("node")).parent, "/usr/bin", "/bin"]
    environment = {
        "HOME": str(home),
        "TMPDIR": str(home),
        "PATH": os.pathsep.join(map(str, path)),
        # Whatever the offline switches miss goes to the gateway, which refuses it.
        "HTTPS_PROXY": url,
        "HTTP_PROXY": url,
        "NO_PROXY": "127.0.0.1",
        "CODA_API_KEY": KEY,
        "URL": url,
        "TASK": TASK,
        **_OFFLINE[agent],
    }
    with log.open("w") as output:
        process = await asyncio.create_subprocess_exec(
            *("bash", "-ec", f"{_SETUPS[agent]}\n{command or START[agent]}"),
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
