"""Rewrites from graph to graph. `load` lists those that every model goes through."""
