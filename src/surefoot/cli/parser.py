"""The parser. It takes vLLM's spellings, and reports all the bad flags of a line together."""

import argparse
import difflib
import json
import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NoReturn

from surefoot.cli.config_file import Setting, read_config_file
from surefoot.config.review import SHORTHANDS, Note, refusal, refused, shown
from surefoot.config.vllm_flags import NOTHING_ASKED, Effect
from surefoot.errors import ConfigError

# A flag whose metavar ends in "..." takes the words after its value too, while they look like this.
_FURTHER_VALUES = {"N ...": r"-?\d+$", "WORD ...": r"[a-z]+$"}
_ANY_FURTHER_VALUE = r"[^-]"
_FREE_TEXT = ("stop", "system")  # Their values may look like any flag.
_JOINED_VALUE = re.compile(r"(-O)=?(.+)|(-[a-z]+)(\d+)")  # -O3, -tp1


class FlagsError(ConfigError):
    """Flags that are refused, a line for each."""

    def __init__(self, *lines: str) -> None:
        self.lines = [" ".join(line.splitlines()) for line in lines]
        super().__init__("\n".join(self.lines))


class UsageError(FlagsError):
    """The command line could not be parsed."""


@dataclass(frozen=True)
class Given:
    """One flag with one value, as argparse is to see it."""

    action: argparse.Action
    flag: str
    value: str | None = None
    is_key: bool = False  # It sets one key of a JSON flag.
    place: str = ""  # In a --config file.


@dataclass
class Review:
    """What a line gave, and what becomes of it."""

    given: list[Given] = field(default_factory=list)
    unparsed: list[str] = field(default_factory=list)
    notes: list[Note] = field(default_factory=list)

    def raise_if_bad(self) -> None:
        places = {given.action.dest: given.place for given in self.given}
        lines = [places.get(note.option, "") + refusal(note, as_flag) for note in refused(self.notes)]
        if self.unparsed or lines:
            raise (UsageError if self.unparsed else FlagsError)(*self.unparsed, *lines)

    def outcomes(self) -> Iterator[tuple[str, Effect, str]]:
        """Each flag or key, with its effect and the reason."""
        for action in dict.fromkeys(each.action for each in self.given):
            given = [each for each in self.given if each.action is action]
            value = "" if _takes_several(action) and len(given) > 1 else shown(action.dest, given[-1].value)
            flag = f"{given[-1].flag} {value}".rstrip()
            if whole := self._note_on_all_of(action.dest):
                yield flag, whole.effect, whole.text
                continue
            by_key = {note.name.partition(".")[2]: note for note in self.notes if note.option == action.dest}
            if not by_key and action.help == argparse.SUPPRESS:  # One of the table's, with an empty value.
                yield flag, NOTHING_ASKED.effect, NOTHING_ASKED.reason
            elif not by_key or any(key not in by_key for each in given for key in _keys_of(each)):
                yield flag, Effect.APPLIED, ""
            yield from ((as_flag(note), note.effect, note.text) for note in by_key.values())

    def _note_on_all_of(self, name: str) -> Note | None:
        """A drafter stands or falls with its method."""
        option, key = SHORTHANDS.get(name, (name, None))
        names = (name, option, f"{option}.{key}", "speculative_config.method" * (option == "speculative_config"))
        return next((note for note in self.notes if note.name in names), None)


def _keys_of(given: Given) -> list[str]:
    value = json_or_text(given.value or "")
    return [key.replace("-", "_") for key in value if value[key] is not None] if isinstance(value, dict) else []


def as_flag(note: Note) -> str:
    name, dot, key = note.name.replace("\n", " ").partition(".")
    if not dot and note.value in ("True", "False"):
        return f"--{'no-' * (note.value == 'False')}{name.replace('_', '-')}"
    return f"--{name.replace('_', '-')}{dot}{key} {note.value or ''}".rstrip()


class Parser(argparse.ArgumentParser):
    def __init__(self, **settings: Any) -> None:
        super().__init__(allow_abbrev=False, formatter_class=_HelpFormatter, **settings)

    def error(self, message: str) -> NoReturn:
        raise UsageError(self._sentence(message))

    def _sentence(self, message: str) -> str:
        return f"{message[0].upper()}{message[1:].removesuffix('.')}. See {self.prog} --help."


