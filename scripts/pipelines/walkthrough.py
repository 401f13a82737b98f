"""The commands of docs/walkthrough.md, for the test and the benchmark that follow it."""

import re
from pathlib import Path

PAGE = Path(__file__).parents[2] / "docs" / "walkthrough.md"


def commands():
    return "".join(re.findall(r"```sh\n(.*?)```", PAGE.read_text(), re.S)).splitlines()
