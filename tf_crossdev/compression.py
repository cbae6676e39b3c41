"""Ways to send gradients between hosts in fewer bytes, for the `compression` argument."""

from tf_crossdev.comm.compression import TwoBit

__all__ = ["TwoBit"]
