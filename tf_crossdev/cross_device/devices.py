"""Device names, destinations, and putting values on them."""

import functools
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import tensorflow as tf

from tf_crossdev._util import _tf
from tf_crossdev._util.tensors.arithmetic import DenseOrSparse
from tf_crossdev.comm import gpus

# A device's full name. A function's argument has no device until the function runs, so there
# the tensor itself stands for its device.
Place = Any


def full_name(device: Any) -> str:
    """Returns a device's full name. Outside of a session's graph, the device must exist."""
    if isinstance(device, tf.config.LogicalDevice):
        device = device.name
    elif isinstance(device, tf.DeviceSpec):
        device = device.to_string()
    if not isinstance(device, str) or not device.strip():
        raise ValueError(f"{device!r} is not a device; name one, such as '/cpu:0'.")
    if not _tf.executing_eagerly_outside_functions():
        return _complete(device, _tf.current_device(), "")
    context = _tf.context()
    context.ensure_initialized()
    name = _complete(device, context.device_name, context.host_address_space())
    if name not in context.devices():
        known = ", ".join(context.devices())
        raise ValueError(f"The device {device!r} does not exist. There are: {known}.")
    return name


@functools.lru_cache(maxsize=1024)
def _complete(device: str, current: str, host: str) -> str:
    spec = tf.DeviceSpec(replica=0, task=0, device_type="CPU", device_index=0)
    for part in (host, current, device.strip()):
        try:
            spec = spec.make_merged_spec(tf.DeviceSpec.from_string(part))
        except ValueError as error:
            raise ValueError(f"{device!r} is not the name of a device: {error}") from None
    return str(spec.replace(device_type=spec.device_type.upper()).to_string())


def full_names(devices: Any, argument: str) -> tuple[str, ...]:
    if not isinstance(devices, list | tuple) or not devices:
        raise ValueError(f"{argument} must be a list of devices and not empty; got {devices!r}.")
    names = tuple(full_name(device) for device in devices)
    if len(set(names)) < len(names):
        raise ValueError(f"{argument} names a device twice: {devices!r}.")
    return names


def is_gpu(place: Place) -> bool:
    return isinstance(place, str) and tf.DeviceSpec.from_string(place).device_type == "GPU"


def task_of(device: str) -> str:
    """Returns a device's task, such as '/job:worker/task:0'."""
    spec = tf.DeviceSpec.from_string(device)
    return str(tf.DeviceSpec(job=spec.job, task=spec.task or 0).to_string())


def place_of(value: Any) -> Place:
    tensor = value.values if isinstance(value, tf.IndexedSlices) else value
    if not tensor.device:
        return tensor
    if tf.executing_eagerly():
        return tensor.device
    eager = _tf.executing_eagerly_outside_functions()
    return _complete(tensor.device, "", _tf.context().host_address_space() if eager else "")


def places_of(destinations: Any) -> list[Place]:
    if destinations is None:
        raise ValueError("destinations is None; give a device, a list of them, or a value.")
    if isinstance(destinations, tf.distribute.DistributedValues):
        return [place_of(part) for part in destinations.values]
    if isinstance(destinations, list | tuple):
        if not destinations:
            raise ValueError("destinations is empty; give at least one device.")
        return [full_name(device) for device in destinations]
    if isinstance(destinations, tf.Tensor | tf.IndexedSlices | tf.Variable):
        return [place_of(destinations)]
    if isinstance(getattr(destinations, "value", None), tf.Variable):  # A Keras variable.
        return places_of(destinations.value)
    return [full_name(destinations)]


def on(place: Place) -> AbstractContextManager[Any]:
    return tf.device(place) if isinstance(place, str) else _tf.colocate_with(place)


def copy_to(value: DenseOrSparse, place: Place) -> DenseOrSparse:
    with on(place):
        if not isinstance(value, tf.IndexedSlices):
            return tf.identity(value)
        shape = None if value.dense_shape is None else tf.identity(value.dense_shape)
        return tf.IndexedSlices(tf.identity(value.values), tf.identity(value.indices), shape)


def deliver(copies: Sequence[DenseOrSparse], places: Sequence[Place]) -> list[DenseOrSparse]:
    """Returns a copy for each place, from a copy that is already there or else the nearest one."""
    if len(copies) == 1:
        return [copy_to(copies[0], place) for place in places]
    sources = [(place_of(copy), copy) for copy in reversed(copies)]
    by_device = {source: copy for source, copy in sources if isinstance(source, str)}
    by_task = {task_of(source): copy for source, copy in by_device.items()}

    def nearest(place: Place) -> DenseOrSparse:
        if not isinstance(place, str):
            return copies[0]
        return by_device.get(place, by_task.get(task_of(place), copies[0]))

    return [copy_to(nearest(place), place) for place in places]


def devices_on(own: Sequence[str]) -> tuple[str, ...]:
    """Returns the devices that lie on those GPUs, or else one CPU."""
    found = [f"/gpu:{i}" for i, gpu in enumerate(gpus.by_logical_index()) if gpu in own]
    return tuple(map(full_name, found or ["/cpu:0"]))


def gpus_under(names: Sequence[str]) -> list[str]:
    """Returns the GPUs that the devices lie on, or none unless all are GPUs of this process."""
    known = dict(enumerate(gpus.by_logical_index()))
    found = [is_gpu(x) and known.get(tf.DeviceSpec.from_string(x).device_index) for x in names]
    return list(map(str, found)) if all(found) else []
