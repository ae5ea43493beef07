"""The buttons by which a file is chosen and results are downloaded."""

from pathlib import Path
from typing import Any

import gradio as gr

from rcnn_demo.controls import EVENT, LATEST_EVENT, Signal
from rcnn_demo.storage import Storage
from rcnn_runtime import RcnnError


class FileSelection:
    """The session's chosen file, as the state `path`, in which None is the sample.

    `change` is the event of choosing one, also the same one again. `noun` is, for example, "an image".
    """

    def __init__(self, noun: str, storage: Storage) -> None:
        self._noun, self._storage, self._signal = noun, storage, Signal()
        self.path, self.change = gr.State(None), self._signal.component.change

    def create_buttons(self) -> None:
        """Add the buttons that upload a file and select the sample."""
        upload = gr.UploadButton(f"Upload {self._noun}", variant="primary", size="md")
        use_sample = gr.Button("Use the sample", size="md")
        outputs = [self.path, self._signal.component]
        upload.upload(self._claim_upload, upload, outputs, **LATEST_EVENT)
        use_sample.click(lambda: (None, self._signal.create_value()), None, outputs, **EVENT)

    def _claim_upload(self, request: gr.Request, file: Any) -> tuple[Path, float]:
        if not isinstance(file, dict) or not self._storage.is_upload(file.get("path")):
            raise gr.Error("The upload did not arrive.", print_exception=False)
        path = self._storage.claim_upload(str(request.session_hash), self._noun, Path(file["path"]))
        return path, self._signal.create_value()


def require_upload(path: Path | None) -> Path | None:
    """Return `path`, or raise `RcnnError` if the storage has removed it."""
    if path and not path.exists():
        raise RcnnError(f"{path} is no longer here: upload it again")
    return path


def create_downloads(*labels: str) -> list[gr.DownloadButton]:
    """Add a disabled download button for each of `labels`."""
    return [
        gr.DownloadButton(label, size="md", interactive=False, elem_classes="download") for label in labels
    ]


def offer_download(file: Path | None) -> Any:
    """Return the update that points a download button at `file`, or disables it."""
    return gr.update(value=file and str(file), interactive=bool(file))
