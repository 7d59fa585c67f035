"""Choosing the wire devices: the devices on which a process group communicates."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist


def list_wire_devices(group: Any) -> list[Any]:
    """Return the devices on which `group` communicates.

    The list starts with the CPU if `group` has a CPU backend, followed by each accelerator that has
    its own backend. The first device transfers control messages, and every tensor whose device is
    not in the list.
    """
    backends = dict(entry.split(":") for entry in str(dist.get_backend_config(group)).split(","))
    accelerators = [
        device_type
        for device_type, backend in backends.items()
        if backend != backends.get("cpu") and getattr(torch, device_type).is_available()
    ]
    cpu_types = ["cpu"] if "cpu" in backends else []
    return [torch.device(device_type) for device_type in cpu_types + accelerators]


def select_wire_device_index(tensor: Any, devices: list[Any]) -> int:
    """Return the index in `devices` of the device to use for transferring `tensor`."""
    for device_index in range(1, len(devices)):
        if devices[device_index].type == tensor.device.type:
            return device_index
    return 0


@contextlib.contextmanager
def use_group_devices(group: Any) -> Iterator[list[Any]]:
    """Yield the devices on which `group` communicates.

    Inside the `with` block, the current device is `group.bound_device_id`. torch then uses that
    device for object collectives, and for any device that is specified without an index.
    """
    devices = list_wire_devices(group)
    bound_device = (group or dist.group.WORLD).bound_device_id
    with contextlib.ExitStack() as stack:
        if bound_device is not None and bound_device.type != "cpu":
            stack.enter_context(getattr(torch, bound_device.type).device(bound_device))
        yield devices
