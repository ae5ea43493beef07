"""Training, from labelled images to a run directory. `session.run_training` is the entry point.

`matching`, `losses` and `pooling` are functions of tensors, and depend on no other part of training.
"""
