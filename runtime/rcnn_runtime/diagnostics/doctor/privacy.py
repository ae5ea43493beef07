"""Anonymizes a report, because libraries' error messages quote paths, host names and URLs."""

import getpass
import os
import re
import socket
from contextlib import suppress
from pathlib import Path
from typing import Any

DEFAULT_NAMES = {"nvidia", "jetson", "orin", "tegra", "ubuntu", "debian", "linux"}
"""Default user and host names. They identify nobody, and also occur as ordinary words in a report."""
_HOME_DIRECTORY_REGEX = re.compile(r"(?:/home/|/Users/|[A-Za-z]:\\+Users\\+)[^/\\'\"\s]+")


def anonymize_json(value: Any) -> Any:
    """Return a copy of the JSON-like `value` with `anonymize_text` applied and URL credentials redacted."""
    # Imported lazily: it needs OpenCV, and `anonymize_text` must work when OpenCV fails to load.
    from rcnn_runtime.system.redaction import redact

    if isinstance(value, dict):
        return {key: anonymize_json(element) for key, element in value.items()}
    if isinstance(value, list):
        return [anonymize_json(element) for element in value]
    if not isinstance(value, str):
        return value
    # `redact` would parse the `@` in `pip install git+https://host/repo@revision` as the end of a password.
    message, command, packages = value.partition(" pip install ")
    return anonymize_text(redact(message) + command + re.sub(r"://[^/\s]*@", "://***@", packages))


def anonymize_text(text: str) -> str:
    """Replace home directories with `~`, the user name with `<user>` and the host name with `<host>`."""
    for name, placeholder in _list_replacements():
        text = re.sub(rf"(?<![^\W_]){re.escape(name)}(?![^\W_])", placeholder, text, flags=re.IGNORECASE)
    return _HOME_DIRECTORY_REGEX.sub("~", text)


def _list_replacements() -> list[tuple[str, str]]:
    """Return (name, placeholder) pairs, longest name first, since a home directory contains the user name."""
    host = socket.gethostname()  # `socket.getfqdn` would query a DNS server.
    names = dict.fromkeys((host, host.partition(".")[0]), "<host>")
    with suppress(KeyError, OSError, ImportError):  # A container's user may have no name.
        names[getpass.getuser()] = "<user>"
    replacements = {name: names[name] for name in names if name and name.lower() not in DEFAULT_NAMES}
    if Path(home := os.path.expanduser("~")).name:  # noqa: PTH111 (Path.expanduser can raise)
        # Python's error messages quote a Windows path with its backslashes doubled.
        replacements |= dict.fromkeys((home, home.replace("\\", "\\\\"), home.replace("\\", "/")), "~")
    return sorted(replacements.items(), key=lambda pair: -len(pair[0]))