class CommandParser(Parser):
    """Flags and positional arguments may come in any order, and a flag's value may begin with a dash.

    The arguments get a `review`. With `--dry-run` it is left to the command to raise what is bad.
    """

    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings)
        self.checks: list[Callable[[argparse.Namespace], Iterable[Note]]] = []

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> tuple[Any, list[str]]:
        review = Review()
        given, positionals = self._read_line(args, review.unparsed)
        if files := [each.value for each in given if each.action.dest == "config" and each.value is not None]:
            from_file, model = self._read_files(files, review.unparsed)
            replaced = {each.action for each in given if not each.is_key}
            given = [each for each in from_file if each.action not in replaced] + given
            positionals = positionals or model
        review.given = [each for each in given if self._is_readable(each, review.unparsed)]
        # Each flag as `--name=value`, and then the positional arguments, which leaves argparse nothing to guess.
        flags = [each.flag if each.value is None else f"{each.flag}={each.value}" for each in review.given]
        try:
            parsed, extra = super().parse_known_args([*flags, "--", *positionals] if positionals else flags, namespace)
        except UsageError:
            review.raise_if_bad()  # An unknown flag or a bad file may be why something is missing.
            raise
        if extra and not review.unparsed:  # They are not shown: one may be a key whose flag was forgotten.
            review.unparsed.append(self._sentence(f"The line has {len(extra)} more than the words that it takes"))
        review.notes = [note for check in self.checks for note in check(parsed)]
        if not getattr(parsed, "dry_run", False):
            review.raise_if_bad()
        parsed.review = review
        return parsed, []

    def _read_line(self, arguments: Iterable[str], problems: list[str]) -> tuple[list[Given], list[str]]:
        given: list[Given] = []
        positionals: list[str] = []
        lists: dict[tuple[str, str], list[object]] = {}
        rest = deque(arguments)
        while rest and (argument := rest.popleft()) != "--":
            if joined := _JOINED_VALUE.fullmatch(argument):
                argument = "=".join(filter(None, joined.groups()))
            name, equals, value = argument.partition("=")
            if argument == "-" or not argument.startswith("-"):
                positionals.append(argument)
                continue
            if name == "--model" and (equals or rest):
                positionals.insert(0, value if equals else rest.popleft())
                continue
            try:
                action, flag, key = self._find(name)
            except UsageError as error:
                problems += error.lines
                if not equals and rest and not rest[0].startswith("-"):
                    rest.popleft()
                continue
            if action.nargs == 0 and equals and action.dest != "help":
                problems.append(self._sentence(f"The switch {flag} takes no value. Give it alone, or its --no- form"))
            elif action.nargs == 0 or (action.nargs == "?" and not equals and (not rest or rest[0].startswith("-"))):
                given.append(Given(action, flag))
            elif not equals and (not rest or (action.dest not in _FREE_TEXT and self._is_flag(rest[0]))):
                problems.append(self._sentence(f"The flag {flag} needs a value"))
            elif key:
                items = lists.setdefault((action.dest, key), [])
                given.append(Given(action, flag, _dotted(key, value if equals else rest.popleft(), items), is_key=True))
            else:
                given.append(Given(action, flag, value if equals else rest.popleft()))
                further = _FURTHER_VALUES.get(str(action.metavar), _ANY_FURTHER_VALUE)
                while _takes_several(action) and rest and re.match(further, rest[0]):
                    given.append(Given(action, flag, rest.popleft()))
        return given, [*positionals, *rest]

    def _read_files(self, paths: Sequence[str], problems: list[str]) -> tuple[list[Given], list[str]]:
        """Their flags, and the model if they name one. A later key replaces an earlier one."""
        found: dict[tuple[str, str], list[Given]] = {}
        model: list[str] = []
        for path in paths:
            try:
                settings = read_config_file(path)
            except ConfigError as error:
                problems.append(str(error))
                continue
            for setting in settings:
                if setting.name in ("model", "model_tag", "model-tag"):
                    model = [setting.text] if setting.text else []
                    continue
                try:
                    action, flag, key = self._find(f"--{setting.name.removeprefix('--')}")
                    values = self._values_of(setting, action, flag, key)
                    found[action.dest, key] = [Given(action, *each, bool(key), setting.place) for each in values]
                except UsageError as error:
                    problems += [setting.place + line for line in error.lines]
        return [given for each in found.values() for given in each], model

    def _values_of(
        self, setting: Setting, action: argparse.Action, flag: str, key: str
    ) -> list[tuple[str, str | None]]:
        if action.dest in ("config", "help"):
            self.error(f"A file cannot give {flag}. Put it on the command line")
        if not setting.text and action.dest != "api_key":  # A key that a template left empty must not open the server.
            return []
        if key:
            return [(flag, _dotted(key, setting.text, []))]
        if action.nargs == 0:
            if setting.switch is None:
                self.error(f"The switch {flag} must be true or false")
            opposite = f"--no-{flag[2:]}"
            return [(flag, None)] if setting.switch else [(opposite, None)] * (opposite in action.option_strings)
        if setting.text.lower() == "false":
            return []
        if setting.items is None or action.metavar == "LIST":
            return [(flag, setting.text)]
        if len(setting.items) > 1 and not _takes_several(action):
            self.error(f"The flag {flag} takes one value, not a list")
        return [(flag, item) for item in setting.items]

    def _find(self, name: str) -> tuple[argparse.Action, str, str]:
        """The flag that `name` is, or is the only prefix of, in its full spelling, and the key after a dot."""
        typed, dot, key = name.partition(".")
        flag, actions = typed.replace("_", "-"), self._option_string_actions
        fitting = [flag] if flag in actions else [each for each in actions if flag[2:] and each.startswith(flag)]
        if len(fitting) > 1 and flag.startswith("--"):
            self.error(f"The flag {typed} may be {', '.join(fitting[:5])}{' or others' * (len(fitting) > 5)}")
        if len(fitting) != 1 or (flag not in actions and not flag.startswith("--")):
            guess = "".join(
                f". Did you mean {near}?" for near in difflib.get_close_matches(flag[:99], actions, 1, 0.75)
            )
            raise UsageError(f"No such option: {typed[:99]}{guess or '.'} See {self.prog} --help.")
        action = actions[fitting[0]]
        if dot and (action.metavar != "JSON" or not key):
            self.error(f"No such option: {name[:99]}. Only a key of a JSON flag may follow a dot")
        is_alias = not fitting[0].startswith("--")
        return action, action.option_strings[0] if is_alias else fitting[0], key.replace("-", "_")

    def _is_flag(self, word: str) -> bool:
        """Where a value should be, it shows that a variable of the shell was empty."""
        return re.split("[=.]", word)[0].replace("_", "-") in self._option_string_actions

    def _is_readable(self, given: Given, problems: list[str]) -> bool:
        try:
            if given.value is not None:
                self._get_values(given.action, [given.value])
        except argparse.ArgumentError as error:
            problems.append(given.place + self._sentence(f"Argument {given.flag}: {error.message}"))
            return False
        return True

    def _get_values(self, action: argparse.Action, arg_strings: list[str]) -> Any:
        if action.option_strings and arg_strings == ["--"]:  # Python before 3.13 drops the value of `--stop=--`.
            self._check_value(action, value := self._get_value(action, "--"))
            return value
        return super()._get_values(action, arg_strings)


