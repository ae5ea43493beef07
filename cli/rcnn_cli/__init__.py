"""The `rcnn` command."""
