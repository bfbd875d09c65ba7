import asyncio
import json
import signal
import socket
import sys
from asyncio.subprocess import PIPE

from tests.bench.mocks import mock_server

SMALL = ("--agents", "2", "--scale", "0.002", "--output-scale", "0.01", "--max-gap", "0")


async def start(url, *flags):
    command = (sys.executable, "-m", "coda.cli", "bench", "--url", url, *SMALL, *flags)
    return await asyncio.create_subprocess_exec(*command, stdout=PIPE, stderr=PIPE)


async def finish(process):
    stdout, stderr = await asyncio.wait_for(process.communicate(), 60)
    return process.returncode, stdout.decode(), stderr.decode()


async def test_json_is_one_versioned_object_and_needs_no_trace():
    async with mock_server() as mock:
        code, stdout, stderr = await finish(await start(mock.url, "--duration", "2", "--json"))
    result = json.loads(stdout)
    assert (code, stderr) == (0, "")
    assert (result["version"], result["simulated"], result["failed"]) == (1, False, 0)
    for key in ("requests", "output_tps", "request_rps", "useful_tps", "longest_wait_s", "wall_s"):
        assert result[key] > 0
    for key in ("ttft_s", "tbt_s", "e2e_s"):
        assert list(result[key]) == ["mean", "p50", "p95", "max"]
    assert list(result["reuse"]) == ["total", "gpu", "dram", "disk", "recomputed"]
    assert 0 < result["decode_concurrency"] + result["queue_length"] <= 2
    assert 0 <= result["slo_attainment"] <= 1
    assert result["slo_tps"] <= result["output_tps"]


async def test_ctrl_c_prints_the_table_so_far():
    async with mock_server() as mock:
        process = await start(mock.url, "--duration", "600")
        async with asyncio.timeout(60):
            while len(mock.seen) < 5:
                await asyncio.sleep(0.05)
        process.send_signal(signal.SIGINT)
        code, stdout, _ = await finish(process)
    assert code == 130
    assert "Time to first token" in stdout
    assert "Stopped early" in stdout


async def test_unreachable_url_ends_in_one_line():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{unused.getsockname()[1]}"
        code, stdout, stderr = await finish(await start(url))
    assert (code, stdout, stderr.count("\n")) == (1, "", 1)
    assert f"Cannot reach {url}: connection refused" in stderr


async def test_too_few_open_files_is_not_blamed_on_the_server():
    async with mock_server() as mock:
        command = f"ulimit -n 100; {sys.executable} -m coda.cli bench --url {mock.url} --agents 500"
        process = await asyncio.create_subprocess_shell(command, stdout=PIPE, stderr=PIPE)
        code, _, stderr = await finish(process)
    assert (code, mock.seen) == (1, [])
    assert "ulimit -n" in stderr
