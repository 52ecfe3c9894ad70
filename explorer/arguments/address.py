"""The address of a device, as the argument `device` spells it."""

import re
from dataclasses import dataclass
from typing import Literal

from explorer.errors import WrongValue

_FORMS = "'local', 'ssh://[USER@]HOST[:PORT]', 'adb' or 'adb://SERIAL'"
# A name that began with a dash would be an option to ssh or adb.
_SSH = re.compile(
    r"(?i:ssh)://(?P<user>\w[^\s/:]*@)?(?:(?P<host>\w[\w.-]*)|\[(?P<ipv6>[\w:.%]+)\])"
    r"(?::(?P<port>\d{1,5}))?/?"
)
_ADB = re.compile(r"(?i:adb)(?:://(?P<serial>[\w\[][^\s/]*)?/?)?")
_TORCH_DEVICE = re.compile(r"(?i)(cpu|cuda|mps)(:\d+)?")


@dataclass(frozen=True)
class Address:
    """Where a device is. `target` is ssh's `[USER@]HOST`, or any serial number for adb."""

    kind: Literal["local", "ssh", "adb"]
    target: str = ""
    port: int | None = None

    @classmethod
    def of(cls, text: str) -> "Address":
        """Read an address. Raises `WrongValue` for any other text."""
        text = text.strip()
        if text.lower() == "local":
            return cls("local")
        if found := _ADB.fullmatch(text):
            return cls("adb", found["serial"] or "")
        if (found := _SSH.fullmatch(text)) and 0 < int(found["port"] or 22) < 2**16:
            target = (found["user"] or "") + (found["host"] or found["ipv6"])
            return cls("ssh", target, int(found["port"]) if found["port"] else None)
        hint = f" For a board, write 'ssh://{text}'." if _SSH.fullmatch(f"ssh://{text}") else ""
        if _TORCH_DEVICE.fullmatch(text):
            hint = " It is not a torch device: `backend` chooses the processor."
        raise WrongValue(f"device must be {_FORMS}, not {text!r}.{hint}")

    def __str__(self) -> str:
        if not self.target:
            return self.kind
        user, at, host = self.target.rpartition("@")
        host = f"[{host}]" if self.kind == "ssh" and ":" in host else host
        return f"{self.kind}://{user}{at}{host}" + (f":{self.port}" if self.port else "")
