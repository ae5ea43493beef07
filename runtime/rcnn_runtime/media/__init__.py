"""Decoding, encoding, resizing and drawing of images and video."""
