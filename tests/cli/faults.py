"""An environment in which the command, and every process that it starts, has no torch and some fault."""

import os
import textwrap

WITHOUT_EXTRAS = (
    'import sys; sys.modules.update(dict.fromkeys(["torch", "torchvision", "timm", "onnxscript"]))\n'
)


def base_install(directory, **modules):
    """Each of `modules` is the source of a module that shadows an installed one."""
    (directory := directory / "faults").mkdir()
    modules["sitecustomize"] = WITHOUT_EXTRAS + textwrap.dedent(modules.get("sitecustomize", ""))
    for name, source in modules.items():
        (directory / f"{name}.py").write_text(textwrap.dedent(source))
    return os.environ | {
        "PYTHONPATH": os.pathsep.join(filter(None, [str(directory), os.getenv("PYTHONPATH")]))
    }
