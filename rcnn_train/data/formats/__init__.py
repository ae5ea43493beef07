"""One reader for each label format. Each passes images and boxes to a `Collector`."""
