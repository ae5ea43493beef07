"""A TCP proxy on loopback, whose connections a test can cut."""

import select
import socket
import socketserver
import threading
from contextlib import contextmanager, suppress
from urllib.parse import urlsplit


class _Handler(socketserver.BaseRequestHandler):
    def handle(self):
        proxy = self.server
        with suppress(OSError), socket.create_connection(proxy.target) as upstream:
            peers = {self.request: upstream, upstream: self.request}
            while True:
                readable = select.select(list(peers), [], [], 0.02)[0]
                if proxy.is_cut:
                    return
                for connection in readable:
                    if not (data := connection.recv(1 << 16)):
                        return
                    peers[connection].sendall(data)


class Proxy(socketserver.ThreadingTCPServer):
    """Forwards `url` to `target_url` while it is used as a context manager."""

    daemon_threads, request_queue_size = True, 64

    def __init__(self, target_url):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.target, self.is_cut = ("127.0.0.1", urlsplit(target_url).port), False
        self.url = f"http://127.0.0.1:{self.server_address[1]}"
        threading.Thread(target=self.serve_forever, args=[0.05], daemon=True).start()

    def __exit__(self, *_):
        self.is_cut = True
        self.shutdown()
        self.server_close()

    @contextmanager
    def cut_connections(self):
        """Close every connection, and each new one until the block ends."""
        self.is_cut = True
        try:
            yield
        finally:
            self.is_cut = False
