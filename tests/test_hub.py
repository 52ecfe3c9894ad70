"""Models by name, from Hugging Face and from folders; and the fixes for a head."""

import json
import sys

import pytest
import torch
import transformers
from support import explore, pasted
from torch import nn
from transformers.modeling_outputs import CausalLMOutput

from explorer.cli import main
from explorer.fx import nodes
from explorer.sources.hub import Request, load

pytestmark = pytest.mark.usefixtures("shared_children")
SMOL, GPT = "HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2"


@pytest.mark.parametrize(
    ("name", "length", "shapes"),
    [
        ("sentence-transformers/all-MiniLM-L6-v2", 12, {"input_ids": (1, 12)}),
        ("microsoft/resnet-50", None, {"pixel_values": (1, 3, 224, 224)}),
        ("facebook/wav2vec2-base-960h", 1, {"input_values": (1, 16000)}),
    ],
)
@pytest.mark.network
def test_an_encoder_gets_inputs_from_its_own_processor_and_its_script_too(name, length, shapes):
    run = explore(f"hf:{name}", until="export", layers=1, length=length)
    exec(run.script(), names := {})
    names["lower"] = sys.exit
    with pytest.raises(SystemExit) as stopped:
        names["main"]("unused.pte")
    calls = [node for node in stopped.value.code.graph.nodes if nodes.is_op(node)]
    assert [nodes.op_name(node.target) for node in calls] == [
        call.op for call in run._index.record.aten
    ]
    given = dict(zip(run.inputs.name, map(tuple, run.inputs["shape"]), strict=True))
    assert (run.failure, given.items() >= shapes.items()) == (None, True)
    assert all(key in run.info["chosen"] for key in given)
    later = (".layer.1.", ".layers.1.")
    modules = [
        call.site.module for call in run._index.record.aten if "conv_" not in call.site.module
    ]
    assert not any(each in name for name in modules if "stages" not in name for each in later)


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    """A folder with a small language model in it."""
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=49152, hidden_size=32, intermediate_size=32, num_hidden_layers=1,
        num_attention_heads=2, tie_word_embeddings=True,
    )  # fmt: skip
    folder = tmp_path_factory.mktemp("tiny model")
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(SMOL).save_pretrained(folder)
    return folder


class Speaker(nn.Module):
    def __init__(self, bias=False):
        super().__init__()
        self.table, self.head = nn.Embedding(1000, 64), nn.Linear(64, 1000, bias=bias)

    def forward(self, ids):
        return (self.head(self.table(ids).cumsum(1)) / 30).tanh() * 30


@pytest.mark.parametrize(
    ("backend", "bias", "scheme"),
    [("portable", True, None), ("xnnpack", False, None), ("xnnpack", True, "int8_dynamic")],
)
def test_last_logits_gives_the_models_last_position(backend, bias, scheme, tmp_path):
    from executorch.runtime import Runtime

    torch.manual_seed(0)
    model, ids = Speaker(bias).eval(), torch.randint(1000, (2, 5))
    shapes = ({1: torch.export.Dim("length", max=16)},)
    given = {"backend": backend, "dynamic_shapes": shapes, "quantize": scheme}
    offering = explore(model, (ids,), "tag", **given)
    assert offering.findings.set_index("kind").fix["all_logits"] == "last_logits"
    fixes = ["last_logits", *(["quantize_embeddings"] if scheme else [])]
    run = explore(model, (ids,), "verify", fixes=fixes, pte=tmp_path / "m.pte", **given)
    assert run.failure is None
    assert not scheme or run.quantization.quantized.all()
    program = Runtime.get().load_program(tmp_path / "m.pte")
    [logits] = program.load_method("forward").execute((ids[:, :3].contiguous(),))
    expected = model(ids[:, :3])[:, -1:]
    torch.testing.assert_close(logits, expected, rtol=0, atol=0.2 if scheme else 1e-4)
    exported = torch.export.export(model, (ids,), dynamic_shapes=shapes)
    assert pasted(run.script(), exported) == (tmp_path / "m.pte").read_bytes()


@pytest.mark.network
def test_a_model_that_fails_only_with_its_cache_on_is_told_so(tiny):
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny)
    run = explore(model, (torch.ones(1, 4, dtype=torch.long),))
    assert "only with `use_cache` on" in run.findings.message[0]
    assert model.config.use_cache


