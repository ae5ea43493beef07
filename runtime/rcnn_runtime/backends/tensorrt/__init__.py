"""TensorRT engines: their files, plugins, runner and self-check. Every module imports without TensorRT."""
