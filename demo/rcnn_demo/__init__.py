"""The browser demo.

server     starts and stops it              page, *_tabs  the Gradio layout and its events
access     which requests reach Gradio      analysis      an image or video, from file to downloads
storage    each session's files             cameras       the newest frame of each camera
models     the detectors and their filters  markup        results as HTML
sessions   the heartbeat of an open page    video_jobs    videos in background threads
"""
