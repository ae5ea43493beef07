"""`rcnn doctor`: lists the hardware and libraries, and checks each backend against reference detections."""
