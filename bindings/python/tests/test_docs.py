"""The examples in the README and the guide, each as a program of its own."""

import re
import sys
from pathlib import Path

import pytest

from support import CHECKOUT, in_own_network, run


def examples(page: str) -> list[str]:
    found = re.findall(
        r"^```python\n(.*?)^```", (CHECKOUT / page).read_text(), re.MULTILINE | re.DOTALL
    )
    assert found
    return found


def output_of(example: str, directory: Path) -> str:
    (directory / "example.py").write_text(example)
    command = in_own_network('"$@"', sys.executable, directory / "example.py")
    return run(command, is_quiet="distributed" not in example)


def test_the_readme(tmp_path: Path) -> None:
    assert output_of(examples("README.md")[0], tmp_path) == "8388608 bytes of 7"


@pytest.mark.parametrize("number", range(len(examples("docs/python.md"))))
def test_the_guide(number: int, tmp_path: Path) -> None:
    output_of(examples("docs/python.md")[number], tmp_path)
