"""The page across a connection that is cut and restored, in headless Chromium."""

import json

import cv2

from tests.demo.fixtures import BrowserClient, format_table_rows
from tests.demo.proxy import Proxy
from tests.runtime.streams.fixtures import read_with_opencv, wait_until, write_clip
from tests.support.oracle import make_scene


def test_results_uploads_and_videos_survive_a_dropped_connection(browser, demo, detector, tmp_path):
    frames = {"before.png": make_scene(240, 160), "during.png": make_scene(160, 200, seed=3)}
    for name, frame in frames.items():
        cv2.imwrite(str(tmp_path / name), frame)
    with Proxy(demo.url) as proxy, BrowserClient(browser, demo, url=proxy.url) as client:
        page = client.page
        outage_banner = page.locator("#banners p", has_text="Reconnecting")
        page.evaluate("window.isFirstLoad = true")
        client.upload(tmp_path / "before.png")
        client.wait_for(".about", "before.png")
        with proxy.cut_connections():
            outage_banner.wait_for()
        outage_banner.wait_for(state="detached")
        assert json.loads(client.download("JSON").read_text())["source"] == "before.png"

        with proxy.cut_connections():
            client.set_number("Minimum score", 0.5)
            client.upload(tmp_path / "during.png")
            page.locator("#banners p:has(progress)", has_text="Uploading during.png").wait_for()
            outage_banner.wait_for()
        detections = detector(frames["during.png"])
        wait_until(
            lambda: client.get_rows() == format_table_rows(detections[detections.confidence >= 0.5]) != []
        )
        assert page.locator("#banners p").count() == 0

        client.open_tab("Video")
        client.upload(write_clip(tmp_path / "walk.mkv", 120))
        client.wait_for(".working, video")
        with proxy.cut_connections():
            wait_until(lambda: demo.find_files("walk-detections.jsonl"), 120)  # It finishes without the page.
            client.set_number("Minimum score", 0.9)
            outage_banner.wait_for()
        client.wait_for("video")
        outage_banner.wait_for(state="detached")
        assert len(read_with_opencv(client.download("Video"))) == 120
        assert client.tab.locator(".settings").inner_text() == "Minimum score 0.5 · all classes"
        assert page.evaluate("window.isFirstLoad")

        # A request that never ended would hold one of the six connections that all tabs share.
        with page.expect_request_finished(lambda request: "/heartbeat/" in request.url) as heartbeat:
            pass
        assert demo.http.delete(heartbeat.value.url.removeprefix(proxy.url)).status_code == 200
        page.locator("#banners p", has_text="no longer had its files").wait_for()
        assert not page.evaluate("window.isFirstLoad")
