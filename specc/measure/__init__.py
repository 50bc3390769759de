"""Measuring speed: of a bundle, and of the hardware that it runs on."""
