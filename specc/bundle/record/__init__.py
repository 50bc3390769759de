"""The record of a plan that a bundle keeps, for `explain` and `verify`."""
