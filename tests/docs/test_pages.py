"""What the manual names must exist: pages, headings, commands, options, extras, scripts and variables."""

import inspect
import re
import subprocess
from urllib.parse import unquote, urlsplit

import pytest
import typer

import rcnn_edge
from tests.docs import reference
from tests.docs.command_reference import RCNN
from tests.docs.pages import DOCS, PAGES, ROOT, Page

each_page = pytest.mark.parametrize("page", PAGES, ids=str)
SOURCE_DIRECTORIES = ("runtime", "rcnn_train", "export", "demo", "rcnn_edge", "cli")
PROJECT = (ROOT / "pyproject.toml").read_text(encoding="utf-8")
EXTRAS = re.search(r"\[project.optional-dependencies]\n(.*?)\n\n\[", PROJECT, re.DOTALL)[1]


def find_broken_links(page):
    for link in map(urlsplit, page.get_links()):
        if not link.scheme:
            target = page.path.parent / unquote(link.path or page.path.name)
            if not target.exists() or (link.fragment and link.fragment not in Page(target).get_anchors()):
                yield link.geturl()


def find_invalid_commands(page):
    for arguments in page.iterate_commands():
        try:
            if arguments[0].startswith("-"):
                RCNN.make_context("rcnn", list(arguments))
            else:
                RCNN.commands[arguments[0]].make_context(arguments[0], list(arguments[1:]))
        except typer.Exit:  # --help and --version
            pass
        except Exception as error:
            yield " ".join(arguments), repr(error)


def find_unknown_mentions(page):
    """In running text a command may lack arguments, but its name and options must be real."""
    for span in page.get_spans("code_inline"):
        if mention := re.match(r"rcnn ([a-z]+)\b(.*)", span.content):
            parameters = RCNN.commands[mention[1]].params if mention[1] in RCNN.commands else []
            known = {"--help"}.union(*(option.opts + option.secondary_opts for option in parameters))
            if not parameters or set(re.findall(r"--[\w-]+", mention[2])) - known:
                yield span.content


def test_the_checks_detect_errors(tmp_path):
    (tmp_path / "page.md").write_text(
        "# A `b`, c\n# A `b`, c\n[1](#a-b-c) [2](page.md#a-b-c-1) [3](#a-b) ![4](gone.png)\n"
        "`rcnn detect --save` `rcnn detect --safe` `rcnn detest`\n"
        "```sh\nA=1 rcnn detect --json - | head -1 && rcnn export \\\n  a.pth  # --out is missing\n"
        "ssh host rcnn detect --score 2\nrcnn --version\n```\n"
    )
    page = Page(tmp_path / "page.md")
    assert list(find_broken_links(page)) == ["#a-b", "gone.png"]
    assert list(find_unknown_mentions(page)) == ["rcnn detect --safe", "rcnn detest"]
    assert [line for line, _ in find_invalid_commands(page)] == ["export a.pth", "detect --score 2"]


@each_page
def test_link_targets_exist(page):
    assert list(find_broken_links(page)) == []


@each_page
def test_documented_commands_parse(page):
    assert [*find_invalid_commands(page), *find_unknown_mentions(page)] == []


@each_page
def test_shell_examples_are_valid_and_name_real_extras_and_scripts(page):
    subprocess.run(["bash", "-n"], input="".join(page.get_code_blocks("sh", "bash")), text=True, check=True)
    text = page.path.read_text(encoding="utf-8")
    extras = ",".join(re.findall(r"(?:\"\.|\.whl|rcnn-edge)\[([a-z\d,]+)]", text)).split(",")
    assert set(extras) <= {"", *re.findall(r"^(\w+) = ", EXTRAS, re.MULTILINE)}
    assert not re.search(r"pip install (-\S+ )*[\"']?rcnn-edge(?!(\[.*?])? @|[/\w])", text), (
        "it is in no index"
    )
    files = re.findall(r"(?<![\w/])(?:benchmarks|tests|\.ci)/[\w/]+(?:\.py)?", text)
    files += [f"{name.replace('.', '/')}.py" for name in re.findall(r"-m ((?:benchmarks|tests)[\w.]+)", text)]
    assert [file for file in files if not (ROOT / file).exists()] == []


def test_the_readme_lists_every_page():
    assert {f"docs/{page}" for page in PAGES[2:]} - set(PAGES[0].get_links()) == set()


@pytest.mark.parametrize("name", reference.GENERATORS)
def test_the_generated_reference_is_current(name):
    actual = (DOCS / name).read_text(encoding="utf-8")
    assert actual == reference.render_page(name), "run python -m tests.docs.reference"


@pytest.mark.parametrize("name", [name for name in rcnn_edge.__all__ if name.islower() or name == "Detector"])
def test_the_python_reference_describes_every_argument(name):
    text = (DOCS / "python-reference.md").read_text(encoding="utf-8")
    section = text.partition(f"### `{name}`")[2].partition("###")[0]
    described = re.findall(r"^\| `(\w+)` \| \S", section, re.MULTILINE)
    assert described == list(inspect.signature(getattr(rcnn_edge, name)).parameters)


def test_the_source_names_only_existing_pages():
    paths = [path for name in (*SOURCE_DIRECTORIES, "benchmarks") for path in (ROOT / name).rglob("*.py")]
    paths += [ROOT / "install.py", ROOT / "examples/quickstart.ipynb", *ROOT.glob(".ci/*")]
    pages = {page for path in paths for page in re.findall(r"docs/[\w-]+\.md", path.read_text("utf-8"))}
    assert pages and [page for page in pages if not (ROOT / page).exists()] == []


def test_the_internals_page_names_only_existing_files():
    spans = [span.content for span in Page(DOCS / "internals.md").get_spans("code_inline")]
    paths = [span for span in spans if re.fullmatch(r"rcnn_\w+/[\w/.]*", span)]
    parents = [ROOT / name for name in ("", "runtime", "export", "demo", "cli")]
    assert paths and [path for path in paths if not any((parent / path).exists() for parent in parents)] == []


def test_the_command_reference_has_every_command_and_variable():
    page = Page(DOCS / "commands.md")
    assert {f"#rcnn-{name}" for name in RCNN.commands} <= set(page.get_links())
    source = "".join(
        path.read_text("utf-8") for package in SOURCE_DIRECTORIES for path in (ROOT / package).rglob("*.py")
    )
    listed = {span.content for span in page.get_spans("code_inline") if span.content.startswith("RCNN_")}
    assert set(re.findall(r'"(RCNN_[A-Z_]+)"', source)) == listed


def test_the_licences_page_has_every_dependency():
    requirements = PROJECT[PROJECT.index("dependencies = [") : PROJECT.index("\ndev = [")]
    names = set(re.findall(r'"([a-z][\w-]+)', requirements)) - {"rcnn-edge"}
    assert {"av", "torch", "tensorrt-rtx"} <= names
    assert names - {span.content for span in Page(DOCS / "licences.md").get_spans("code_inline")} == set()
