"""What worked with a release still works: names may be added, and none may be removed."""

import gzip
import json
from importlib.metadata import version
from pathlib import Path

import msgspec
import pytest

from coda.costs import profile as profiles
from testkit.command import coda
from tests.released import service, surface

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/surface.txt"))


@pytest.fixture(scope="module", params=RELEASES, ids=lambda folder: folder.name)
def release(request):
    return request.param


def stored(release, name):
    return json.loads((release / name).read_text())


def removed(listing, names):
    unlisted = set(listing.read_text().splitlines()) - set(names)
    return sorted(line for line in unlisted if not surface.is_accepted_choice(line))


def only_what_is_in(old, new):
    """`new` without the keys that were added after `old` was written."""
    if isinstance(old, dict) and isinstance(new, dict):
        return {key: only_what_is_in(old[key], new[key]) for key in old if key in new}
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        return list(map(only_what_is_in, old, new))
    return pytest.approx(new) if isinstance(new, float) else new


def assert_kept(old, new):
    assert only_what_is_in(old, new) == old


def test_no_command_flag_variable_plugin_name_or_printed_key_is_removed(release):
    assert removed(release / "surface.txt", surface.without_a_server(release)) == []


def test_a_removed_flag_is_noticed_and_an_added_one_is_not(release, monkeypatch):
    def scale(number: int = 0, address: str = ""):
        """It has lost --url."""

    listing = release / "surface.txt"
    before = set(removed(listing, surface.command_line()))
    [command] = (c for c in surface.app.registered_commands if c.callback.__name__ == "scale")
    monkeypatch.setattr(command, "callback", scale)
    after = set(removed(listing, surface.command_line()))
    assert after - before == {"flag coda scale --url", "argument coda scale 1"}
    assert surface.is_accepted_choice("choice coda serve --routing session")
    assert not surface.is_accepted_choice("choice coda serve --routing random")


def test_a_stored_trace_keeps_every_round_and_its_statistics(release):
    trace = release / "trace.jsonl.gz"
    _, *old_rounds = map(json.loads, gzip.decompress(trace.read_bytes()).splitlines())
    _, *new_rounds = map(json.loads, coda("trace", "convert", trace).splitlines())
    assert_kept(old_rounds, new_rounds)
    statistics = json.loads(coda("trace", "stats", trace, "--json"))
    assert_kept(stored(release, "trace-stats.json"), statistics)


def test_a_stored_profile_keeps_every_cost_and_can_be_simulated(release):
    path = release / "profile.json"
    old = stored(release, path.name)
    del old["version"]  # Reading may migrate it.
    assert_kept(old, json.loads(msgspec.json.encode(profiles.read(path))))
    small = "--scale=0.005", "--output-scale=0.1", "--warmup=0", "--duration=2", "--agents=2"
    printed = coda("simulate", release / "trace.jsonl.gz", "--setup", path, *small, "--json")
    assert json.loads(printed)["output_tps"] > 0


def test_a_stored_settings_file_means_what_it_did(release):
    read = surface.read_settings(release / "settings.toml")
    assert_kept(stored(release, "settings-read.json"), read)


@pytest.mark.live
class TestServedFromTheStoredFiles:
    """The stored flags start the worker. The settings, key and worker files start the gateway."""

    @pytest.fixture(scope="class")
    @classmethod
    def served(cls, release, tmp_path_factory):
        with service.serving(release, tmp_path_factory.mktemp("released")) as served:
            yield served

    def test_the_disk_tier_restores_the_stored_chunk(self, release, served):
        disk = stored(release, "disk.json")
        if any(version(name) != wanted for name, wanted in disk["versions"].items()):
            pytest.skip(f"the disk tier's files are bound to {disk['versions']}")
        assert service.complete_stored_prompt(served) == (disk["greedy_text"], 32)

    def test_the_key_file_admits_and_names_its_users(self, served):
        body = {"model": "tiny", "prompt": "w5", "max_tokens": 1}
        for key, status in ((service.USER_KEY, 200), ("key-without-a-name", 200), ("Ann", 401)):
            assert service.call(served.gateway, "POST", "/v1/completions", body, key)[0] == status
        assert '"user": "Ann Lee"' in served.gateway.output()

    def test_a_result_has_the_version_and_the_keys_of_the_stored_one(self, release, served):
        old, new = stored(release, "result.json"), service.bench(served)
        assert set(surface.json_keys(old, "")) <= set(surface.json_keys(new, ""))
        assert new["version"] == old["version"]

    def test_no_route_header_metric_or_served_key_is_removed(self, release, served):
        assert removed(release / "served-surface.txt", service.names(served)) == []
