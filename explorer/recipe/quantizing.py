"""How a recipe quantises: by a scheme's name, a PT2E quantiser or a torchao config."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torchao.core.config import AOBaseConfig

from explorer.backends import registry
from explorer.backends.base import Backend
from explorer.backends.calls import Call, UserObject
from explorer.errors import WrongType, WrongValue, matching
from explorer.recipe import flows

_GROUP = 32


@dataclass(frozen=True)
class Quantizing:
    """A way to quantise a model: with a PT2E `quantizer`, or else with a torchao `config`.

    Attributes:
        kept_float: The modules to leave in float.
        multiple_of: A linear whose input width is not a multiple of this is left in float.
        embeddings: Embeddings are quantised too, to int8 with a scale for each row.
    """

    name: str
    quantizer: Call | UserObject | None = None
    config: Call | UserObject | None = None
    kept_float: tuple[str, ...] = ()
    multiple_of: int = 1
    embeddings: bool = False

    def flow(self, program: Any, model: Any, calibration: Any, strict: bool | None) -> Call:
        """The call that gives the quantised program."""
        extras: dict[str, Any] = {"keep_float": list(self.kept_float)} if self.kept_float else {}
        if self.embeddings:
            extras["embeddings"] = True
        if strict and self.config:
            extras["strict"] = True
        if self.quantizer:
            arguments = (program, self.quantizer, calibration)
            return Call(flows.quantized_by_pt2e, arguments, extras, pasted=True)
        if self.multiple_of > 1:
            extras["multiple_of"] = self.multiple_of
        return Call(flows.quantized_by_torchao, (program, model, self.config), extras, pasted=True)


def chosen(given: Any, backends: Sequence[Backend]) -> Quantizing | None:
    """The way to quantise that `explore`'s `quantize` asks for. Raises for a wrong value."""
    if given is None:
        return None
    if isinstance(given, str):
        return _named(given, backends)
    if isinstance(given, AOBaseConfig):
        return Quantizing(type(given).__name__, config=UserObject("config", given))
    if hasattr(given, "annotate") and not isinstance(given, type):
        return Quantizing(type(given).__name__, quantizer=UserObject("quantizer", given))
    hint = " (pass an instance, not the class)" if isinstance(given, type) else ""
    raise WrongType(
        f"quantize must be one of {', '.join(registry.schemes())}, a PT2E Quantizer or a "
        f"torchao config{hint}; not {given!r}"
    )


def _named(scheme: str, backends: Sequence[Backend]) -> Quantizing:
    """The scheme of this name, from the first backend that has it."""
    if scheme not in backends[0].withdrawn_schemes:
        scheme = matching("scheme for quantize:", scheme, registry.schemes())
    backend = next((each for each in backends if scheme in each.schemes), None)
    if backend is None:
        own = dict.fromkeys(name for each in backends for name in each.schemes)
        instead = f"Choose from: {', '.join(own)}; or pass" if own else "Pass"
        why = backends[0].withdrawn_schemes.get(scheme)
        lead = " ".join(filter(None, (f"{backends[0].name} has no scheme {scheme!r}.", why)))
        raise WrongValue(f"{lead} {instead} a PT2E Quantizer or a torchao config as quantize.")
    if scheme == "8da4w":
        config = Call(flows.int4_in_groups_of_32, pasted=True)
        return Quantizing(scheme, config=config, multiple_of=_GROUP)
    return Quantizing(scheme, quantizer=backend.quantizer(scheme))