def _takes_several(action: argparse.Action) -> bool:
    return str(action.metavar).endswith("...")


def _dotted(key: str, text: str, items: list[object]) -> str:
    """`a.b` nests. `key+ a,b` adds to the `items` that the same spelling has given so far."""
    if key.endswith("+"):
        items += map(json_or_text, text.split(","))
    parts = key.removesuffix("+").split(".")
    value = json.dumps(items if key.endswith("+") else json_or_text(text))
    return "".join(f"{{{json.dumps(part)}: " for part in parts) + value + "}" * len(parts)


def json_or_text(text: str) -> object:
    """Python's spellings of the constants count too, as they do in vLLM."""
    try:
        return json.loads({"True": "true", "False": "false", "None": "null"}.get(text, text))
    except (ValueError, RecursionError):
        return text


class _HelpFormatter(argparse.RawDescriptionHelpFormatter):
    def _get_help_string(self, action: argparse.Action) -> str | None:
        if action.default in (None, argparse.SUPPRESS) or action.default is False:
            return action.help
        return f"{action.help} [default: {'on' if action.default is True else action.default}]"

    def _get_default_metavar_for_optional(self, action: argparse.Action) -> str:
        return "TEXT" if action.type in (None, str) else "NUMBER" if action.type is float else "N"
