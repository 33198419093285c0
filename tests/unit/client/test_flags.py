"""Options fall back to FRAMELANE_ variables."""

import argparse
from importlib import import_module

import pytest

from framelane.cli import CLIENT_COMMANDS, SERVER_COMMANDS
from framelane.commands import bench, infer
from framelane.flags import Parser

DEFAULTS = {"metrics_port": 8002, "device": "cpu", "verbose": False, "sizes": [1], "tag": None}


@pytest.fixture
def parse_options(monkeypatch):
    def parse_options(*arguments, **variables):
        for name, value in variables.items():
            monkeypatch.setenv(f"FRAMELANE_{name}", value)
        parser = Parser(prog="demo")
        parser.add_argument("--metrics-port", type=int, default=8002)
        parser.add_argument("-d", "--device", choices=["cpu", "cuda"], default="cpu")
        parser.add_argument("--verbose", action="store_true")
        parser.add_argument("--sizes", type=int, nargs="+", default=[1])
        parser.add_argument("--tag", action="append")
        return vars(parser.parse_args(arguments))

    return parse_options


@pytest.mark.parametrize(
    ("variables", "expected_changes"),
    [
        ({"METRICS_PORT": "0", "DEVICE": "cuda"}, {"metrics_port": 0, "device": "cuda"}),
        ({"VERBOSE": "1"}, {"verbose": True}),
        ({"VERBOSE": "True"}, {"verbose": True}),
        ({"VERBOSE": "0"}, {}),
        ({"VERBOSE": "false"}, {}),
        ({"SIZES": "2 4", "TAG": "a b"}, {"sizes": [2, 4], "tag": ["a b"]}),
        ({"METRICS_PORT": "", "HELP": "1"}, {}),
        ({"METRICS_PORT": "tcp://10.0.0.1:8002"}, {}),
    ],
)
def test_variables_set_options(parse_options, variables, expected_changes):
    assert parse_options(**variables) == DEFAULTS | expected_changes


def test_a_flag_overrides_even_an_invalid_variable(parse_options):
    arguments = ["--metrics-port=8002", "--verbose", "--tag", "from-flag"]
    options = parse_options(*arguments, METRICS_PORT="many", VERBOSE="0", TAG="from-variable")
    assert options == DEFAULTS | {"verbose": True, "tag": ["from-flag"]}


@pytest.mark.parametrize("name", ["METRICS_PORT", "DEVICE", "VERBOSE", "SIZES"])
def test_an_invalid_variable_is_named_in_a_one_line_error(parse_options, capsys, name):
    with pytest.raises(SystemExit, match="2"):
        parse_options(**{name: "wrong\nvalue"})
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith(f"demo: FRAMELANE_{name}: ")
    assert "wrong" in line


def test_a_variable_satisfies_a_required_option(monkeypatch):
    parser = Parser()
    parser.add_argument("--output", required=True)
    monkeypatch.setenv("FRAMELANE_OUTPUT", "output")
    assert parser.parse_args([]).output == "output"
    monkeypatch.delenv("FRAMELANE_OUTPUT")
    with pytest.raises(SystemExit, match="2"):
        parser.parse_args([])


@pytest.mark.parametrize(
    ("variables", "flags", "concurrency", "rate"),
    [
        ({"RATE": "50"}, ["--concurrency", "2"], [2], None),
        ({"RATE": "50", "CONCURRENCY": "3"}, ["--concurrency", "2"], [2], None),
        ({"CONCURRENCY": "3"}, ["--rate", "7"], [1, 4, 16, 64, 256], [7]),
        ({"RATE": "50"}, [], [1, 4, 16, 64, 256], [50]),
    ],
)
def test_a_flag_overrides_the_variables_that_it_excludes(
    monkeypatch, variables, flags, concurrency, rate
):
    for name, value in variables.items():
        monkeypatch.setenv(f"FRAMELANE_{name}", value)
    options = bench.create_parser().parse_args(["photos", *flags])
    assert (options.concurrency, options.rate) == (concurrency, rate)


def test_mutually_exclusive_variables_are_rejected(monkeypatch, capsys):
    monkeypatch.setenv("FRAMELANE_RATE", "50")
    monkeypatch.setenv("FRAMELANE_CONCURRENCY", "3")
    with pytest.raises(SystemExit, match="2"):
        bench.create_parser().parse_args(["photos"])
    assert "FRAMELANE_RATE: not allowed with FRAMELANE_CONCURRENCY" in capsys.readouterr().err


def test_a_flag_repeated_with_another_value_is_rejected(capsys):
    with pytest.raises(SystemExit, match="2"):
        infer.create_parser().parse_args(["photos", "--model", "a", "--model=b"])
    assert "--model b conflicts with --model a" in capsys.readouterr().err


def test_a_switch_conflicts_with_its_negation(capsys):
    parser = Parser()
    parser.add_argument("--nvtx", action="store_const", const=True)
    parser.add_argument("--no-nvtx", action="store_const", const=False, dest="nvtx")
    with pytest.raises(SystemExit, match="2"):
        parser.parse_args(["--nvtx", "--no-nvtx"])
    assert "--no-nvtx conflicts with --nvtx" in capsys.readouterr().err


def test_a_repeated_flag_that_overwrites_no_value_is_accepted(parse_options):
    options = parse_options("-d", "cuda", "--device", "cuda", "--tag", "a", "--tag", "b")
    assert options == DEFAULTS | {"device": "cuda", "tag": ["a", "b"]}


@pytest.mark.parametrize("command", [*CLIENT_COMMANDS, *SERVER_COMMANDS])
def test_every_option_states_its_default(command):
    package = "framelane_server" if command in SERVER_COMMANDS else "framelane"
    parser = import_module(f"{package}.commands.{command}").create_parser()
    options = [action for action in parser._actions if action.option_strings]
    undocumented = [
        action.option_strings
        for action in options
        if action.default != argparse.SUPPRESS  # --help
        and action.const is not False  # --no-FLAG
        and "(default: " not in action.help
    ]
    assert len(options) > 2
    assert undocumented == []
