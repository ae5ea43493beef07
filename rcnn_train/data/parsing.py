"""Reads label files as text, JSON, YAML and XML, within limits. A `DataError` names the file and line."""

import csv
import json
import re
import reprlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from xml.parsers import expat

import chardet
import yaml
from pydantic_core import from_json

from rcnn_runtime.errors import get_first_line
from rcnn_train.data.problems import DataError, MalformedError

MAX_FILE_BYTES = 2**30
MAX_YAML_BYTES = 2**18
MAX_NESTING = 200
"""The limit of `from_json`, which is also applied to XML and YAML."""
HEAD_BYTES = 2**16
"""The length of a file's start in which a format's signature is searched."""

_WINDOWS_ENCODINGS = (
    *("utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp932", "gb18030", "cp949", "big5"),
    *(f"cp{number}" for number in range(1250, 1259)),
)
_XML_ENCODING = re.compile(rb"""<\?xml[^>]*encoding\s*=\s*["'](?!utf)([\w.-]+)""", re.IGNORECASE)
_TOO_DEEP = f"nested deeper than {MAX_NESTING} levels"

JsonObject = dict[str, Any]


@dataclass
class ReadLog:
    """The files that were read, and the encoding of those that are in a code page that was detected."""

    paths: set[Path] = field(default_factory=set)
    code_pages: dict[Path, str] = field(default_factory=dict)


_read_log: ContextVar[ReadLog | None] = ContextVar("read_log", default=None)


@contextmanager
def record_reads() -> Iterator[ReadLog]:
    """Record the files that this module's functions read in the block."""
    token = _read_log.set(read_log := ReadLog())
    try:
        yield read_log
    finally:
        _read_log.reset(token)


def read_head(path: Path) -> str:
    """Return the start of a file for matching ASCII signatures, whatever its encoding."""
    with path.open("rb") as file:
        head = file.read(HEAD_BYTES).lstrip(b"\xef\xbb\xbf\xff\xfe")
    return head.translate(bytes.maketrans(b"\r", b"\n"), b"\0").decode("ascii", "replace")


def _read_bytes(path: Path, max_bytes: int = MAX_FILE_BYTES) -> bytes:
    if not path.is_file():
        raise DataError(f"{path} is not a file")
    if (size := path.stat().st_size) > max_bytes:
        raise DataError(f"{path} has {size:,} bytes; the limit for such a file is {max_bytes:,}")
    if read_log := _read_log.get():
        read_log.paths.add(path)
    return path.read_bytes()


def _decode_text(path: Path, content: bytes, encoding: str | None = None) -> str:
    start = 0
    if not encoding and b"\0" not in content[:2]:  # UTF-16 without a byte order mark is valid UTF-8.
        try:
            return content.decode("utf-8-sig")
        except UnicodeDecodeError as error:
            start = max(error.start - 1024, 0)  # chardet examines only the start of its input.
    if not encoding:
        encoding = (
            chardet.detect(content[start:], include_encodings=_WINDOWS_ENCODINGS)["encoding"] or "utf-8"
        )
        if not encoding.lower().startswith("utf") and (read_log := _read_log.get()):
            read_log.code_pages[path] = encoding
    try:
        return content.decode(encoding)
    except (ValueError, LookupError):
        raise DataError(f"{path} cannot be decoded as {encoding}; save the file as UTF-8") from None


def read_text(path: Path, max_bytes: int = MAX_FILE_BYTES) -> str:
    """Read a file of at most `max_bytes`, in UTF-8, UTF-16 or a Windows code page."""
    return _decode_text(path, _read_bytes(path, max_bytes))


def read_lines(path: Path) -> Iterator[tuple[int, str]]:
    """Yield the number and the stripped text of each line that is neither blank nor a comment."""
    for line_number, line in enumerate(read_text(path).splitlines(), 1):
        if (text := line.strip()) and not text.startswith("#"):
            yield line_number, text


def read_rows(path: Path) -> Iterator[tuple[int, list[str]]]:
    """Yield the number and the fields of each row, split at spaces or at a spreadsheet's delimiter."""
    for line_number, text in read_lines(path):
        fields = text.replace(", ", " ").split()
        if ";" in text or '"' in text or "\t\t" in text or len(fields) < 5:
            is_comma_separated = "," in text and len(fields) < 5
            delimiter = next((each for each in ";\t" if each in text), "," if is_comma_separated else " ")
            try:
                cells = next(csv.reader([text], delimiter=delimiter, skipinitialspace=True))
            except csv.Error as error:
                raise DataError(f"{path}, line {line_number}: not a valid row: {error}") from None
            fields = [cell.strip() for cell in cells]
        while fields and not fields[-1]:
            fields.pop()
        if fields and not text.lower().startswith("sep="):
            yield line_number, fields


def read_assignments(path: Path) -> dict[str, str]:
    """Return the non-empty values of a file of `key = value` lines, by lower-case key."""
    values: dict[str, str] = {}
    for line_number, text in read_lines(path):
        key, _, value = (part.strip() for part in text.partition("="))
        if value and values.setdefault(key.lower(), value) != value:
            raise DataError(f"{path}, line {line_number}: the key {reprlib.repr(key)} is given twice")
    return values


