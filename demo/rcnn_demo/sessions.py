"""The routes by which an open page keeps its files, and a closing page gives them up."""

from fastapi import APIRouter

from rcnn_demo.storage import Storage
from rcnn_demo.video_jobs import VideoJobs

_HEARTBEAT_PATH = "/gradio_api/heartbeat/{session_id}"
"""Shadows Gradio's own route, which holds a connection open and ends the session when that drops."""


def create_session_router(storage: Storage, video_jobs: VideoJobs) -> APIRouter:
    """Return the routes that `static/connection.js` calls."""
    router = APIRouter()

    @router.get(_HEARTBEAT_PATH)
    async def renew_session(session_id: str) -> dict[str, bool]:
        # Not in the thread pool, where waiting behind detections would look like an outage.
        return {"is_new": storage.renew_session(session_id)}

    @router.delete(_HEARTBEAT_PATH)
    def end_session(session_id: str) -> None:
        video_jobs.remove_job(session_id)
        storage.remove_session(session_id)

    return router
