"""The state that belongs to no object: autocast, modes, other switches and random numbers (rule 6)."""

from __future__ import annotations

import ctypes
import functools
import operator
import sys
import threading
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from .. import private

Switch = tuple[Callable[[], Any], Callable[[Any], Any]]  # a getter and a setter
Undo = list[tuple[Callable[[Any], Any], Any]]  # setters, and the values that they are to put back
Devices = frozenset[torch.device]  # other than the CPU

call: Callable[[Callable[[], Any]], Any] = getattr(operator, "call", operator.methodcaller("__call__"))  # Python 3.10
_latest: dict[Devices, weakref.ref[Settings]] = {}

# Before Python 3.12, the garbage collector can run inside `get_state`, and let in a thread that then waits for the
# generator's mutex without giving up the GIL. Later Pythons go without this lock, since Ctrl-C could leave it held.
_generator_lock = threading.RLock() if sys.version_info < (3, 12) else None


def roll_back(undo: Undo) -> None:
    """Puts the old values back, last first. If Ctrl-C interrupts it, a second call finishes the job."""
    while undo:
        put, value = undo[-1]
        put(value)
        del undo[-1]


def keep_backward_on_this_thread(undo: Undo) -> None:
    """Lets a replay take gradients itself. The device's thread could not serve it, since that may be waiting for it."""
    undo.append((torch.autograd.set_multithreading_enabled, torch.autograd.is_multithreading_enabled()))
    torch.autograd.set_multithreading_enabled(False)


def enter(context: AbstractContextManager[Any], undo: Undo) -> None:
    """Stays in `context` until `undo` is rolled back."""
    context.__enter__()
    undo.append((functools.partial(context.__exit__, None, None), None))


@functools.cache
def _switches(devices: Devices) -> tuple[list[Switch], list[str]]:
    """The switches that affect a call on `devices`, and the kinds of device that autocast serves there."""
    switches: list[Switch] = [(torch.get_default_dtype, torch.set_default_dtype), *private.SWITCHES]
    kinds = [kind for kind in {"cpu", *(each.type for each in devices)} if torch.amp.is_autocast_available(kind)]
    bind = functools.partial
    for kind in kinds:
        switches.append((bind(torch.is_autocast_enabled, kind), bind(torch.set_autocast_enabled, kind)))
        switches.append((bind(torch.get_autocast_dtype, kind), bind(torch.set_autocast_dtype, kind)))
    return switches, kinds


class Settings:
    """The positions of the switches at one moment."""

    def __init__(self, devices: Devices) -> None:
        self.switches, kinds = _switches(devices)
        self.getters = [get for get, _ in self.switches]
        self.values = self.read()
        self.autocast = set(map(torch.get_autocast_dtype, filter(torch.is_autocast_enabled, kinds)))
        self.rounds_on_cpu, self.rounds_on_devices = private.rounds_products(()), private.rounds_products(devices)

    def read(self) -> list[Any]:
        return list(map(call, self.getters))

    def apply(self, undo: Undo) -> None:
        found = self.read()
        if found != self.values:
            for (_, put), now, then in zip(self.switches, found, self.values, strict=True):
                if now != then:
                    undo.append((put, now))
                    put(then)


def current_settings(devices: Devices) -> Settings:
    """The settings as they are now. They seldom change, so calls share one object for as long as something holds it."""
    settings = _latest[devices]() if devices in _latest else None
    if settings is None or list(map(call, settings.getters)) != settings.values:
        _latest[devices] = weakref.ref(settings := Settings(devices))
    return settings


def _as_bytes(get: Callable[[], Tensor], put: Callable[[Tensor], Any]) -> Switch:
    """A generator whose state is bytes, which compare far faster than a tensor does."""
    with _generator_lock or nullcontext():
        array = ctypes.c_char * get().nbytes

    def get_bytes() -> bytes:
        if _generator_lock is None:  # This runs for every call, where `nullcontext` would show.
            state = get()
        else:
            with _generator_lock:
                state = get()
        return array.from_address(state.data_ptr()).raw

    def put_bytes(state: bytes) -> None:
        with _generator_lock or nullcontext():
            put(torch.frombuffer(bytearray(state), dtype=torch.uint8))

    return get_bytes, put_bytes


@functools.cache
def generators(devices: Devices) -> list[Switch]:
    """PyTorch's default random generators, for the CPU and for `devices`."""
    found = [_as_bytes(torch.default_generator.get_state, torch.default_generator.set_state)]
    for device in devices:
        if device.type != "meta":
            module = torch.get_device_module(device)
            get = functools.partial(module.get_rng_state, device)
            if device.type == "cuda":  # without three Python calls on the way
                get = module.default_generators[device.index].get_state
            found.append(_as_bytes(get, functools.partial(module.set_rng_state, device=device)))
    return found