def read_json(path: Path) -> Any:
    """Read a JSON file."""
    try:
        return from_json(read_text(path), cache_strings="keys")
    except ValueError as error:
        cause = str(error).replace("recursion limit exceeded", _TOO_DEEP)
        raise DataError(f"{path} is not valid JSON: {cause}") from None


def _find_json_line(path: Path, key: str, index: int) -> int:
    """Return the line number of item `index` of the list `key`. This parses the file again."""
    text, separator, decoder = read_text(path), re.compile(r"[\s,]*"), json.JSONDecoder(parse_int=float)
    list_start = re.search(rf'"{key}"\s*:\s*\[\s*', text)
    offset = list_start.end() if list_start else 0
    with suppress(ValueError):  # If `key` also names an earlier, shorter list, its end is reported.
        for _ in range(index):
            _, item_end = decoder.raw_decode(text, offset)
            offset = separator.match(text, item_end).end()  # type: ignore[union-attr]
    return text.count("\n", 0, offset) + 1


def visit_json_objects(path: Path, document: JsonObject, key: str, visit: Callable[[Any], None]) -> None:
    """Call `visit` on each object in the list `document[key]`, and locate its `MalformedError` in `path`."""
    elements = document.get(key)
    if not isinstance(elements, list):
        raise DataError(f'{path} needs a list named "{key}"')
    for index, element in enumerate(elements):
        try:
            if not isinstance(element, dict):
                raise MalformedError(f"expected an object, found {reprlib.repr(element)}")
            visit(element)
        except MalformedError as error:
            line_number = _find_json_line(path, key, index)
            raise DataError(f"{path}, line {line_number}: {key}[{index}]: {error}") from None


class _UniqueKeyLoader(yaml.BaseLoader):
    """PyYAML keeps the last value of a repeated key, although YAML forbids the repetition."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        keys = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in keys:
                    problem = f"the key {reprlib.repr(key.value)} is given twice"
                    raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
                keys.add(key.value)
        return super().construct_mapping(node, deep)


def read_yaml(path: Path) -> Any:
    """Read a YAML file. Every scalar stays a string, so classes named `no` or `010` keep their names."""
    text, depth = read_text(path, MAX_YAML_BYTES), 0
    try:
        for event in yaml.parse(text, yaml.BaseLoader):
            depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
            if depth > MAX_NESTING:
                raise DataError(f"{path} is {_TOO_DEEP}")
        return yaml.load(text, _UniqueKeyLoader)
    except yaml.MarkedYAMLError as error:
        line_number = error.problem_mark.line + 1 if error.problem_mark else 1
        raise DataError(f"{path}, line {line_number}: not valid YAML: {error.problem}") from None
    except (yaml.YAMLError, ValueError, OverflowError) as error:
        raise DataError(f"{path} is not valid YAML: {get_first_line(error)}") from None


@dataclass(slots=True)
class XmlElement:
    """An XML element with its line number. Tags and attribute names are lower case; tags have no prefix."""

    tag: str
    attributes: dict[str, str]
    line_number: int
    text: str = ""
    children: list["XmlElement"] = field(default_factory=list)

    def find_all(self, *tags: str) -> list["XmlElement"]:
        """Return the descendants at the path `tags`."""
        elements = [self]
        for tag in tags:
            elements = [child for parent in elements for child in parent.children if child.tag == tag]
        return elements

    def find_text(self, *tags: str) -> str:
        """Return the text of the first descendant at the path `tags`, or an empty string."""
        for child in self.children:
            if child.tag == tags[0]:
                return child.find_text(*tags[1:]) if tags[1:] else child.text
        return ""


def read_xml(path: Path) -> XmlElement:
    """Return the root element of an XML file. This uses expat, because ElementTree has no line numbers."""
    parser = expat.ParserCreate()
    document = XmlElement("", {}, 0)
    stack: list[tuple[XmlElement, list[str]]] = [(document, [])]

    def start_element(tag: str, attributes: dict[str, str]) -> None:
        if len(stack) > MAX_NESTING:
            raise MalformedError(_TOO_DEEP)
        if attributes:
            attributes = {name.lower(): value for name, value in attributes.items()}
        element = XmlElement(tag.rpartition(":")[2].lower(), attributes, parser.CurrentLineNumber)
        stack[-1][0].children.append(element)
        stack.append((element, []))

    def end_element(_: str) -> None:
        element, text_parts = stack.pop()
        element.text = "".join(text_parts).strip()

    def reject_entity(*_: object) -> None:
        raise MalformedError("entities are not allowed in a label file")

    parser.buffer_text = True
    parser.StartElementHandler, parser.EndElementHandler = start_element, end_element
    parser.EntityDeclHandler = reject_entity
    parser.CharacterDataHandler = lambda text: stack[-1][1].append(text)
    content = _read_bytes(path)
    declaration = _XML_ENCODING.match(content)
    text = _decode_text(path, content, declaration[1].decode() if declaration else None)
    try:
        parser.Parse(text, True)
    except expat.ExpatError as error:
        cause = expat.ErrorString(error.code)
        raise DataError(f"{path}, line {error.lineno}: not valid XML: {cause}") from None
    except (MalformedError, ValueError) as error:
        raise DataError(f"{path}, line {parser.CurrentLineNumber}: {error}") from None
    parser.StartElementHandler = None  # Break the reference cycle, which would keep the elements alive.
    return document.children[0]
