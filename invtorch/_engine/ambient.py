"""The part of a snapshot that belongs to no object: random state, autocast and other switches (rule 6)."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from . import private

Switch = tuple[Callable[[], Any], Callable[[Any], Any]]  # a getter and a setter


def _stream(get: Callable[[], Tensor], put: Callable[[Tensor], Any]) -> Switch:
    """A random stream whose state is bytes, which compare far faster than a tensor does."""
    array = ctypes.c_char * get().nbytes

    def get_bytes() -> bytes:
        state = get()
        return array.from_address(state.data_ptr()).raw

    return get_bytes, lambda state: put(torch.frombuffer(bytearray(state), dtype=torch.uint8))


@functools.cache
def _switches(devices: frozenset[torch.device]) -> tuple[list[Switch], list[Switch], list[str]]:
    """The settings, the random streams and the device types for a call on `devices`."""
    settings: list[Switch] = [
        (torch.is_grad_enabled, private.set_grad_enabled),
        (torch.is_autocast_cache_enabled, torch.set_autocast_cache_enabled),
        (torch.get_default_dtype, torch.set_default_dtype),
        *private.ATTENTION_SWITCHES,
    ]
    streams = [_stream(torch.default_generator.get_state, torch.default_generator.set_state)]
    bind = functools.partial
    for device in devices:
        if device.type not in ("cpu", "meta"):
            module = torch.get_device_module(device)
            streams.append(_stream(bind(module.get_rng_state, device), bind(module.set_rng_state, device=device)))
    kinds = [kind for kind in {"cpu", *(each.type for each in devices)} if torch.amp.is_autocast_available(kind)]
    for kind in kinds:
        settings.append((bind(torch.is_autocast_enabled, kind), bind(torch.set_autocast_enabled, kind)))
        settings.append((bind(torch.get_autocast_dtype, kind), bind(torch.set_autocast_dtype, kind)))
    return settings, streams, kinds


class Ambient:
    """`generators` are the caller's own. None leaves every random stream alone."""

    autocast: frozenset[torch.dtype] = frozenset()
    random: Sequence[tuple[Callable[[], bytes], Callable[[bytes], Any], bytes]] = ()
    random_after: Sequence[tuple[Callable[[bytes], Any], bytes]] = ()

    def __init__(self, devices: Iterable[torch.device], generators: list[torch.Generator] | None) -> None:
        self.switches, streams, kinds = _switches(frozenset(devices))
        self.settings = tuple([get() for get, _ in self.switches])
        for kind in filter(torch.is_autocast_enabled, kinds):
            self.autocast |= {torch.get_autocast_dtype(kind)}
        if generators is not None:
            own = [_stream(each.get_state, each.set_state) for each in generators]
            self.random = [(get, put, get()) for get, put in streams + own]

    def close(self, skippable: bool) -> None:
        """Forgets the streams that the call did not draw from: a CPU state takes 5 KB."""
        self.random = [(get, put, state) for get, put, state in self.random if get() != state] or ()
        if skippable:
            self.random_after = [(put, get()) for get, put, _ in self.random]

    def replay(self, call: Callable[[], Any]) -> Any:
        undo: list[tuple[Callable[[Any], Any], Any]] = []
        try:
            for (get, put), value in zip(self.switches, self.settings, strict=True):
                if (now := get()) != value:
                    undo.append((put, now))
                    put(value)
            for get, put, state in self.random:
                undo.append((put, get()))
                put(state)
            return call()
        finally:
            for put, now in reversed(undo):
                put(now)

    def rewind(self) -> None:
        for _, put, state in self.random:
            put(state)

    def skip(self) -> None:
        for put, state in self.random_after:
            put(state)
