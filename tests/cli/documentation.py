"""Reads the README and the manual, and extracts their examples."""

import re
import shlex
from pathlib import Path

CHECKOUT = Path(__file__).parents[2]
PAGES = [CHECKOUT / "README.md", *sorted((CHECKOUT / "docs").rglob("*.md"))]


def find_code_blocks(text, language):
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.DOTALL | re.MULTILINE)


def find_commands(text):
    lines = [line for block in find_code_blocks(text, "sh") for line in block.replace("\\\n", " ").splitlines()]
    return [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("orcast ")]


def read_readme_section(heading):
    return PAGES[0].read_text().split(f"## {heading}")[1].split("\n## ")[0]


def read_page(name):
    return (CHECKOUT / "docs" / name).read_text()
