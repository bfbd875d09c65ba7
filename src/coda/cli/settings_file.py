"""Settings from `CODA_` variables and a TOML file.

Both are named after a command's flags, so a new flag needs nothing here. They become Typer's
defaults for one call (`Context.default_map`), and Typer converts and checks them as it does flags.
"""

import os
import re
import sys
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from coda.errors import UserError

VERSION = 1
_SERVING_COMMANDS = ("serve", "worker", "gateway")
_OTHER_VARIABLES = ("CODA_HOME", "CODA_MODEL", "CODA_SETTINGS", "CODA_SUPERVISED")
_FLAGS_OF_BOTH = ("host", "port", "api-key")
"""vLLM has these flags too, so they may stand under [vllm] for a worker."""
# Kubernetes sets these in every pod for each Service whose name begins with "coda".
_SERVICE_LINK = re.compile(r".*_(SERVICE_(HOST|PORT)\w*|PORT_\d+_\w+)=.*|.*_PORT=(tcp|udp)://.*")


@dataclass
class _File:
    path: Path | None = None
    own: dict[str, object] = field(default_factory=dict)
    """Coda's own settings, by the flag's name."""
    model: str | None = None
    vllm: dict[str, list[str]] = field(default_factory=dict)
    """The command-line words for each flag under [vllm], by its name."""


class CommandWithSettings(TyperCommand):
    """The class of each command that has a `SettingsPath` parameter."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        typed = {word.partition("=")[0] for word in args}
        try:
            rest = super().parse_args(ctx, args)
        except typer.BadParameter as error:
            # Typer would blame a flag that nobody typed.
            flag = error.param.opts[0] if error.param else None
            if flag not in typed and (place := ctx.meta.get("coda.places", {}).get(flag)):
                raise UserError(f"{place} is not valid: {error.message}") from None
            raise
        if "arguments" in ctx.params and (file := ctx.meta.get("coda.file")):
            _refuse_misplaced(file, _options(self).keys() & file.vllm.keys())
            ctx.params["arguments"] = _engine_arguments(file, list(ctx.params["arguments"] or ()))
        return rest


def _set_defaults(ctx: typer.Context, path: Path | None) -> None:
    """A flag that is not given comes from its variable, or else from the file."""
    if ctx.command.name == "worker" and "CODA_SUPERVISED" in os.environ:
        return  # Its supervisor has put every setting on its command line.
    root: Any = ctx.find_root().command
    known = {name for command in _SERVING_COMMANDS for name in _options(root.commands[command])}
    _warn_of_unknown_variables({*map(_variable, known), *_OTHER_VARIABLES})
    file = ctx.meta["coda.file"] = _read(Path(path), known) if path else _File()
    ctx.default_map = {}
    places = ctx.meta["coda.places"] = {}
    for name, option in _options(ctx.command).items():
        variable = _variable(name)
        if name in file.own:
            place = places[f"--{name}"] = f"{name} in {path}"
            ctx.default_map[option.name] = _as_typed(file.own[name], option, place)
        # Typer itself reads a variable that the option names, and so keeps keys out of --help.
        text = os.environ.get(variable) if name in known and not option.envvar else None
        if text and not _SERVICE_LINK.fullmatch(f"{variable}={text}"):
            places[f"--{name}"] = variable
            ctx.default_map[option.name] = text.split() if option.multiple else text


SettingsPath = Annotated[
    Path | None,
    typer.Option(
        "--settings",
        envvar="CODA_SETTINGS",
        metavar="FILE",
        is_eager=True,
        callback=_set_defaults,
        help="A TOML file of settings. Flags and CODA_ variables override it.",
    ),
]


def _options(command: Any) -> dict[str, Any]:
    """A command's options, by the name of the flag."""
    flags = ((option.opts[0], option) for option in command.params)
    return {flag[2:]: option for flag, option in flags if flag[:2] == "--" and flag != "--settings"}


def _variable(name: str) -> str:
    return "CODA_" + name.upper().replace("-", "_")


def _suggestion(wrong: str, names: Iterable[str]) -> str | None:
    from difflib import get_close_matches

    return next(iter(get_close_matches(wrong, sorted(names), n=1, cutoff=0.7)), None)


def _warn_of_unknown_variables(known: set[str]) -> None:
    for name, value in os.environ.items():
        is_unknown = name.startswith("CODA_") and name not in known
        if is_unknown and not _SERVICE_LINK.fullmatch(f"{name}={value}"):
            close = _suggestion(name[5:].upper(), (variable[5:] for variable in known))
            advice = f" Did you mean CODA_{close}?" if close else ""
            print(f"coda: Ignoring {name!r}, which is not a setting.{advice}", file=sys.stderr)


