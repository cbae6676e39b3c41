"""Re-exports the public compression options. `comm/compression.py` implements them."""

from tf_crossdev.comm.compression import TwoBit

__all__ = ["TwoBit"]
