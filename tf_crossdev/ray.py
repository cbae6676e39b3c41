"""Calls a function on workers that a Ray cluster starts. It needs the extra "ray"."""

from tf_crossdev.launcher.ray_launch import launch

__all__ = ["launch"]
