"""Command-line parsing in which every long option can also be set as FRAMELANE_<FLAG>."""

from __future__ import annotations

import argparse
import math
import os
import shlex
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NoReturn

from framelane.video_urls import redact_urls

_BOOLEANS = {"1": True, "true": True, "0": False, "false": False}
# Kubernetes sets <SERVICE>_PORT=tcp://host:port in every pod, for each Service in its namespace.
_SERVICE_LINK_PREFIXES = ("tcp://", "udp://", "sctp://")
# A second occurrence of these would overwrite the first.
_STORE_ACTIONS = argparse._StoreAction, argparse._StoreConstAction


def printable(text: str) -> str:
    """Escape control characters, including line breaks, for output to a terminal."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def create_integer_parser(minimum: int, maximum: int) -> Callable[[str], int]:
    """Return an argparse type for an integer from `minimum` to `maximum`, inclusive."""

    def parse_integer(text: str) -> int:
        if not (text.isdecimal() and minimum <= int(text) <= maximum):
            raise argparse.ArgumentTypeError(
                f"{text!r} is not a number from {minimum} to {maximum}"
            )
        return int(text)

    return parse_integer


def create_float_parser(minimum: float, maximum: float) -> Callable[[str], float]:
    """Return an argparse type for a float from `minimum` to `maximum`, inclusive."""

    def parse_float(text: str) -> float:
        try:
            value = float(text)
        except ValueError:
            value = math.nan
        if not minimum <= value <= maximum:
            raise argparse.ArgumentTypeError(
                f"{text!r} is not a number from {minimum} to {maximum}"
            )
        return value

    return parse_float


class Parser(argparse.ArgumentParser):
    """An ArgumentParser that falls back to non-empty environment variables.

    An option on the command line also overrides the variables of the options that it excludes.
    An option that stores one value must not be repeated with a different value.
    An option with several values splits its variable as a shell would. Errors are one line.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        kwargs.setdefault("allow_abbrev", False)
        kwargs.setdefault(
            "epilog",
            "Each option can also be set in the environment: --some-flag is FRAMELANE_SOME_FLAG.",
        )
        super().__init__(*args, **kwargs)

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {printable(redact_urls(message))}\n")

    def parse_known_args(
        self, args: Iterable[str] | None = None, namespace: Any = None
    ) -> tuple[Any, list[str]]:
        namespace = argparse.Namespace() if namespace is None else namespace
        self._explicit_actions: set[argparse.Action] = set()
        self._stored_values: dict[str, tuple[object, str]] = {}  # (value, flag) by `dest`.
        environment_values = list(self._iterate_environment_values())
        required_actions = [action for action, _, _ in environment_values if action.required]
        for action, _, _ in environment_values:
            # Suppress the default, so that None afterwards means absent from the command line.
            setattr(namespace, action.dest, None)
            action.required = False
        try:
            namespace, unknown_arguments = super().parse_known_args(args, namespace)
        finally:
            for action in required_actions:
                action.required = True
        applied_variables: dict[argparse.Action, str] = {}
        for action, variable, text in environment_values:
            if getattr(namespace, action.dest) is not None:
                continue
            exclusive_actions = self._get_exclusive_actions(action)
            if exclusive_actions & self._explicit_actions:
                setattr(namespace, action.dest, action.default)
                continue
            for other in exclusive_actions & applied_variables.keys():
                self.error(f"{variable}: not allowed with {applied_variables[other]}")
            applied_variables[action] = variable
            try:
                self._apply_environment_value(action, text, namespace)
            except argparse.ArgumentError as error:
                self.error(f"{variable}: {error.message}")
        return namespace, unknown_arguments

    def _get_values(self, action: argparse.Action, arg_strings: list[str]) -> Any:
        """Reject conflicting repeats. argparse calls this for each occurrence of an option."""
        self._explicit_actions.add(action)
        values = super()._get_values(action, arg_strings)
        if action.option_strings and isinstance(action, _STORE_ACTIONS):
            value = action.const if action.nargs == 0 else values
            text = shlex.join([action.option_strings[-1], *arg_strings])
            first_value, first_text = self._stored_values.setdefault(action.dest, (value, text))
            if value != first_value:
                self.error(f"{text} conflicts with {first_text}: pass only one of them")
        return values

    def _get_exclusive_actions(self, action: argparse.Action) -> set[argparse.Action]:
        """Return the options of the mutually exclusive groups that `action` is in."""
        groups = (group._group_actions for group in self._mutually_exclusive_groups)
        return {other for actions in groups if action in actions for other in actions}

    def _iterate_environment_values(self) -> Iterator[tuple[argparse.Action, str, str]]:
        """Yield (action, variable name, value) for each option that the environment sets."""
        for action in self._actions:
            flag = next((name for name in action.option_strings if name.startswith("--")), None)
            # Of the options without a value, only boolean flags have a variable: --help has none.
            if flag is None or (action.nargs == 0 and not isinstance(action.const, bool)):
                continue
            variable = "FRAMELANE_" + flag[2:].upper().replace("-", "_")
            text = os.environ.get(variable, "")
            if text and not (
                variable.endswith("_PORT") and text.startswith(_SERVICE_LINK_PREFIXES)
            ):
                yield action, variable, text

    def _apply_environment_value(
        self, action: argparse.Action, text: str, namespace: argparse.Namespace
    ) -> None:
        if action.nargs == 0:
            if text.lower() not in _BOOLEANS:
                raise argparse.ArgumentError(action, f"expected 1, 0, true or false, got {text!r}")
            setattr(namespace, action.dest, _BOOLEANS[text.lower()] == action.const)
            return
        try:
            arguments = [text] if action.nargs in (None, argparse.OPTIONAL) else shlex.split(text)
        except ValueError as error:
            raise argparse.ArgumentError(action, str(error)) from None
        if isinstance(action.nargs, int) and len(arguments) != action.nargs:
            raise argparse.ArgumentError(action, f"expected {action.nargs} values, got {text!r}")
        action(self, namespace, super()._get_values(action, arguments))
