"""The installed version, and the command that adds an extra to the installation."""

import json
import re
import shlex
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import Distribution, distributions
from pathlib import Path
from urllib.parse import urlsplit

from rcnn_runtime.errors import MissingExtraError

NAME = "rcnn-edge"


def _find_distribution() -> Distribution | None:
    return next(iter(distributions(name=NAME)), None)


def get_version() -> str:
    """Return the installed version, or "source" for a checkout that runs without being installed."""
    distribution = _find_distribution()
    return distribution.version if distribution else "source"


@contextmanager
def require_extra(extra: str, purpose: str) -> Iterator[None]:
    """Turn a failed import in the block into a `MissingExtraError`: `purpose` needs `extra`."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise MissingExtraError(f"{purpose} needs {error.name}: {format_install_hint(extra)}") from error


def format_install_hint(extra: str) -> str:
    """Return "run COMMAND", which installs `extra`. It ends a message, so that it can be copied.

    The project is in no index, where its bare name could fetch someone else's package. So the command names
    the directory, wheel or repository that it came from or, if that is gone, the extra's requirements.
    """
    distribution = _find_distribution()
    if distribution is None:
        return f'run pip install ".[{extra}]" in the {NAME} directory'
    # A bare `pip` may belong to another environment, and one that uv made has none.
    if (distribution.read_text("INSTALLER") or "").strip() == "uv":
        # install.py puts uv into the environment, which need not be activated.
        uv = shutil.which("uv", path=Path(sys.executable).parent) or "uv"
        installer = [uv, "pip", "install", "--python", sys.executable]
    else:
        installer = [sys.executable, "-m", "pip", "install"]
    targets = _get_origin_arguments(distribution, extra) or _get_extra_requirements(distribution, extra)
    return "run " + shlex.join(installer + targets)


def _get_origin_arguments(distribution: Distribution, extra: str) -> list[str]:
    """Return the installer's arguments from its PEP 610 record, which holds no password."""
    from urllib.request import url2pathname  # It is slow to import.

    record = json.loads(distribution.read_text("direct_url.json") or "null")
    if record is None:
        return []
    url = record["url"]
    if url.startswith("file:"):
        path = Path(url2pathname(urlsplit(url).path))
        if not path.exists():
            return []
        if "vcs_info" not in record:
            editable = ["-e"] if record.get("dir_info", {}).get("editable") else []
            return [*editable, f"{path}[{extra}]"]
        url = url.replace("file:///", "file://localhost/")  # Ubuntu 22.04's pip requires a host.
    if vcs := record.get("vcs_info"):
        url = f"{vcs['vcs']}+{url}@{vcs['commit_id']}"
    return [f"{NAME}[{extra}] @ {url}"]


def _get_extra_requirements(distribution: Distribution, extra: str) -> list[str]:
    matches = (re.fullmatch(f"(.*); extra == '{extra}'", line) for line in distribution.requires or ())
    return [match[1] for match in matches if match]
