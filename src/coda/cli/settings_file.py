"""Settings from `CODA_` variables and a TOML file.

Both are named after a command's flags, so a new flag needs nothing here.
"""

import functools
import inspect
import os
import re
import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any

import typer

from coda.errors import UserError
from coda.wire import ADMIN_KEY_VARIABLE, WORKER_KEY_VARIABLE

VERSION = 1
_SERVING_COMMANDS = ("serve", "worker", "gateway")
_OTHER_VARIABLES = ("CODA_HOME", "CODA_MODEL", "CODA_SETTINGS", "CODA_SUPERVISED")
# A worker has no flags for these: its API server reads the variables.
_KEY_VARIABLES = {"worker-key": WORKER_KEY_VARIABLE, "admin-key": ADMIN_KEY_VARIABLE}
_ALSO_VLLMS = ("host", "port", "api-key")
# Kubernetes sets these in every pod for each Service whose name begins with "coda".
_SERVICE_LINK = re.compile(r".*_(SERVICE_(HOST|PORT)\w*|PORT_\d+_\w+)=.*|.*_PORT=(tcp|udp)://.*")

_Option = Any
"""Typer's parameter. Its class has moved between versions."""


@dataclass
class _File:
    path: Path | None = None
    own: dict[str, object] = field(default_factory=dict)
    model: str | None = None
    vllm: dict[str, list[str]] = field(default_factory=dict)
    """Each flag's words, by its name."""


def with_settings(command: Callable[..., None]) -> Callable[..., None]:
    """A flag that is not given comes from its variable, or else from the `--settings` file."""
    option = typer.Option(
        envvar="CODA_SETTINGS",
        metavar="FILE",
        is_eager=True,
        callback=_take_settings,
        help="A TOML file of settings. Flags and CODA_ variables override it.",
    )
    added = inspect.Parameter(
        "settings",
        inspect.Parameter.KEYWORD_ONLY,
        default=None,
        annotation=Annotated[Path | None, option],
    )

    @functools.wraps(command)
    def configured(settings: Path | None, **values: Any) -> None:
        command(**values)

    parameters = [*inspect.signature(command).parameters.values(), added]
    configured.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    configured.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return configured


def _take_settings(ctx: typer.Context, path: Path | None) -> None:
    """Runs before any other parameter is resolved."""
    if ctx.command.name == "worker" and _is_supervised():
        return  # Whoever started it has put every setting on its command line.
    commands = ctx.find_root().command.commands  # type: ignore[attr-defined]
    known = {name for command in _SERVING_COMMANDS for name in _options(commands[command])}
    options = {name: option for name, option in _options(ctx.command).items() if name in known}
    _warn_of_unknown_variables({*map(_variable, known), *_OTHER_VARIABLES})
    file = _read(Path(path), known) if path else _File()

    ctx.default_map = {}
    for name, option in options.items():
        if name in file.own:
            place = f"{name} in {path}"
            ctx.default_map[option.name] = value = _as_typed(file.own[name], option, place)
            _check(ctx, option, value, place)
        variable = _variable(name)
        if not _SERVICE_LINK.fullmatch(f"{variable}={os.environ.get(variable)}"):
            option.envvar = variable
            if (value := option.value_from_envvar(ctx)) is not None:
                _check(ctx, option, value, variable)
    for name, variable in _KEY_VARIABLES.items():
        if name in file.own and not os.environ.get(variable):
            os.environ[variable] = _key(file.own[name], f"{name} in {path}")
    for parameter in ctx.command.params:
        if parameter.name == "arguments":
            _refuse_misplaced(file, options.keys() & file.vllm.keys())
            parameter.callback = lambda _, __, given: _engine_arguments(file, list(given or ()))


def _is_supervised() -> bool:
    from coda.fleet.local import SUPERVISED_VARIABLE

    return SUPERVISED_VARIABLE in os.environ


def _options(command: Any) -> dict[str, _Option]:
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
            "Mend it, or upgrade Coda."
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
    file = _File(path, own, model and _as_word(model))
    for name, value in _by_flag_name(vllm, path).items():
        file.vllm[name] = _vllm_flag(name, value, f"{name!r} under [vllm] in {path}")
    # A line added at the end of the file lands in the last table.
    _refuse_misplaced(file, {*known, "model", "version"}.difference(_ALSO_VLLMS) & file.vllm.keys())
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
    """As a shell would pass it on."""
    word = str(value)
    return str(Path.home() / word[2:]) if word.startswith("~/") else word


def _as_typed(value: object, option: _Option, place: str) -> bool | str | list[str]:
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


def _key(value: object, place: str) -> str:
    from coda.gateway.request.access import check_key

    if not isinstance(value, str):
        raise UserError(f"{place} must be a string.")
    check_key(value, place)
    return value


def _check(ctx: typer.Context, option: _Option, value: object, place: str) -> None:
    """Left to itself, Typer would blame a flag that nobody typed."""
    try:
        option.process_value(ctx, value)
    except typer.BadParameter as error:
        raise UserError(f"{place} is not valid: {error.message}") from None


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
    """The model, the file's flags for vLLM, then those of the command line, which so win."""
    flags = (word[2:].partition("=")[0] for word in given if word.startswith("--"))
    named = {flag.replace("_", "-").removeprefix("no-") for flag in flags}
    if given and not given[0].startswith("-"):
        model: str | None = given.pop(0)
    else:
        model = None if "model" in named else os.environ.get("CODA_MODEL") or file.model
    words = [word for name, flag in file.vllm.items() if name not in named for word in flag]
    return [model, *words, *given] if model else [*words, *given]
