"""Reads a model's files through transformers, and puts its errors in the user's terms."""

import contextlib
import json
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

import torch
import transformers
from huggingface_hub import errors as hub_errors
from transformers.modeling_outputs import CausalLMOutputWithPast

from explorer.capture.failures import causes
from explorer.errors import MissingFile, WrongValue
from explorer.recipe.model_code import IMPORT_PATH, ModelCode, path_code, quoted
from explorer.sources.calls import PlannedCall
from explorer.sources.defaults import Defaults
from explorer.sources.forms import PAGE
from explorer.sources.generation import Generation
from explorer.util import units

# What follows the host in an address, or `hf://`. After the name may come a page of its files.
_ADDRESS = re.compile(
    r"(?:models/)?(?P<name>[^/@]+(?:/[^/@]+)??)"
    r"(?:(?:@|/(?P<page>tree|blob|resolve|raw|commits?)/)"
    r"(?P<revision>refs/\w+/[^/]+|[^/]+)(?:/(?P<inside>.+))?|/discussions(?:/.*)?)?"
)
_NOT_MODELS = ("datasets/", "spaces/", "collections/", "papers/", "docs/")
# The lists in a config that have one entry for each layer.
_BY_LAYER = ("layer_types", "mlp_layer_types")
_DECODER_LAYERS = ("decoder_layers", "num_decoder_layers")


@dataclass(frozen=True)
class StandIn:
    """A language model with ExecuTorch's attention and cache ops; or None, and `why_not`."""

    module: torch.nn.Module | None
    why_not: str
    code: ModelCode


@dataclass(frozen=True)
class Pretrained:
    """A Hugging Face model that is ready to export.

    Attributes:
        examples: As `explore` takes `methods`.
        chosen: Tells the user how the model and its inputs were set up.
        is_made_up: The example is synthetic, and so cannot show the model's accuracy.
    """

    module: torch.nn.Module
    examples: dict[str, Any]
    chosen: str
    code: ModelCode
    dynamic_shapes: Any = None
    defaults: Defaults = field(default_factory=Defaults)
    steps: list[PlannedCall] = field(default_factory=list)
    generation: Generation | None = None
    with_llm_ops: StandIn | None = None
    title: str = ""
    is_made_up: bool = False


@dataclass(frozen=True)
class Example:
    """The inputs that `maker` gave, from the processor and further `arguments`, as code."""

    inputs: Any
    words: str
    maker: Callable[..., Any]
    arguments: str

    @property
    def code(self) -> str:
        """The call that makes the inputs in a script."""
        return f"{self.maker.__name__}(processor{self.arguments})"


