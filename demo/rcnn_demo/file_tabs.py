"""The tabs that work on an uploaded image or the sample's: Image and Proposals."""

import threading
from pathlib import Path
from typing import Any

import gradio as gr

from rcnn_demo import analysis, markup
from rcnn_demo.controls import (
    EVENT,
    LATEST_EVENT,
    Controls,
    Signal,
    create_html,
    create_report,
    create_tab,
)
from rcnn_demo.file_controls import FileSelection, create_downloads, offer_download, require_upload
from rcnn_demo.models import get_proposal_limit
from rcnn_demo.storage import Storage
from rcnn_runtime import RcnnError
from rcnn_runtime.media.video_writer import translate_write_errors
from rcnn_runtime.system.formatting import format_count

_DEFAULT_PROPOSAL_COUNT = 50
_IMAGE_LOCKS = (threading.Lock(), threading.Lock())


def create_image_tab(page: gr.Blocks, controls: Controls, storage: Storage) -> FileSelection:
    """Add the Image tab, and return its file selection."""
    with create_tab("Image"):
        image = FileSelection("an image", storage)
        with gr.Row(elem_classes="toolbar"):
            image.create_buttons()
            downloads = create_downloads("Image", "JSON", "CSV")
        with gr.Row():
            with gr.Column(scale=5):
                view = create_html(markup.render_notice("Loading the sample…"))
            report = create_report()

    def show_detections(request: gr.Request, path: Path | None, *values: Any) -> list[Any]:
        try:
            settings = controls.read_settings(*values)
            with _get_image_lock(request):
                analysed = analysis.analyse_image(require_upload(path), settings)
                with translate_write_errors("the results"):
                    output_directory = storage.create_result_directory(str(request.session_hash), "image")
                    files = analysis.save_image_results(analysed, output_directory)
        except RcnnError as error:
            disabled = [offer_download(None) for _ in downloads]
            return [markup.render_failure(error, path), markup.render_empty_report(), *disabled]
        figure = markup.render_image(analysed.preview_url, f"{analysed.result.source} with its detections")
        return [figure, markup.render_frame_report(analysed, settings.detector), *map(offer_download, files)]

    triggers = [page.load, image.change, *controls.changes]
    inputs = [image.path, *controls.inputs]
    gr.on(triggers, show_detections, inputs, [view, report, *downloads], **LATEST_EVENT)
    return image


def create_proposals_tab(controls: Controls, image: FileSelection) -> None:
    """Add the Proposals tab, which shows the same `image` as the Image tab."""

    def get_slider_range(model: Any, count: Any) -> dict[str, Any]:
        limit = get_proposal_limit(controls.get_detector(model))
        count = count if isinstance(count, int | float) else _DEFAULT_PROPOSAL_COUNT
        return {"maximum": max(limit, 2), "value": min(count, limit)}  # Gradio needs `maximum` > `minimum`.

    with create_tab("Proposals") as tab:
        opened = Signal()  # Until then, the shared controls need not run the model for this tab.
        with gr.Row(elem_classes="toolbar"):
            image.create_buttons()
            slider_range = get_slider_range(controls.model.value, _DEFAULT_PROPOSAL_COUNT)
            count_slider = gr.Slider(1, step=1, label="Proposals shown", elem_id="best", **slider_range)
        view = create_html(markup.render_notice("Loading…"), elem_classes="pair")
        create_html(
            '<p class="quiet">The region proposal network (RPN) suggests where objects may be: yellow is its '
            "best guess, purple the weakest shown. The box head then names, refines or drops each one.</p>"
        )

    def show_proposals(request: gr.Request, path: Path | None, count: Any, is_open: Any, *values: Any) -> Any:
        if not is_open:
            return gr.skip()
        try:
            settings = controls.read_settings(*values)
            with _get_image_lock(request):
                analysed = analysis.analyse_image(require_upload(path), settings)
                proposals = settings.detector.proposals(analysed.result.frame)
        except RcnnError as error:
            return markup.render_failure(error, path)
        best_boxes = proposals[: max(int(count), 1)] if isinstance(count, int | float) else proposals
        left_url = analysis.encode_data_url(analysis.draw_proposals(analysed.result.frame, best_boxes))
        method = "Selective search" if settings.detector.config.uses_selective_search else "RPN"
        left_caption = f"{method}: the best {len(best_boxes)} of {format_count(len(proposals), 'proposal')}"
        right_caption = f"Final: {format_count(len(analysed.result.detections), 'detection')}"
        return markup.render_image(left_url, left_caption, caption=True) + markup.render_image(
            analysed.preview_url, right_caption, caption=True
        )

    def update_slider(model: Any, count: Any) -> Any:
        return gr.update(**get_slider_range(model, count))

    tab.select(lambda: 1, None, opened.component, **EVENT)
    controls.model.change(update_slider, [controls.model, count_slider], count_slider, **LATEST_EVENT)
    triggers = [opened.component.change, count_slider.change, image.change, *controls.changes]
    inputs = [image.path, count_slider, opened.component, *controls.inputs]
    gr.on(triggers, show_proposals, inputs, view, **LATEST_EVENT)


def _get_image_lock(request: gr.Request) -> threading.Lock:
    """Limits the images in memory, and keeps a repeated request from overlapping its first attempt."""
    return _IMAGE_LOCKS[hash(request.session_hash) % len(_IMAGE_LOCKS)]
