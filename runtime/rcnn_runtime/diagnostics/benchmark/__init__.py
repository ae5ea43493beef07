"""`rcnn bench`: measures a model's latency, throughput, stage times, start-up and memory on each backend."""
