"""Reads a model's files through transformers, and puts its errors in the user's terms."""

import contextlib
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

import torch
import transformers
from huggingface_hub import errors as hub_errors

from explorer.capture.failures import causes
from explorer.errors import MissingFile, WrongValue
from explorer.sources.calls import Generation, PlannedCall
from explorer.sources.forms import PAGE
from explorer.util import units

# The example text, which is repeated until it is long enough.
_TEXT = (
    "The ferry left the harbour at dawn and turned north along the coast. By noon the wind had "
    "risen, and the passengers went below to drink tea and wait for the island to come into view. "
)
# What follows the host in an address, or `hf://`. After the name may come a page of its files.
_ADDRESS = re.compile(
    r"(?:models/)?(?P<name>[^/@]+(?:/[^/@]+)??)"
    r"(?:(?:@|/(?P<page>tree|blob|resolve|raw|commits?)/)"
    r"(?P<revision>refs/\w+/[^/]+|[^/]+)(?:/(?P<inside>.+))?|/discussions(?:/.*)?)?"
)
_NOT_MODELS = ("datasets/", "spaces/", "collections/", "papers/", "docs/")
# The lists in a config that have one entry for each layer.
_BY_LAYER = ("layer_types", "mlp_layer_types")


@dataclass(frozen=True)
class Pretrained:
    """A Hugging Face model that is ready to export, with its example in `kwargs`.

    Attributes:
        chosen: Tells the user how the model and its inputs were set up.
        is_made_up: The example is synthetic, and so cannot show the model's accuracy.
    """

    module: torch.nn.Module
    kwargs: dict[str, Any]
    chosen: str
    dynamic_shapes: Any = None
    strict: bool | None = None
    steps: list[PlannedCall] = field(default_factory=list)
    generation: Generation | None = None
    title: str = ""
    is_made_up: bool = False


def tokenized(tokenizer: Any, length: int) -> Any:
    """A batch of one English text, of exactly `length` tokens."""
    text = _TEXT * (length // 20 + 1)
    return tokenizer(text, truncation=True, max_length=length, return_tensors="pt")


class ModelFiles:
    """Reads one model's files, from Hugging Face or a folder. No code among them is ever run.

    Attributes:
        remarks: Sentences for the user about what was loaded.
    """

    def __init__(self, name: str) -> None:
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
        model, loading = self._read(
            kind, "weights", config=self.config, dtype=torch.float32, output_loading_info=True
        )
        if missing := sorted(loading["missing_keys"]):
            self.remarks.append(
                f"Its files lack {units.listing(missing, 2)}, left at random values."
            )
        return model.eval().requires_grad_(False)

    def cut_to(self, layers: int) -> str:
        """Change the config to keep only the first layers.

        Returns words such as `2 of 12 layers`.
        """
        config = self.config
        if depths := getattr(config, "depths", None):
            config.depths = [min(depth, layers) for depth in depths]
            return f"{sum(config.depths)} of {sum(depths)} blocks"
        if not isinstance(whole := getattr(config, "num_hidden_layers", None), int):
            raise WrongValue(f"layers cannot cut {self.name}: its config has no count of layers")
        for name in _BY_LAYER:
            if isinstance(vars(config).get(name), list):
                setattr(config, name, getattr(config, name)[:layers])
        config.num_hidden_layers = min(whole, layers)
        return f"{config.num_hidden_layers} of {units.count(whole, 'layer')}"

    def _read(self, kind: Any, what: str, **more: Any) -> Any:
        try:
            with _quiet():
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
def _quiet() -> Iterator[None]:
    """Silence transformers, which would list every weight of the layers that were cut."""
    logging: Any = transformers.logging
    before = logging.get_verbosity()
    logging.set_verbosity_error()
    try:
        yield
    finally:
        logging.set_verbosity(before)
