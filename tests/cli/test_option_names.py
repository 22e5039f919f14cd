from concurrent.futures import ThreadPoolExecutor

import click
import pytest

from medspark.cli import main
from medspark.cli.group import cli
from medspark.core.errors import UserError
from medspark.core.option_names import format_option, format_setting, use_flag_names


@pytest.mark.parametrize(
    ("format_text", "arguments", "python_text", "shell_text"),
    [
        (format_option, ["min_score"], "min_score", "--min-score"),
        (format_option, ["start_s", 0], "start_s=0", "--start 0"),
        (format_option, ["prune", True], "prune=True", "--prune"),
        (format_option, ["event", "a dog"], "event='a dog'", "--event 'a dog'"),
        (format_setting, ["a.b", False], "settings={'a.b': False}", "--set a.b=false"),
    ],
)
def test_format_follows_caller(format_text, arguments, python_text, shell_text):
    with use_flag_names(), ThreadPoolExecutor(1) as pool:
        assert pool.submit(format_text, *arguments).result() == shell_text
    assert format_text(*arguments) == python_text


def test_format_option_matches_every_declared_flag():
    options = [option for command in cli.commands.values() for option in command.params]
    with use_flag_names():
        for option in options:
            if isinstance(option, click.Option):
                assert format_option("settings" if option.name == "assignments" else option.name) in option.opts


def test_main_enables_flag_names(monkeypatch, capsys):
    def raise_error(context):
        raise UserError(format_option("keep_hours"))

    monkeypatch.setattr(cli.commands["compact"], "invoke", raise_error)
    with pytest.raises(SystemExit):
        main(["compact", "-w", "ws"])
    assert capsys.readouterr().err == "Error: --keep-hours\n"
    assert format_option("keep_hours") == "keep_hours"
