"""Watching the GPUs' temperature, throttling and memory errors while they are held."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Self

from dropgate.errors import InfrastructureError
from dropgate.findings import Finding, warn
from dropgate.hardware.nvml import Reading, read_sensors
from dropgate.runtime.values import Frozen

EVERY_S = 5.0
THROTTLED_SHARE = 0.05


class Health(Frozen):
    samples: int = 0
    hottest_c: float = 0
    throttled_samples: int = 0
    corrected_errors: int = 0
    uncorrected_errors: int = 0
    used_gib: float = 0
    """At the last sample, over all GPUs."""

    def findings(self, host: str) -> Iterator[Finding]:
        """They are about the host, so none of them counts against a candidate."""
        if self.throttled_samples > THROTTLED_SHARE * self.samples:
            share = self.throttled_samples / self.samples
            message = f"A GPU of {host} was throttled {share:.0%} of the time, and reached {self.hottest_c:.0f} C."
            yield warn("card-throttled", message, "Check its cooling and power supply. This says nothing of the model.")
        if self.corrected_errors:
            yield warn("card-errors", f"The GPUs of {host} corrected {self.corrected_errors:,} memory errors.")

    def fault(self, host: str) -> InfrastructureError | None:
        message = f"The GPUs of {host} had {self.uncorrected_errors:,} uncorrected memory errors during the run."
        return (
            InfrastructureError(message, "Its replies were discarded. Mend the GPU, and run it again.")
            if self.uncorrected_errors
            else None
        )


class Monitor:
    def __init__(self, visible: str) -> None:
        self._gpus = [int(index) for index in visible.split(",") if index]
        self._first: Sequence[Reading] = ()
        self._over = threading.Event()
        self._thread = threading.Thread(target=self._watch, daemon=True)
        self.health: Health | None = None
        """None with no GPUs."""

    def __enter__(self) -> Self:
        self._sample()
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._over.set()
        self._thread.join()
        self._sample()

    def _watch(self) -> None:
        while self._gpus and not self._over.wait(EVERY_S):
            self._sample()

    def _sample(self) -> None:
        with suppress(InfrastructureError):
            if readings := read_sensors(self._gpus):
                self._first, so_far = self._first or readings, self.health or Health()
                pairs = list(zip(self._first, readings, strict=True))
                self.health = Health(
                    samples=so_far.samples + 1,
                    hottest_c=max(so_far.hottest_c, *(reading.temperature_c for reading in readings)),
                    throttled_samples=so_far.throttled_samples + any(reading.throttled for reading in readings),
                    corrected_errors=sum(max(now.corrected - then.corrected, 0) for then, now in pairs),
                    uncorrected_errors=sum(max(now.uncorrected - then.uncorrected, 0) for then, now in pairs),
                    used_gib=sum(reading.used_gib for reading in readings),
                )
