"""Reads the README, the changelog and docs/: their examples, commands, links and anchors."""

import re
import shlex
from dataclasses import dataclass
from itertools import pairwise, takewhile
from pathlib import Path

from markdown_it import MarkdownIt

ROOT = Path(__file__).resolve().parents[2]
DOCS = ROOT / "docs"
PARSER = MarkdownIt("commonmark").enable("table")


@dataclass(frozen=True)
class Page:
    path: Path

    def __str__(self):
        return self.path.name

    @property
    def tokens(self):
        return PARSER.parse(self.path.read_text(encoding="utf-8"))

    def get_code_blocks(self, *languages):
        return [token.content for token in self.tokens if token.type == "fence" and token.info in languages]

    def get_spans(self, *kinds):
        return [span for token in self.tokens for span in token.children or () if span.type in kinds]

    def get_links(self):
        return [span.attrs.get("href") or span.attrs["src"] for span in self.get_spans("link_open", "image")]

    def get_anchors(self):
        """Return the headings' anchors as GitHub makes them: a repeated heading gets a number."""
        tokens, names = self.tokens, []
        for previous, token in pairwise(tokens):
            if previous.type == "heading_open":
                text = "".join(span.content for span in token.children)
                names.append(re.sub(r"[^\w\- ]", "", text.lower()).replace(" ", "-"))
        return {
            f"{name}-{names[:index].count(name)}" if name in names[:index] else name
            for index, name in enumerate(names)
        }

    def iterate_commands(self):
        """Yield the arguments of each `rcnn` in a shell or service example, including after ssh."""
        for block in self.get_code_blocks("sh", "bash", "ini"):
            for line in block.replace("\\\n", " ").splitlines():
                lexer = shlex.shlex(line, posix=True, punctuation_chars=True)
                lexer.whitespace_split = True
                words = iter(lexer)
                for word in words:
                    if word in ("rcnn", "rcnn_cli") or word.endswith("bin/rcnn"):
                        yield tuple(takewhile(lambda word: word.strip("();<>|&"), words))


PAGES = [Page(path) for path in (ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(DOCS.glob("*.md")))]