@pytest.mark.slow
@pytest.mark.network
def test_a_model_that_fails_only_in_one_export_mode_is_told_so(tiny):
    from transformers.integrations.executorch import TorchExportableModuleWithStaticCache

    model = transformers.AutoModelForCausalLM.from_pretrained(tiny).requires_grad_(False)
    model.generation_config.cache_implementation = "static"
    inputs = {"input_ids": torch.ones(1, 4, dtype=torch.long), "cache_position": torch.arange(4)}
    module = TorchExportableModuleWithStaticCache(model, 1, 16)
    run = explore(module, (), until="decompose", kwargs=inputs)
    assert (run.failure.stage, "strict=True" in run.findings.advice[0]) == ("decompose", True)


def test_code_in_a_models_files_is_not_run(tmp_path):
    config = {"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    with pytest.raises(ValueError, match="the explorer runs none"):
        load(f"hf:{tmp_path}", Request())
    assert not (tmp_path / "ran").exists()


@pytest.mark.network
def test_a_name_that_cannot_be_served_gets_a_clear_error(tiny, tmp_path, monkeypatch):
    def refused(name, words, **more):
        with pytest.raises((ValueError, FileNotFoundError), match=words):
            explore(f"hf:{name}", **more)

    transformers.CLIPConfig(architectures=["CLIPModel"]).save_pretrained(tmp_path / "clip")
    refused(tmp_path / "clip", "is a CLIPModel")
    refused(tmp_path, "no config.json")
    refused(tmp_path / "absent", "no folder")
    refused("", "needs a model's name")
    refused("a/b/c", "no model 'a/b/c'")
    refused(tiny, "length must be from 2", length=1)
    refused(tiny, "length must be from 2 to 20 for a context of 30", context=30)
    refused(tiny, "context must be from 12 to 2048", context=4096)
    refused(tiny, "text is for judging quantize", text="some words")
    refused("microsoft/resnet-50", "context is for a model that writes text", context=64)
    refused(tiny, "gets its own inputs", args=(torch.ones(1),))
    monkeypatch.setattr("explorer.sources.hub.loading.CausalLMOutputWithPast", CausalLMOutput)
    refused(tiny, "needs transformers 5.27 or later")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    refused("nobody/nothing", "Check the name and the network")


@pytest.mark.parametrize("kind", ["Bert", "GPT2", "DebertaV2"])
def test_a_folder_with_no_tokenizer_is_refused(tmp_path, kind):
    getattr(transformers, f"{kind}Config")().save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="has no tokenizer"):
        load(f"hf:{tmp_path}", Request())


@pytest.mark.parametrize(
    ("typed", "name", "more"),
    [
        (f"hf:https://huggingface.co/{GPT}/tree/main", GPT, {}),
        (f"hf:https://huggingface.co/{GPT}?library=transformers#use", GPT, {}),
        (f"hf:huggingface.co/{GPT}/", GPT, {}),
        (f"hf://{GPT}", GPT, {}),
        (f" https://hf.co/{GPT}/blob/main/config.json", GPT, {}),
        (f"https://huggingface.co/{GPT}/discussions/3", GPT, {}),
        ("https://huggingface.co/gpt2/tree/main", "gpt2", {}),
        (f"hf://{GPT}@v2", GPT, {"revision": "v2"}),
        (f"hf.co/{GPT}/tree/refs%2Fpr%2F1/a", GPT, {"revision": "refs/pr/1", "subfolder": "a"}),
    ],
)
def test_a_pasted_address_names_its_model_and_version(monkeypatch, typed, name, more):
    asked = []

    def reading(place, **given):
        asked.append((place, given))
        raise OSError("far enough")

    monkeypatch.setattr(transformers.AutoConfig, "from_pretrained", reading)
    with pytest.raises(ValueError, match="far enough"):
        explore(typed)
    assert asked == [(name, {"trust_remote_code": False, **more})]


def test_a_name_without_its_prefix_and_a_page_of_another_kind_are_told_so(capsys):
    assert main(["operators", GPT]) == 2
    assert f"write hf:{GPT}" in capsys.readouterr().err
    with pytest.raises(ValueError, match="not a model's page"):
        explore("https://huggingface.co/datasets/squad")
