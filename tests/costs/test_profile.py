import json
from pathlib import Path

import pytest

from coda.costs import profile as profiles
from coda.costs.curve import Curve
from coda.costs.decode import DecodeCosts, DraftingCosts
from coda.errors import UserError

VERSION_1 = Path(__file__).with_name("profile-v1.json")
"""As `coda profile` wrote it. It must open in every later release."""


def test_version_1_opens_whole(tmp_path):
    profile = profiles.read(VERSION_1)
    assert profile.restore and profile.load and profile.attention
    profiles.write(profile, tmp_path / "copy.json")
    assert json.loads((tmp_path / "copy.json").read_text()) == json.loads(VERSION_1.read_text())


def test_a_profile_saved_on_windows_reads_the_same(tmp_path):
    (tmp_path / "p.json").write_text(VERSION_1.read_text(), encoding="utf-8-sig", newline="\r\n")
    assert profiles.read(tmp_path / "p.json") == profiles.read(VERSION_1)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda text: text[:300], "is damaged: .*truncated"),
        (lambda text: "", "is damaged"),
        (lambda text: "[]", "is damaged: Expected `object`"),
        (lambda text: '{"a":' * 100_000, "is damaged"),
        (lambda text: text + " " * profiles.MAX_BYTES, "over 16 MiB"),
        (lambda text: text.replace("coda-profile", "other"), "not a Coda profile"),
        (lambda text: text.replace('"version": 1', '"version": 3'), "version 3. Upgrade"),
        (lambda text: text.replace('"times_ms": [', '"times_ms": [1e9,', 1), "one time for each"),
        (lambda text: text.replace('"prefill"', '"refill"'), "missing required field `prefill`"),
    ],
)
def test_damage_is_named(tmp_path, damage, message):
    (tmp_path / "p.json").write_text(damage(VERSION_1.read_text()))
    with pytest.raises(UserError, match=rf"p\.json.*{message}"):
        profiles.read(tmp_path / "p.json")


def test_each_configuration_has_its_own_file(tmp_path):
    one = {"model": "../org/name", "dtype": "float32"}
    paths = {profiles.stored_path(tmp_path, c) for c in (one, {**one, "dtype": "bfloat16"})}
    assert len(paths) == 2 and {path.parent for path in paths} == {tmp_path}


def test_the_costs_of_drafts_are_fitted_from_steps_that_verify_them():
    truth = DraftingCosts(Curve((1, 8, 64), (10, 12, 40)), 0.002, 0.3, ms_per_draft_pair=0.0004)
    plain = DecodeCosts(Curve((1, 8), (10, 12)), 0.002, 0.3)
    short = [(rows, truth.rows(8 * rows)) for rows in (1, 2, 8)]
    batches = [[4000] * 4, [8000, 500], [8000]]
    long = [(lengths, truth.step_ms(lengths, [7] * len(lengths))) for lengths in batches]
    fitted = DraftingCosts.fit_drafts(plain, 7, short, long)
    for drafts in ([], [3] * 6):
        assert fitted.step_ms([900] * 6, drafts) == pytest.approx(truth.step_ms([900] * 6, drafts))
