"""The model, class and score controls, and the parts that every tab is made of."""

import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import gradio as gr

from rcnn_demo import markup
from rcnn_demo.models import MIN_SCORE, SAMPLE_LABEL, DetectionSettings
from rcnn_runtime import Detector
from rcnn_runtime.models.source import DEFAULT_MODEL

STATIC = Path(__file__).with_name("static")

EVENT: dict[str, Any] = {
    "preprocess": False,
    "queue": False,
    "show_progress": "hidden",
    "api_visibility": "undocumented",
}
"""For every listener. Values arrive raw, so Gradio's readers never open an upload: ours do.

Without Gradio's queue an event is one short request, which the page can repeat after a dropped connection.
"""
LATEST_EVENT: dict[str, Any] = EVENT | {"trigger_mode": "always_last"}
"""For a listener that runs one request at a time, and once more if it was triggered meanwhile."""

_SAMPLE_NOTE = (
    '<p class="quiet" id="sample-note">The sample model is a weak one: it finds only people, and has seen '
    "little but the scene of the sample clip. For the 80 COCO classes, start the demo with "
    f"<code>rcnn demo --model {DEFAULT_MODEL}</code> (it needs the <code>export</code> extra), "
    "or give <code>--model</code> a file of your own.</p>"
)


class Signal:
    """A hidden component by which one listener triggers others. A `gr.State` needs the queue for that."""

    def __init__(self) -> None:
        self.component = gr.Number(0, visible="hidden")

    @staticmethod
    def create_value() -> float:
        """Return an output for `component` that fires its `change` event."""
        return time.time()


class Controls:
    """A listener takes `inputs` last, and gives their values to `read_settings`."""

    def __init__(self, detectors: Mapping[str, Detector], score: float) -> None:
        self._detectors = detectors
        first_label = next(iter(detectors))
        with gr.Row(elem_id="controls", scale=4):
            model = gr.Dropdown(
                list(detectors),
                value=first_label,
                label="Model and backend",
                filterable=False,
                scale=3,
                min_width=290,
            )
            classes = gr.Dropdown(
                self._list_classes(first_label), value=[], multiselect=True, label="Classes", scale=2
            )
            slider = gr.Slider(MIN_SCORE, 1, score, step=0.01, label="Minimum score", scale=2, min_width=240)
        self.model = model
        self.inputs = [model, classes, slider]
        self.changes = [model.change, classes.change, slider.change]
        model.change(self._update_classes, model, classes, **LATEST_EVENT)

    def read_settings(self, *values: Any) -> DetectionSettings:
        """Return the settings for the browser's `values` of `inputs`."""
        return DetectionSettings.from_controls(self._detectors, *values)

    def get_detector(self, model: Any) -> Detector:
        """Return the detector of the label `model`, or the first if the browser sent an unknown one."""
        return self._detectors.get(str(model)) or next(iter(self._detectors.values()))

    def create_sample_note(self) -> None:
        """Add the note that is shown while the sample model is chosen."""

        def get_note(model: Any) -> str:
            return _SAMPLE_NOTE if str(model).startswith(SAMPLE_LABEL) else ""

        if any(map(get_note, self._detectors)):
            self.model.change(get_note, self.model, create_html(get_note(self.model.value)), **LATEST_EVENT)

    def _list_classes(self, model: str) -> list[str]:
        names = self._detectors[model].class_names if model in self._detectors else ()
        return sorted(set(names) - {"N/A"}, key=str.casefold)  # COCO's unused ids.

    def _update_classes(self, model: Any) -> Any:
        return gr.update(choices=self._list_classes(str(model)), value=[])


def create_html(value: str, **options: Any) -> gr.HTML:
    """Add an HTML component without Gradio's default styles or script."""
    return gr.HTML(value, **{"apply_default_css": False, "js_on_load": None, **options})


def create_tab(label: str) -> gr.Tab:
    """Its components load with the page: a script that fails to load during an outage is never retried."""
    return gr.Tab(label, elem_id=label.lower(), render_children=True)


def create_report() -> gr.HTML:
    """Add the column that shows the detections and stage times."""
    with gr.Column(scale=2, min_width=320):
        return create_html(markup.render_empty_report())
