"""What the server refuses, tried with files that the tests write and the loopback camera that they start."""

import httpx
import pytest

from tests.demo.fixtures import LOGIN


def make_event(demo, value):
    """A change of model, with `value` in the model's place."""
    config = demo.http.get("/config").json()
    index = next(
        dependency["id"]
        for dependency in config["dependencies"]
        if len(dependency["inputs"]) == 1 and not dependency["queue"]
    )
    return {"data": [value], "fn_index": index, "session_hash": "test"}


def make_file_data(path):
    return {"path": str(path), "url": str(path), "meta": {"_type": "gradio.FileData"}}


@pytest.mark.parametrize(
    "route", ["/", "/config", "/theme.css", "/gradio_api/info", "/gradio_api/heartbeat/a"]
)
def test_every_route_needs_the_login(demo, route):
    for login in (None, (LOGIN[0], "wrong")):
        assert httpx.get(demo.url + route, auth=login, trust_env=False).status_code == 401


def test_no_file_or_address_is_opened_for_a_client(demo, camera, monkeypatch):
    requested_paths = []
    monkeypatch.setattr(
        camera.RequestHandlerClass, "do_GET", lambda handler: requested_paths.append(handler.path)
    )
    private = demo.directory / "private.txt"
    private.write_text("private")
    assert demo.http.post("/gradio_api/run/predict", json=make_event(demo, "odd.onnx")).status_code == 200
    for target in (private, private.name, f"{demo.storage}/../{private.name}", camera.url("asked")):
        for value in (make_file_data(target), [{"nested": make_file_data(target)}]):
            assert demo.http.post("/gradio_api/run/predict", json=make_event(demo, value)).status_code == 403
        quoted = str(target).replace("..", "%2E%2E")
        assert demo.http.get(f"/gradio_api/file={quoted}").status_code == 403
        assert demo.http.get(f"/gradio_api/proxy={quoted}").status_code == 404
        assert demo.http.get(f"/gradio_api/file/{quoted}").status_code == 404
    assert "/asked" not in requested_paths


def test_only_the_pages_own_routes_answer(demo):
    assert "default-src 'self'" in demo.http.get("/").headers["content-security-policy"]
    for route in ("/?deep_link=a", "/monitoring", "/gradio_api/runs", "/gradio_api/openapi.json", "/docs"):
        assert demo.http.get(route).status_code == 404
    for route in ("process_recording", "component_server", "vibe-code", "call/show", "queue/join"):
        assert demo.http.post(f"/gradio_api/{route}", json={}).status_code == 404
    assert demo.http.get("/gradio_api/app_id").status_code == 200
    assert demo.http.get("/config").json()["analytics_enabled"] is False
    assert demo.http.get("/config", headers={"Origin": "http://127.0.0.1:1"}).status_code == 403


def test_uploads_and_events_are_limited_and_uploads_are_not_served(demo):
    def upload(*sizes):
        files = [("files", ("limit.bin", bytes(size))) for size in sizes]
        return demo.http.post("/gradio_api/upload", files=files)

    assert upload((1 << 20) + 1).status_code == upload(600_000, 600_001).status_code == 413
    assert demo.find_files("limit.bin") == []
    (path,) = upload(1 << 20).json()
    assert demo.http.get(f"/gradio_api/file={path}").status_code == 403
    assert demo.http.post("/gradio_api/upload", content=iter([b"no length"])).status_code == 411
    assert (
        demo.http.post("/gradio_api/run/predict", json=make_event(demo, "x" * (4 << 20))).status_code == 413
    )
    assert demo.http.post("/gradio_api/run/predict", content=b"{").status_code == 400
