import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from rcnn_runtime.system.signals import handle_signals


def test_the_handler_receives_signals_and_is_removed_after_an_error():
    received, previous_handler = [], signal.getsignal(signal.SIGTERM)
    with pytest.raises(KeyError), handle_signals([signal.SIGTERM], received.append):
        signal.raise_signal(signal.SIGTERM)
        raise KeyError
    assert received == [signal.SIGTERM]
    assert signal.getsignal(signal.SIGTERM) is previous_handler


def test_no_handler_is_installed_outside_the_main_thread():
    def get_handler_in_block():
        with handle_signals([signal.SIGTERM], print):
            return signal.getsignal(signal.SIGTERM)

    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(get_handler_in_block).result() is signal.getsignal(signal.SIGTERM)
