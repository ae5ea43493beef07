"""Search for the fastest model within an AP budget. Only distillation imports torch.

`pipeline.run_optimization` is the entry point. Each subpackage imports only those below it:

- `search` proposes candidates, builds them from the source model, and accepts or rejects them.
- `passes` edits graphs: low-rank factorisation, pruning, int8 quantization, refitting and distillation.
- `evaluation` selects images, and measures a graph's accuracy and latency.

The source is the model that the user gives. Passes are fitted to the calibration images, and accuracy is
measured on separate validation images.
"""
