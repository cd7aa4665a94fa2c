"""Extracts the fenced code blocks of the manual."""

import re
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[1]
PAGES = ["README.md", *sorted(path.relative_to(ROOT).as_posix() for path in ROOT.glob("docs/*.md"))]


class CodeBlock(NamedTuple):
    language: str
    text: str
    file_name: str | None  # from a first line such as `# mine.py`


def read_code_blocks(page):
    blocks = []
    for language, text in re.findall(r"^```(\w*)\n(.*?)^```$", (ROOT / page).read_text(), re.MULTILINE | re.DOTALL):
        header = re.match(r"# (\w+\.(?:py|yaml))\n", text)
        blocks.append(CodeBlock(language, text, header and header[1]))
    return blocks


def write_example_files(page, directory):
    for block in read_code_blocks(page):
        if block.file_name:
            (directory / block.file_name).write_text(block.text)
