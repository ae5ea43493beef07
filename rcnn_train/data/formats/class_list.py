"""Text files with one class name on each line, such as `classes.txt` and `obj.names`."""

import re
from pathlib import Path

from rcnn_train.data.parsing import read_text
from rcnn_train.data.problems import MalformedError, Problem, Problems
from rcnn_train.data.values import parse_name

_COMMENT = re.compile(r"(?:^|\s)#+\s+\S.*")


def read_class_list(file: Path, problems: Problems) -> dict[int, str]:
    """Return the names in `file` by index. A blank line between names is an error: it may count as one."""
    names: dict[int, str] = {}
    blank_line_number, has_comment = None, False
    for line_number, line in enumerate(read_text(file).splitlines(), 1):
        text = _COMMENT.sub("", line).strip()
        if not text:
            has_comment |= bool(line.strip())
            if not line.strip() and (names or not has_comment):
                blank_line_number = blank_line_number or line_number
            continue
        try:
            name = parse_name("" if blank_line_number else text, f"the name of class {len(names)}")
        except MalformedError as error:
            raise error.with_location(file, blank_line_number or line_number) from None
        if name.startswith("#"):
            problems.add(Problem.HASH_NAME, f"{name} (in {file})")
        names[len(names)] = name
    return names
