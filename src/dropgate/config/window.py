"""The hours in which a host may be used."""

import re
from datetime import datetime, time, timedelta
from typing import Annotated, Any, Self
from zoneinfo import ZoneInfo, available_timezones

from pydantic import AfterValidator, BeforeValidator, model_validator

from dropgate.config.files import Section


def _clock(value: object) -> time:
    match = re.fullmatch(r"([01]?\d|2[0-3]):([0-5]\d)(?::([0-5]\d))?|24:00", str(value).strip())
    if match is None:
        raise ValueError(f"{value!r} is not a time of day such as 22:00")
    hour, minute, second = (int(part or 0) for part in match.groups())
    return time(hour, minute, second)


def _zone(name: str) -> str:
    known = {zone.lower(): zone for zone in available_timezones()}
    if name.lower() not in known:
        raise ValueError(f"{name!r} is not a time zone such as Europe/Berlin or UTC")
    return known[name.lower()]


TimeZone = Annotated[str, AfterValidator(_zone)]


class Window(Section):
    start: Annotated[time, BeforeValidator(_clock)]
    end: Annotated[time, BeforeValidator(_clock)]
    timezone: TimeZone | None = None
    """With none, the local time of the machine that reads the file."""

    @model_validator(mode="after")
    def _has_a_length(self) -> Self:
        if self.start == self.end:
            raise ValueError("a window must end at another time than it starts")
        return self

    def span(self, now_s: float) -> tuple[float, float]:
        """When the window that holds this moment, or else the next one, opens and closes."""
        zone = ZoneInfo(self.timezone) if self.timezone else None
        day = datetime.fromtimestamp(now_s, zone).date() - timedelta(days=1)
        while True:
            closes = datetime.combine(day + timedelta(days=self.end < self.start), self.end, zone).timestamp()
            if closes > now_s:
                return datetime.combine(day, self.start, zone).timestamp(), closes
            day += timedelta(days=1)


def _one_line(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    if match := re.fullmatch(r"([\d:]+) *(?:-|\u2013|to) *([\d:]+)(?: +(\S+))?", value.strip()):
        return {name: part for name, part in zip(("start", "end", "timezone"), match.groups(), strict=True) if part}
    raise ValueError(f"{value!r} is not a window such as 22:00-06:00 Europe/Berlin")


WindowField = Annotated[Window | None, BeforeValidator(_one_line)]


def show_moment(moment_s: float) -> str:
    return datetime.fromtimestamp(moment_s).astimezone().strftime("%a %d %b %H:%M %Z")
