"""Updates the generated part of the manual's two references: `python -m tests.docs.reference`."""

from tests.docs.command_reference import generate_command_reference
from tests.docs.pages import DOCS
from tests.docs.python_reference import generate_python_reference

MARKER = "<!-- The rest is written by `python -m tests.docs.reference`. -->\n"
GENERATORS = {"commands.md": generate_command_reference, "python-reference.md": generate_python_reference}


def render_page(name):
    """Return the page's handwritten introduction, followed by its newly generated part."""
    introduction = (DOCS / name).read_text(encoding="utf-8").partition(MARKER)[0]
    return introduction + MARKER + GENERATORS[name]()


if __name__ == "__main__":
    for page_name in GENERATORS:
        (DOCS / page_name).write_text(render_page(page_name), encoding="utf-8")
