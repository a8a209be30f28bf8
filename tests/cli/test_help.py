"""`sieve`, and every command's help."""

import re
import subprocess
import sys

import pytest

from support import ROOT

COMMANDS = sorted(path.stem for path in (ROOT / "launch").glob("[a-z]*.py"))
FLAG = r"--(?:no)?(\w+)"


def sieve(*words):
    """The finished command, and the top-level modules that it imported."""
    script = "import sieve_launch; sieve_launch.main()"
    command = [sys.executable, "-X", "importtime", "-c", script, *words]
    done = subprocess.run(command, capture_output=True, text=True)
    return done, set(re.findall(r"\| +(\w+)$", done.stderr, re.MULTILINE))


def test_the_help_lists_every_command():
    done, imported = sieve("--help")
    assert sorted(re.findall(r"^  (\w+)  +[A-Z]", done.stdout, re.MULTILINE)) == COMMANDS
    assert "ast" in imported and "numpy" not in imported


@pytest.mark.parametrize("name", COMMANDS)
def test_a_commands_help_has_an_example_and_loads_no_library_of_arrays(name):
    done, imported = sieve(name, "--help")
    usage, _, flags = done.stdout.partition("Flags:")
    examples = re.findall(rf"^ *sieve {name}\b.*", usage, re.MULTILINE)
    assert done.returncode == 0 and examples
    assert set(re.findall(FLAG, " ".join(examples))) <= set(re.findall(FLAG, flags))
    assert "absl" in imported and "numpy" not in imported


def test_a_misspelt_command_gets_a_suggestion():
    done, _ = sieve("predcit")
    assert done.returncode == 2 and "Did you mean 'predict'?" in done.stderr
