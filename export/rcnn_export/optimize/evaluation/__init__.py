"""Selection of calibration and validation images, and measurement of a candidate's accuracy and latency."""
