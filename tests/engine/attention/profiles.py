"""Made-up profiles that force a choice of attention plan."""

from dataclasses import fields

from coda.costs import profile as profiles
from coda.costs.attention import (
    NUM_CUT_FEATURES,
    AttentionProfile,
    Domain,
    DurationModel,
    GainModel,
    Validation,
)
from coda.costs.decode import DecodeCosts
from coda.costs.setup import Capacity
from coda.costs.state import PrefillCosts
from coda.engine.start.additions import write_settings
from coda.settings import Attention, Policy, WorkerSettings


def always_splitting(**relative_time):
    """Every cut that the rules allow is predicted to halve a step of 150 ms."""
    return AttentionProfile(
        Domain((1, 1024), (1, 10**9), (1, 10**9)),
        DurationModel((5.0, 0.0, 0.0, 0.0, 0.0), 0.0),
        GainModel((0.5,) + (0.0,) * (NUM_CUT_FEATURES - 1), 0.0),
        Validation(1, 0.0, 0.0, 1, 0),
        {"whole": 1.0, **relative_time},
    )


def write_profile(path, configuration, attention, version=profiles.VERSION):
    prefill = PrefillCosts.fit([(16, 0, 1.0), (256, 0, 9.0), (256, 256, 11.0)])
    profile = profiles.Profile(
        version=version,
        configuration=configuration,
        prefill=prefill,
        attention=attention,
        decode=DecodeCosts(prefill.tokens, 0.0, 0.0),
        capacity=Capacity(**{field.name: 128 for field in fields(Capacity)}),
    )
    profiles.write(profile, path)
    return path


def configure(config, plan, folder, attention=None, version=profiles.VERSION):
    """Give a vLLM configuration Coda's settings, and a profile file if there is `attention`."""
    from coda.engine.config import configuration

    path = None
    if attention is not None:
        path = write_profile(folder / "profile.json", configuration(config), attention, version)
    settings = WorkerSettings(Policy(attention=Attention(plan)), path and str(path))
    config.additional_config["coda"] = write_settings(settings)
