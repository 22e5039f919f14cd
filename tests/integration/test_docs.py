import json
import re

import pytest
from support import ROOT

from medspark.cli.group import cli
from medspark.config import iter_fields


def test_settings_page_lists_every_key_and_default():
    page = (ROOT / "docs" / "settings.md").read_text().partition("## Keys")[2]
    documented_defaults = dict(re.findall(r"^\| `(\S+)` \| `?(.*?)`? \|", page, re.M))
    assert documented_defaults == {
        key: "none" if field.default is None else json.dumps(field.default) for key, field in iter_fields()
    }


def test_commands_page_lists_every_command_and_job():
    page = (ROOT / "docs" / "commands.md").read_text()
    assert [
        name for name in [*cli.commands, *(job.name for job in ROOT.glob("jobs/*.py"))] if f"`{name}" not in page
    ] == []


def get_option_names(command):
    return {name for option in command.params for name in option.opts} | {"--help"}


def test_commands_page_lists_only_existing_options():
    page = (ROOT / "docs" / "commands.md").read_text()
    option = r"(?<![\w-])--?[a-z][a-z-]*"
    assert set(re.findall(option, page)) <= set().union(*map(get_option_names, [cli, *cli.commands.values()]))
    for name, arguments in re.findall(r"`(?:medspark )?([a-z-]+) ([^`\n]*)`", page):
        if name in cli.commands:
            assert set(re.findall(option, arguments)) <= get_option_names(cli.commands[name]), name


@pytest.mark.parametrize("page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda page: page.name)
def test_links_resolve(page):
    for name, anchor in re.findall(r"\]\(([\w./-]*)#?([\w-]*)\)", page.read_text()):
        headings = re.findall(r"^#+ (.*)", (page.parent / name if name else page).read_text(errors="replace"), re.M)
        assert not anchor or anchor in [heading.lower().replace("`", "").replace(" ", "-") for heading in headings]
