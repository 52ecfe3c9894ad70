"""Models by name, from Hugging Face and from folders; and the fixes for a language model."""

import json

import pytest
import torch
import transformers
from support import explore, pasted
from torch import nn

import explorer
from explorer.cli import main
from explorer.sources.hub import load

pytestmark = pytest.mark.usefixtures("shared_children")
SMOL, GPT = "HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2"


@pytest.mark.parametrize("name", [SMOL, GPT])
@pytest.mark.slow
@pytest.mark.network
def test_a_language_model_says_what_transformers_generates(name, tmp_path, capsys):
    command = ["report", f"hf:{name}", "--layers", "2", "--length", "8", "--json"]
    saved = tmp_path / "r.etrun"
    until = "benchmark" if name == SMOL else "verify"
    outputs = ["--until", until, "-o", str(tmp_path / "r.html"), "--save", str(saved)]
    assert main([*command, *outputs]) == 0
    said = [step["token"] for step in json.loads(capsys.readouterr().out)["steps"]]
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForCausalLM.from_pretrained(
        name, num_hidden_layers=2, dtype=torch.float32
    )
    prompt = tokenizer("The ferry left the harbour at dawn and turned north", return_tensors="pt")
    made = model.generate(prompt.input_ids[:, :8], max_new_tokens=11, do_sample=False)
    assert said == [tokenizer.decode(token) for token in made[0, 8:]]
    run = explorer.load(saved)
    assert run.claims.set_index("claim").status["state"] == "yes"
    assert {"all_logits", "cache_copied"} <= set(run.findings.kind)
    config, caches = model.config, run.state[run.state.name.str.contains("cache")]
    heads = getattr(config, "num_key_value_heads", config.num_attention_heads)
    assert (
        list(caches.bytes)
        == [4 * 128 * heads * config.hidden_size // config.num_attention_heads] * 4
    )
    assert "11 of 11" in str(run)
    if until == "benchmark":
        own = run.benchmarks[run.benchmarks.contender == "xnnpack"]
        assert list(own.label) == ["prefill", "decode"]
        assert list(own.tokens_per_second * own.median_ms) == pytest.approx([8000, 1000])
        assert str(run).count("tokens/s") == 4


@pytest.mark.parametrize(
    ("name", "length", "shapes"),
    [
        ("sentence-transformers/all-MiniLM-L6-v2", 12, {"input_ids": (1, 12)}),
        ("microsoft/resnet-50", None, {"pixel_values": (1, 3, 224, 224)}),
        ("openai/whisper-tiny", None, {"input_features": (1, 80, 3000)}),
    ],
)
@pytest.mark.network
def test_an_encoder_gets_inputs_from_its_own_processor_and_says_so(name, length, shapes):
    run = explore(f"hf:{name}", until="export", layers=1, length=length)
    given = dict(zip(run.inputs.name, map(tuple, run.inputs["shape"]), strict=True))
    assert (run.failure, given.items() >= shapes.items()) == (None, True)
    assert all(key in run.info["chosen"] for key in given)
    assert not any(".1." in name for name in run.decompositions.module if "stages" not in name)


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


@pytest.mark.slow
@pytest.mark.network
def test_a_folder_works_as_a_name_and_the_fixes_work_together_with_8da4w(tiny):
    fixes = ["last_logits", "write_in_place", "quantize_embeddings"]
    offered = explorer.Explorer(f"hf:{tiny}/", quantize="8da4w").start("quantize").findings
    assert "quantize_embeddings" in set(offered.fix)
    run = explore(f"hf:{tiny}", until="verify", quantize="8da4w", fixes=fixes)
    assert run.failure is None
    assert list(run.steps.ok) == [True] * 11
    assert run.file_parts.bytes.sum() < 49152 * 32 * 4 * 0.6
    assert run.memory.bytes.max() == 49152 * 4
    assert not {"all_logits", "cache_copied", "float_weight"} & set(run.findings.kind)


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
    run = explore(f"hf:{tiny}", until="decompose", strict=False)
    assert (run.failure.stage, "strict=True" in run.findings.advice[0]) == ("decompose", True)


def test_code_in_a_models_files_is_not_run(tmp_path):
    config = {"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    with pytest.raises(ValueError, match="the explorer runs none"):
        load(f"hf:{tmp_path}", None, None)
    assert not (tmp_path / "ran").exists()


@pytest.mark.network
def test_a_name_that_cannot_be_served_gets_a_clear_error(tiny, tmp_path, monkeypatch):
    def refused(name, words, **more):
        with pytest.raises((ValueError, FileNotFoundError), match=words):
            explore(f"hf:{name}", **more)

    transformers.T5Config(architectures=["T5ForConditionalGeneration"]).save_pretrained(
        tmp_path / "t5"
    )
    refused(tmp_path / "t5", "is a T5ForConditionalGeneration")
    refused(tmp_path, "no config.json")
    refused(tmp_path / "absent", "no folder")
    refused("", "needs a model's name")
    refused("a/b/c", "no model 'a/b/c'")
    refused(tiny, "length must be from 2", length=1)
    refused(tiny, "gets its own inputs", args=(torch.ones(1),))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    refused("nobody/nothing", "Check the name and the network")


@pytest.mark.parametrize("kind", ["Bert", "GPT2", "DebertaV2"])
def test_a_folder_with_no_tokenizer_is_refused(tmp_path, kind):
    getattr(transformers, f"{kind}Config")().save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="has no tokenizer"):
        load(f"hf:{tmp_path}", None, None)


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