class ModelFiles:
    """Reads one model's files, from Hugging Face or a folder. No code among them is ever run.

    Args:
        home: The folder that a script will be in, if that is known.

    Attributes:
        remarks: Sentences for the user about what was loaded.
    """

    def __init__(self, name: str, home: Path | None = None) -> None:
        self._version: dict[str, str] = {}
        if address := _address_in(name):
            name, self._version = _model_at(address)
        self.name = name.rstrip("/") or name
        if not name:
            raise WrongValue("hf: needs a model's name or folder, as in hf:distilbert/distilgpt2")
        folder = Path(self.name).expanduser()
        if folder.is_dir() and not (folder / "config.json").is_file():
            raise MissingFile(
                f"{name} is a folder with no config.json, so no model was saved there"
            )
        if not folder.is_dir() and name.startswith((".", "/", "~")):
            raise MissingFile(f"there is no folder at {name}")
        self._place = str(folder) if folder.is_dir() else self.name
        self._place_code = path_code(folder, home) if folder.is_dir() else quoted(self.name)
        self._changes: dict[str, Any] = {}
        self._kind_name, self._lacks_weights = "", False
        self.config = self._read(transformers.AutoConfig, "config")
        self.remarks = [f"Its {key} is {value}." for key, value in self._version.items()]

    def processor(self) -> Any:
        """Load the model's tokenizer, image processor or feature extractor."""
        found = self._read(transformers.AutoProcessor, "tokenizer or processor")
        if isinstance(found, transformers.PreTrainedTokenizerBase) and _has_no_vocabulary(found):
            raise WrongValue(
                f"{self.name} has no tokenizer. Save one there with `tokenizer.save_pretrained`, "
                "or load the model yourself and pass it with example inputs."
            )
        return found

    def model(self, kind: Any) -> Any:
        """Load the weights into the class `kind`, in float32 and for inference."""
        # A script can then give any missing weight the same values.
        torch.manual_seed(0)
        model, loading = self._read(
            kind, "weights", config=self.config, dtype=torch.float32, output_loading_info=True
        )
        self._kind_name, self._lacks_weights = kind.__name__, bool(loading["missing_keys"])
        if missing := sorted(loading["missing_keys"]):
            self.remarks.append(
                f"Its files lack {units.listing(missing, 2)}, left at random values."
            )
        return model.eval().requires_grad_(False)

    def file(self, name: str) -> Path | None:
        """The path of one of the model's files, or None if it has none of that name."""
        with contextlib.suppress(OSError):
            found = transformers.utils.cached_file(self._place, name, **self._version)
            return Path(found) if found else None
        return None

    def cut_to(self, layers: int) -> str:
        """Change the config to keep only the first layers, of an encoder and a decoder alike.

        Returns words such as `2 of 12 layers`.
        """
        config = self.config
        if depths := getattr(config, "depths", None):
            self._change("depths", [min(depth, layers) for depth in depths])
            return f"{sum(config.depths)} of {sum(depths)} blocks"
        if not isinstance(whole := getattr(config, "num_hidden_layers", None), int):
            raise WrongValue(f"layers cannot cut {self.name}: its config has no count of layers")
        for name in _BY_LAYER:
            if isinstance(vars(config).get(name), list):
                self._change(name, getattr(config, name)[:layers])
        for name in ("num_hidden_layers", *_DECODER_LAYERS):
            if isinstance(count := getattr(config, name, None), int):
                self._change(config.attribute_map.get(name, name), min(count, layers))
        return f"{config.num_hidden_layers} of {units.count(whole, 'layer')}"

    def _change(self, name: str, value: Any) -> None:
        setattr(self.config, name, value)
        self._changes[name] = value

    def code(self, *lines: str, **rest: Any) -> ModelCode:
        """The code that loads `model` and `processor` as was done here, and then runs `lines`."""
        version = [f"{key}={quoted(value)}" for key, value in self._version.items()]
        changes = [f"{key}={json.dumps(value)}" for key, value in self._changes.items()]
        settings = ", ".join(("name", *version, "dtype=torch.float32", *changes))
        loading = (
            *["torch.manual_seed(0)  # The model's files lack some weights."] * self._lacks_weights,
            f"name = {self._place_code}",
            f"processor = AutoProcessor.from_pretrained({', '.join(('name', *version))})",
            f"model = {self._kind_name}.from_pretrained({settings})",
            "model.eval().requires_grad_(False)",
        )
        classes = (
            f"from transformers import {each}" for each in ("AutoProcessor", self._kind_name)
        )
        imports = ("import torch", *classes, *[IMPORT_PATH] * self._place_code.startswith("Path("))
        return ModelCode(Path(self.name).name, (*loading, *lines), imports=imports, **rest)

    def _read(self, kind: Any, what: str, **more: Any) -> Any:
        try:
            with quiet():
                return kind.from_pretrained(
                    self._place, trust_remote_code=False, **self._version, **more
                )
        except Exception as error:
            raise WrongValue(self._why_not(what, error)) from error

    def _why_not(self, what: str, error: Exception) -> str:
        def is_from(*kinds: type) -> bool:
            return any(isinstance(each, kinds) for each in causes(error))

        if is_from(hub_errors.GatedRepoError):
            return (
                f"{self.name} is gated. Accept its terms on Hugging Face, and run `hf auth login`."
            )
        if is_from(hub_errors.RevisionNotFoundError):
            return f"{self.name} has no revision {self._version.get('revision', 'main')!r}"
        if is_from(hub_errors.RepositoryNotFoundError, hub_errors.HFValidationError):
            return (
                f"there is no model {self.name!r} on Hugging Face (or it is private), and no "
                "folder of that name"
            )
        if is_from(hub_errors.LocalEntryNotFoundError, hub_errors.OfflineModeIsEnabled):
            return (
                f"{self.name} is not in the local cache, and Hugging Face could not be reached or "
                "refused it. Check the name and the network, or give a folder."
            )
        if "trust_remote_code" in str(error):
            return (
                f"{self.name} needs code from its own files, and the explorer runs none. If you "
                "trust it, load the model yourself and pass that."
            )
        return f"the {what} of {self.name} could not be read: {' '.join(str(error).split())}"


def why_no_cache(name: str) -> str:
    """Why this release of transformers cannot give a model a cache; empty if it can."""
    # Earlier releases call it `past_key_values`.
    if "cache" in CausalLMOutputWithPast.__dataclass_fields__:
        return ""
    return (
        f"To give {name} a cache, hf: needs transformers 5.27 or later, and so Python 3.11 or "
        f"later. This is transformers {transformers.__version__}."
    )


def _address_in(name: str) -> str:
    """The path of a pasted address; empty for a plain name or a folder."""
    if Path(name).is_dir():
        return ""
    if page := PAGE.match(name):
        return name[page.end() :] or "/"
    return name[2:] if name.startswith("//") else ""


def _model_at(address: str) -> tuple[str, dict[str, str]]:
    """The model's name, with the revision and subfolder where the address has others."""
    path = urlsplit(address).path.strip("/")
    if path.startswith(_NOT_MODELS) or not (found := _ADDRESS.fullmatch(path)):
        raise WrongValue(f"{address} is not a model's page on Hugging Face; write hf:OWNER/NAME")
    inside = unquote(found["inside"] or "")
    version = {
        "revision": unquote(found["revision"] or ""),
        "subfolder": inside if found["page"] == "tree" else inside.rpartition("/")[0],
    }
    return found["name"], {
        key: value for key, value in version.items() if value not in ("", "main")
    }


def _has_no_vocabulary(tokenizer: Any) -> bool:
    """Whether this is the empty tokenizer that transformers makes when it finds no files."""
    special = set(tokenizer.all_special_tokens)
    is_small = len(tokenizer) <= 2 * len(special) + 1
    return is_small and not any(map(str.isalnum, "".join(tokenizer.get_vocab().keys() - special)))


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    """Silence transformers, which would list every weight of the layers that were cut."""
    logging: Any = transformers.logging
    before = logging.get_verbosity()
    logging.set_verbosity_error()
    try:
        yield
    finally:
        logging.set_verbosity(before)
