"""Reading the manual's pages."""

import re
import shlex

from .helpers import ROOT

PAGES = [page for place in (".", "kernels", "docs") for page in sorted((ROOT / place).glob("*.md"))]

_BLOCK = re.compile(r"^ *```(\w*)\n(.*?)^ *```$", re.DOTALL | re.MULTILINE)


def name_of(page):
    return str(page.relative_to(ROOT))


def text_of(page):
    return page.read_text(encoding="utf-8")


def languages(page):
    return {language for language, _ in _BLOCK.findall(text_of(page))}


def blocks(page, language):
    return [code for found, code in _BLOCK.findall(text_of(page)) if found == language]


def commands(page):
    """The words of each line of its shell blocks."""
    lines = "".join(blocks(page, "sh")).replace("\\\n", " ").splitlines()
    return [words for line in lines if (words := shlex.split(line, comments=True))]


def prose(page):
    return _BLOCK.sub("", text_of(page))


def spans(text):
    """What stands between backticks."""
    return [" ".join(span.split()) for span in re.findall(r"`([^`]+)`", text)]


def anchors(page):
    headings = re.findall(r"^#+ (.+)$", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def subcommands(parser):
    return next(action.choices for action in parser._actions if action.dest == "command")


def flags_of(parser):
    return {flag for action in parser._actions for flag in action.option_strings}
