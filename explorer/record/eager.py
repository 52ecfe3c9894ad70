"""Plain data about Inductor's eager kernel cache."""

from dataclasses import dataclass

from explorer.util import units


@dataclass(frozen=True)
class Entry:
    """One kernel in the cache.

    `status` is `ok`, `corrupt`, `missing library`, `dynamic shape`, `unloadable` or `unused`.
    """

    op: str
    device: str
    status: str
    detail: str = ""
    arguments: tuple[str, ...] = ()
    library: str | None = None
    library_bytes: int | None = None
    source: str = ""


@dataclass(frozen=True)
class Lookup:
    """Whether the cache has a kernel for a call.

    For a miss, `reason` names the fields that differ from the nearest entry.
    """

    hit: bool
    reason: str = ""
    library: str | None = None


@dataclass(frozen=True)
class CompileResult:
    """`status` is `compiled`, `hit`, `refused` or `failed`. `ok` is whether it matches eager."""

    op: str
    arguments: str
    status: str
    detail: str = ""
    library: str | None = None
    ok: bool | None = None
    max_abs_error: float | None = None
    kernel_ms: float | None = None
    eager_ms: float | None = None
    options: str = ""

    def __str__(self) -> str:
        if self.kernel_ms is None or self.eager_ms is None:
            return f"{self.op}: {self.status}; {self.detail}."
        times = (
            f"{units.duration(self.kernel_ms)} against eager's {units.duration(self.eager_ms)} on "
            "this host"
        )
        remark = f"; {self.detail}" if self.detail else ""
        return (
            f"{self.op}: {self.status}, and {'matches' if self.ok else 'does not match'} eager; "
            f"{times}{remark}."
        )