def _read(path: Path, known: set[str]) -> _File:
    import tomllib

    from coda.gateway.net.files import read_bytes
    from coda.gateway.request.access import check_key

    try:
        table = tomllib.loads(read_bytes(path, "--settings").decode("utf-8-sig"))
    except UnicodeDecodeError:
        raise UserError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is not valid TOML: {error}.") from None
    version = table.pop("version", VERSION)
    if type(version) is not int or version != VERSION:
        raise UserError(
            f"{path} has version = {version!r}, and this Coda reads version = {VERSION}. "
            "Correct it, or upgrade Coda."
        )
    own = _by_flag_name(table, path)
    model, vllm = own.pop("model", None), own.pop("vllm", {})
    for name in own:
        if name not in known:
            close = _suggestion(name.lower().strip("-"), {*known, "model", "vllm", "version"})
            advice = f"Did you mean {close}?" if close else "See `coda serve --help`."
            raise UserError(
                f"{path} has an unknown key, {name!r}. {advice} vLLM's flags go under [vllm]."
            )
    if not isinstance(model, str | None) or not isinstance(vllm, dict):
        raise UserError(f"In {path}, model must be a string and vllm a table.")
    for name in own.keys() & {"worker-key", "admin-key"}:
        if not isinstance(key := own[name], str):
            raise UserError(f"{name} in {path} must be a string.")
        check_key(key, f"{name} in {path}")
    file = _File(path, own, model and _as_word(model))
    for name, value in _by_flag_name(vllm, path).items():
        file.vllm[name] = _vllm_flag(name, value, f"{name!r} under [vllm] in {path}")
    # A line added at the end of the file lands in the last table.
    only_ours = {*known, "model", "version"}.difference(_FLAGS_OF_BOTH)
    _refuse_misplaced(file, only_ours & file.vllm.keys())
    return file


def _by_flag_name(table: dict[str, Any], path: Path) -> dict[str, Any]:
    renamed = {}
    for key, value in table.items():
        if (name := key.replace("_", "-")) in renamed:
            raise UserError(f"{path} sets {name!r} twice, with - and with _. Remove one.")
        renamed[name] = value
    return renamed


def _refuse_misplaced(file: _File, names: set[str]) -> None:
    if names:
        raise UserError(f"In {file.path}, {min(names)} is Coda's setting. Move it above [vllm].")


def _as_word(value: object) -> str:
    """The value as one word, with `~/` expanded as a shell would."""
    word = str(value)
    return str(Path.home() / word[2:]) if word.startswith("~/") else word


def _as_typed(value: object, option: Any, place: str) -> bool | str | list[str]:
    """A TOML value as it would be typed on the command line."""
    if option.is_flag:
        if not isinstance(value, bool):
            raise UserError(f"{place} must be true or false, without quotes.")
        return value
    values = value if option.multiple and isinstance(value, list) else [value]
    if any(type(item) not in (str, int, float) for item in values):
        kinds = "a list of strings" if option.multiple else "one string or number"
        raise UserError(f"{place} must be {kinds}.")
    words = list(map(_as_word, values))
    return words if option.multiple else words[0]


def _vllm_flag(name: str, value: object, place: str) -> list[str]:
    import json

    if not re.fullmatch(r"[a-z][\w.-]*", name):
        raise UserError(f"{place} is not a flag's name. Write it like max-model-len.")
    if isinstance(value, bool):
        return [f"--{name}" if value else f"--no-{name}"]
    items = value if isinstance(value, list) else [value]
    try:
        words = [_as_word(v) if isinstance(v, str) else json.dumps(v) for v in items]
    except (TypeError, RecursionError):
        raise UserError(f"{place} holds a date, or nests too deeply. Put it in quotes.") from None
    return [f"--{name}", *words] if isinstance(value, list) else [f"--{name}={words[0]}"]


def _engine_arguments(file: _File, given: list[str]) -> list[str]:
    """The model, then vLLM's flags from the file, then the command line's, which override them."""
    flags = (word[2:].partition("=")[0] for word in given if word.startswith("--"))
    named = {flag.replace("_", "-").removeprefix("no-") for flag in flags}
    if given and not given[0].startswith("-"):
        model: str | None = given.pop(0)
    else:
        model = None if "model" in named else os.environ.get("CODA_MODEL") or file.model
    words = [word for name, flag in file.vllm.items() if name not in named for word in flag]
    return [model, *words, *given] if model else [*words, *given]
