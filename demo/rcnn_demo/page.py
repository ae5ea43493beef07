"""The page: a heading, the controls that all tabs share, and the tabs."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import gradio as gr

from rcnn_demo import file_tabs, live_tabs
from rcnn_demo.cameras import CameraFeed
from rcnn_demo.controls import STATIC, Controls, create_html
from rcnn_demo.storage import Storage
from rcnn_demo.video_jobs import VideoJobs
from rcnn_demo.video_tab import create_video_tab
from rcnn_runtime import Detector

ICON = STATIC / "icon.svg"


def build_page(
    detectors: Mapping[str, Detector],
    feeds: Mapping[str, CameraFeed],
    storage: Storage,
    video_jobs: VideoJobs,
    *,
    score: float,
) -> gr.Blocks:
    """Return the page. `detectors` and `feeds` are by label, and `score` is the slider's initial value."""
    with gr.Blocks(title="rcnn-edge", analytics_enabled=False, fill_width=True) as page:
        with gr.Row(elem_id="top"):
            create_html(
                f"<header>{_read_text(ICON)}<div><h1>rcnn-edge</h1><p>Faster R-CNN, live</p></div></header>"
            )
            controls = Controls(detectors, score)
        controls.create_sample_note()
        with gr.Tabs():
            image_selection = file_tabs.create_image_tab(page, controls, storage)
            create_video_tab(controls, storage, video_jobs)
            live_tabs.create_webcam_tab(controls)
            live_tabs.create_camera_tab(controls, feeds)
            file_tabs.create_proposals_tab(controls, image_selection)
    return page


def get_appearance_options() -> dict[str, Any]:
    """Return keywords for `mount_gradio_app`. Gradio ships the font, so nothing is fetched from the web."""
    theme = gr.themes.Base(
        primary_hue="sky",
        neutral_hue="slate",
        font=[gr.themes.LocalFont("IBM Plex Sans", (400, 700)), "system-ui", "sans-serif"],
        font_mono=["ui-monospace", "monospace"],
    ).set(
        body_background_fill="*neutral_50",
        body_text_color_subdued="*neutral_500",
        button_primary_background_fill="*primary_700",
        button_primary_background_fill_hover="*primary_600",
        button_secondary_background_fill="white",
        button_secondary_background_fill_hover="*neutral_100",
        button_border_width="1px",
        slider_color="*primary_600",
        color_accent="*primary_600",
    )
    return {
        "theme": theme,
        "css": _read_text(STATIC / "page.css"),
        "head": "".join(
            f"<script>{_read_text(STATIC / name)}</script>" for name in ("connection.js", "page.js")
        ),
        "favicon_path": str(ICON),
        "footer_links": [],
    }


def _read_text(path: Path) -> str:
    return path.read_text("utf-8")
