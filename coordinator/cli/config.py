"""Options from a TOML file. Click puts flags first, then variables, then this file."""

import difflib
import json
import os
import re
import tomllib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from coordinator.cli import unit
from txcoord.storage.database_url import without_password

MAX_FILE_BYTES = 1 << 20

_SOURCES = {"COMMANDLINE": "flag", "ENVIRONMENT": "variable", "DEFAULT_MAP": "file"}


def _load(context: click.Context, _: click.Parameter, path: Path | None) -> None:
    if path is None:
        return
    context.meta[__name__] = path.expanduser().absolute()
    try:
        context.default_map = _defaults(context, _read(path), path.absolute().parent)
    except ValueError as error:
        raise click.UsageError(f"{path}: {error}") from None


config_option = click.option(
    "--config",
    envvar="TXCOORD_CONFIG",
    type=click.Path(path_type=Path, readable=False),
    is_eager=True,
    expose_value=False,
    callback=_load,
    help="A TOML file with these options as its keys.",
)


def _read(path: Path) -> dict[str, Any]:
    try:
        with path.expanduser().open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise ValueError(f"cannot read it: {error.strerror}.") from None
    if len(data) > MAX_FILE_BYTES:
        raise ValueError("it is over the limit of 1 MiB.")
    try:
        # Windows editors add a byte-order mark, or save as UTF-16.
        return tomllib.loads(re.sub("\r\n?", "\n", data.decode(json.detect_encoding(data))))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ValueError(f"line {line} is not UTF-8. Save the file as UTF-8.") from None
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise ValueError(
            f'not valid TOML: {error}. Write key = "value", with plain quotes and spaces.'
        ) from None


def _options(command: click.Command) -> dict[str, click.Option]:
    """By key. An option with no variable is an action, and no setting."""
    return {
        option.opts[0].removeprefix("--"): option
        for option in command.params
        if isinstance(option, click.Option) and option.envvar and option.expose_value
    }


def _defaults(context: click.Context, table: dict[str, Any], folder: Path) -> dict[str, Any]:
    options = _options(context.command)
    defaults: dict[str, Any] = {}
    for spelling, value in table.items():
        key = spelling.strip().lower().replace("_", "-")
        if isinstance(value, dict):
            raise ValueError(f"{spelling!r} is a table. Put every key at the top level.")
        if (option := options.get(key)) is None:
            close = _closest(key.removeprefix("txcoord-"), options, 0.6)
            hint = f"Did you mean {close!r}?" if close else "See `txcoord serve --help`."
            raise ValueError(f"unknown key {spelling!r}. {hint}")
        if option.name in defaults:
            raise ValueError(f"{key!r} is set twice, in two spellings.")
        try:
            texts = _as_typed(option, value, folder)
            option.type_cast_value(context, texts)
        except click.BadParameter as error:
            raise ValueError(f"{spelling}: {error.message}") from None
        except UnicodeEncodeError:
            raise ValueError(
                f"{spelling}: this locale cannot spell it. Set PYTHONUTF8=1."
            ) from None
        defaults[str(option.name)] = texts
    return defaults


def _as_typed(option: click.Option, value: object, folder: Path) -> str | list[str]:
    """The value as it would stand after its flag, so that both are read by the same code."""
    if isinstance(value, list) and not option.multiple:
        raise click.BadParameter("give one value, not a list.")
    if isinstance(value, bool) and not option.is_flag:
        raise click.BadParameter("this takes a value, not true or false.")
    texts = [str(item).strip() for item in (value if isinstance(value, list) else [value])]
    if not all(texts):
        raise click.BadParameter("the value is empty. Leave the key out to get its default.")
    if isinstance(option.type, click.Path):
        texts = [str(folder / os.path.expanduser(text)) for text in texts]
    return texts if option.multiple else texts[0]


def _closest(word: str, choices: Iterable[str], likeness: float) -> str | None:
    return next(iter(difflib.get_close_matches(word, list(choices), 1, likeness)), None)


def misspelt_variables(command: click.Command, others: Iterable[str]) -> Iterator[tuple[str, str]]:
    """Each variable that is nearly an option's, with that one.

    These are no error, since the prefix is not ours alone: Kubernetes sets TXCOORD_PORT.
    """
    known = {str(p.envvar).removeprefix("TXCOORD_") for p in command.params if p.envvar}
    for variable in sorted(set(os.environ) - set(others)):
        name = variable.upper().removeprefix("TXCOORD_")
        is_ours = variable.upper().startswith("TXCOORD_")
        if is_ours and (close := _closest(name, known, 0.8)) and variable != f"TXCOORD_{close}":
            yield variable, f"TXCOORD_{close}"


def is_for_unit(context: click.Context) -> bool:
    """Whether the options of `serve` name the unit's file or folder, or are all left out."""
    given = {
        str(option.name)
        for option in _options(context.command).values()
        if context.get_parameter_source(str(option.name))
        in (ParameterSource.COMMANDLINE, ParameterSource.ENVIRONMENT)
    }
    places = [context.meta[__name__]] if __name__ in context.meta else []
    if "data_dir" in given:
        places.append(context.params["data_dir"])
    return bool(places or not given) and unit.is_meant(*places)


def describe(context: click.Context, values: dict[str, Any]) -> Iterator[tuple[str, str, str]]:
    """Each option's key, its value without any password, and where that came from."""
    for key, option in _options(context.command).items():
        if option.hidden:
            continue
        name = str(option.name)
        value = values[name]
        if isinstance(value, tuple):
            value = " ".join(value)
        elif name.endswith("_s"):
            value = f"{value:.12g}s"
        source = context.get_parameter_source(name)
        origin = _SOURCES.get(source.name if source else "", "default")
        yield key, "" if value is None else without_password(str(value)), origin
