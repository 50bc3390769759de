"""Fusing plain operators into onnxruntime's own. A match must account for every node and constant that it replaces."""

from specc.passes.fuse.copies import remove_copies
from specc.passes.fuse.norms import fuse_norms
from specc.passes.fuse.rotary import fuse_rotations

FUSING = (remove_copies, fuse_norms, fuse_rotations, remove_copies)
