"""A model's steppers: the fastest kind that serves a request, kept from one call to the next."""

import logging
import threading
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

import torch

from .. import _gpu
from . import _chain, _cuda, _forward
from ._decoder import Decoder
from ._refusal import Refusal, require
from ._request import Request
from ._stepper import Stepper, capacity_for

log = logging.getLogger("mircuda")

# Between calls, so many are kept, within this share of the GPU's memory.
_MOST_IDLE, _IDLE_SHARE = 4, 1 / 32


class Steppers:
    """Valid for as long as the model has this fingerprint. Threads get a stepper each."""

    def __init__(self, fingerprint: object, device: torch.device) -> None:
        self.fingerprint, self._device = fingerprint, device
        self._lock = threading.Lock()
        self._idle: list[tuple[Hashable, Stepper]] = []  # the latest first
        self._recorders: dict[int, _cuda.Recorder] = {}
        self._decoder: Decoder | None = None
        self._refused: dict[str, str] = {}  # what the model itself does not allow, and why

    def take(self, model: Any, request: Request) -> tuple[Hashable, Stepper]:
        """To be given back, unless the call fails."""
        with self._lock:
            try:
                decoder = self._decoder = self._decoder or self._try("chain", Decoder, model)
                _chain.check_request(decoder, request)
                return self._take(
                    "chain", partial(_chain.ChainStepper, decoder=decoder), model, request
                )
            except Refusal as refusal:
                log.info("generate() cannot use a chain of mircuda's calls: %s", str(refusal))
            _forward.check_request(model, request)
            return self._take("forward", _forward.ForwardStepper, model, request)

    def give_back(self, taken: tuple[Hashable, Stepper]) -> None:
        with self._lock:
            room, kept = _IDLE_SHARE * _cuda.total_bytes(self._device), []
            for key, stepper in (taken, *self._idle[: _MOST_IDLE - 1]):
                if (size := stepper.nbytes) <= room:
                    kept.append((key, stepper))
                    room -= size
            self._idle = kept

    def _try(self, kind: str, make: Callable[..., Any], *arguments: object) -> Any:
        require(kind not in self._refused, self._refused.get(kind, ""))
        try:
            return make(*arguments)
        except Refusal as refusal:
            reason = self._refused[kind] = str(refusal)
        except Exception as error:  # transformers' loop may well work all the same
            reason = f"{type(error).__name__}: {error}"
            if not isinstance(error, torch.OutOfMemoryError):
                log.warning("generate() is slower, as its %s step failed: %s", kind, reason)
                self._refused[kind] = reason
        raise Refusal(reason)  # outside the handler, so that what was half made is freed

    def _take(
        self, kind: str, make: Callable[..., Stepper], model: Any, request: Request
    ) -> tuple[Hashable, Stepper]:
        stream = _gpu.open_gpu(self._device).current_stream()
        key = (kind, request.batch, request.windows, stream, torch.is_inference_mode_enabled())
        capacity = capacity_for(request.batch, request.length, request.final_length)
        for idle in self._idle:
            if idle[0] == key and capacity <= idle[1].capacity <= 2 * capacity:
                self._idle.remove(idle)
                return idle
        if stream not in self._recorders:
            self._recorders[stream] = _cuda.Recorder(self._device, stream)
        stepper = self._try(kind, make, model, request, self._recorders[stream])
        # The model's own pass over the prompt fills a second cache.
        if stepper.nbytes > _cuda.free_bytes(self._device):
            self._idle, stepper = [], None
            raise Refusal("there is not enough free memory")
        return key, stepper
