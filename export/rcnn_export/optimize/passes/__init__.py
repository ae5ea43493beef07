"""Graph edits that make a model faster, or that recover the accuracy which those edits cost."""
