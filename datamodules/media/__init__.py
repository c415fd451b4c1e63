"""Decoding of images and video, and the cache of decoded frames."""
