from pathlib import Path

import pytest
from cli_support import call_damacy

import damacy
from damacy.cli import COMMANDS
from damacy.cli.options import parse_device


def test_version_option_prints_the_version():
    finished = call_damacy("--version")
    assert (finished.returncode, finished.stdout) == (0, f"damacy {damacy.__version__}\n")


@pytest.mark.parametrize("name", [command.__name__ for command in COMMANDS])
def test_each_command_has_help(name):
    finished = call_damacy(name, "-h")
    assert (finished.returncode, f"damacy {name}" in finished.stdout) == (0, True)


def test_devices_are_parsed_as_people_spell_them():
    assert list(map(parse_device, ["CPU", "cuda", "cuda:1", " 2"])) == ["cpu", 0, 1, 2]


def test_deeply_nested_options_are_a_usage_error(tmp_path):
    assert call_damacy("verify", tmp_path, "--storage-options", '{"a":' * 100_000).returncode == 2


def test_no_other_command_imports_bench():
    folder = Path(damacy.cli.__file__).parent
    users = [path for path in folder.rglob("*.py") if "damacy.cli.bench" in path.read_text()]
    assert {path.relative_to(folder).parts[0] for path in users} == {"__init__.py", "bench"}
