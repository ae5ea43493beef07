"""Estimates when a camera's frames were due, so that frames delayed by a stall are not reported as new."""

import math

MIN_STALL_SECONDS = 0.5
CATCH_UP_SECONDS = 1.0
"""How long the burst of delayed frames may last. A camera whose clock paused is misdated for no longer."""


class ArrivalClock:
    """For one connection. After a stall, the camera's own timestamps say when each frame was due."""

    def __init__(self) -> None:
        self._previous: tuple[float, float] | None = None
        self._offset = 0.0
        self._catch_up_deadline = self._latest_estimate = -math.inf

    def estimate_arrival_time(self, receive_time: float, camera_time: float | None) -> float:
        """Return when a frame would have arrived without a stall, on the same clock as `receive_time`.

        `camera_time` is the frame's timestamp in seconds, or None if the stream has none.
        """
        estimate = receive_time
        if camera_time is not None:
            if self._previous and receive_time - self._previous[0] > MIN_STALL_SECONDS:
                self._offset = self._previous[0] - self._previous[1]
                self._catch_up_deadline = receive_time + CATCH_UP_SECONDS
            self._previous = receive_time, camera_time
            if receive_time <= self._catch_up_deadline:
                estimate = min(max(camera_time + self._offset, self._latest_estimate), receive_time)
        self._latest_estimate = estimate
        return estimate
