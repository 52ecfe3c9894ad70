"""Models that write text, against transformers' own `generate` and ExecuTorch's own runner."""

import json
import runpy
import sys

import pytest
import torch
import transformers
import upstream_llm
from processes import command
from support import explore

import explorer
from explorer.cli import main

pytestmark = [pytest.mark.usefixtures("shared_children"), pytest.mark.network, pytest.mark.slow]
SMOL, GPT = "HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2"
SMALL = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 4, "head_dim": 16}


def claims_of(run):
    return dict(zip(run.claims.claim, run.claims.status, strict=True))


def bytes_by_script(run, folder, monkeypatch):
    assert "explorer" not in run.script()
    (folder / "export.py").write_text(run.script())
    monkeypatch.setattr(sys, "argv", ["export.py", str(folder / "theirs.pte")])
    runpy.run_path(str(folder / "export.py"), run_name="__main__")
    return (folder / "theirs.pte").read_bytes()


def saved(folder, kind="Llama", **more):
    """A folder with a small language model in it."""
    torch.manual_seed(0)
    config = getattr(transformers, f"{kind}Config")(
        vocab_size=49152, num_hidden_layers=1, num_key_value_heads=2, eos_token_id=2,
        bos_token_id=1, tie_word_embeddings=True, initializer_range=0.3, **SMALL | more,
    )  # fmt: skip
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(SMOL).save_pretrained(folder)
    return folder


def test_gpt2_writes_what_transformers_does_in_the_llm_runner(tmp_path, capsys, show):
    outputs = ["-o", str(tmp_path / "r.html"), "--save", str(tmp_path / "r.etrun"), "--json"]
    flags = ["--layers", "2", "--length", "8", "--context", "300", "--benchmark-seconds", "0.3"]
    assert main(["report", f"hf:{GPT}", *flags, *outputs]) == 0
    printed = json.loads(capsys.readouterr().out)
    tokenizer = transformers.AutoTokenizer.from_pretrained(GPT)
    model = transformers.AutoModelForCausalLM.from_pretrained(GPT, n_layer=2)
    prompt = tokenizer("The ferry left the harbour at dawn and turned north", return_tensors="pt")
    made = model.generate(prompt.input_ids[:, :8], max_new_tokens=32, do_sample=False)[0, 8:]
    assert [step["token"] for step in printed["steps"]] == list(map(tokenizer.decode, made[:11]))
    texts = {row["writer"]: row["text"] for row in printed["texts"]}
    assert texts == dict.fromkeys(("TextLLMRunner", "the float model"), tokenizer.decode(made))

    run = explorer.load(tmp_path / "r.etrun")
    assert {claims_of(run)[name] for name in ("matches", "state", "generates")} == {"yes"}
    assert (list(run.state.bytes), run.state.copied_bytes.sum()) == ([4 * 300 * 768] * 4, 0)
    assert run.operators.set_index("name").calls["llama::custom_sdpa.out"] == 2
    assert not run.findings.message.str.contains("custom_sdpa|update_cache|auto_func").any()
    own = run.benchmarks[run.benchmarks.contender == "xnnpack"]
    assert list(own.tokens_per_second * own.median_ms) == pytest.approx([8000, 1000])
    assert list(run.token_times.position.iloc[[0, -1]]) == [0, 299]
    assert list(explorer.plots.token_times(run).data[0].y) == list(run.token_times.median_ms)
    page = show(run)
    assert "The program writes" in page.locator(".etx").inner_text()


def test_8da4w_is_judged_by_kl_on_the_users_text_and_its_script_is_short(tmp_path, monkeypatch):
    from torchao.quantization import (
        Int8DynamicActivationIntxWeightConfig,
        IntxWeightOnlyConfig,
        PerAxis,
        PerGroup,
        quantize_,
    )

    folder, pte = saved(tmp_path / "a model"), tmp_path / "m.pte"
    text = " ".join(f"On day {day} the tide turned, and the crew went ashore." for day in range(12))
    (tmp_path / "own.txt").write_text(text, encoding="utf-8-sig")
    fixes = ["last_logits", "write_in_place", "quantize_embeddings"]
    given = {"quantize": "8da4w", "text": tmp_path / "own.txt", "pte": pte, "fixes": fixes}
    run = explore(f"hf:{folder}/", until="verify", **given)
    assert claims_of(run)["generates"] == "yes"
    assert pte.stat().st_size < 49152 * 64 * 4 * 0.5

    ids = transformers.AutoTokenizer.from_pretrained(SMOL)(text, return_tensors="pt").input_ids
    model = transformers.AutoModelForCausalLM.from_pretrained(folder).requires_grad_(False)
    before = model(ids, labels=ids)
    rows = IntxWeightOnlyConfig(torch.int8, PerAxis(0))
    quantize_(model, rows, lambda each, _: isinstance(each, torch.nn.Embedding))
    hqq = {"intx_choose_qparams_algorithm": "hqq_scale_only"}
    quantize_(model, Int8DynamicActivationIntxWeightConfig(torch.int4, PerGroup(32), **hqq))
    after = model(ids, labels=ids)
    p, q = (each.logits[0].log_softmax(-1) for each in (before, after))
    kl = float(torch.nn.functional.kl_div(q, p, reduction="batchmean", log_target=True))
    [row] = run.accuracy.itertuples()
    assert (row.tokens, row.source) == (ids.numel(), "measured")
    assert (row.kl, row.eager_kl) == pytest.approx((kl, kl), rel=0.05)
    assert row.float_perplexity == pytest.approx(float(before.loss.exp()), rel=1e-3)
    assert row.perplexity == pytest.approx(float(after.loss.exp()), rel=0.05)
    assert row.sqnr_db < 20
    assert claims_of(run)["accuracy"] == ("yes" if kl < 0.7 else "no")
    assert "tide" not in str(run._index.record)
    run.save(tmp_path / "r.etrun")
    for limit, status in ((kl * 1.2, 0), (kl / 1.2, 1)):
        assert main(["check", str(tmp_path / "r.etrun"), "--max-kl", str(limit)]) == status
    assert len(run.script().splitlines()) < 150
    assert bytes_by_script(run, tmp_path, monkeypatch) == pte.read_bytes()


def test_metadata_that_the_runner_cannot_use_is_a_no(tmp_path):
    wrong = {"get_max_seq_len": 16, "get_max_context_len": 16}
    run = explore(
        f"hf:{saved(tmp_path)}", until="verify", constant_methods=wrong, generated_inputs=0
    )
    assert (claims_of(run)["state"], claims_of(run)["generates"]) == ("yes", "no")
    assert "TextLLMRunner fails" in run.findings.message[0]
    assert "max_context_len 16" in run.findings.message[0]
    assert main(["check", str(run.save(tmp_path / "r.etrun"))]) == 1


def test_a_window_shorter_than_the_context_keeps_plain_attention(tmp_path):
    folder = saved(tmp_path, "Mistral", sliding_window=36)
    run = explore(f"hf:{folder}", until="verify", context=64, generated_inputs=0)
    assert "window of 36" in run.info["chosen"]
    assert (claims_of(run)["generates"], run.steps.same_token.all()) == ("yes", True)
    assert run.texts.text[0] == run.texts.text[1]
    assert not run.operators.name.str.startswith("llama").any()
    assert "all_logits" not in set(run.findings.kind)


def test_int8_dynamic_lowers_and_generates(tmp_path):
    run = explore(
        f"hf:{saved(tmp_path)}",
        until="verify",
        quantize="int8_dynamic",
        context=128,
        generated_inputs=0,
    )
    assert (claims_of(run)["accuracy"], claims_of(run)["generates"]) == ("yes", "yes")
    assert set(run.quantization.weight_dtype) == {"int8"}


@pytest.mark.parametrize(
    ("name", "kind", "cut"),
    [
        ("google-t5/t5-small", "AutoModelForSeq2SeqLM", {"num_layers": 1, "num_decoder_layers": 1}),
        (
            "openai/whisper-tiny",
            "AutoModelForSpeechSeq2Seq",
            {"encoder_layers": 1, "decoder_layers": 1},
        ),
    ],
)
def test_an_encoder_decoder_gives_eagers_logits_for_another_input(
    tmp_path, monkeypatch, name, kind, cut
):
    from executorch.runtime import Runtime

    pte = tmp_path / "m.pte"
    run = explore(f"hf:{name}", until="verify", layers=1, context=24, generated_inputs=0, pte=pte)
    assert (claims_of(run)["matches"], claims_of(run)["state"]) == ("yes", "yes")
    assert run.steps.same_token[1:].all()
    assert run.state.shared[run.state.name.str.startswith("cross")].all()
    assert run.ops.file.str.endswith("wrappers.py").mean() < 0.2
    model = getattr(transformers, kind).from_pretrained(name, **cut).requires_grad_(False)
    torch.manual_seed(0)
    source = torch.randint(5, 999, (1, 77)) if "t5" in name else torch.randn(1, 80, 3000)
    tokens = torch.randint(5, 999, (1, 24))
    expected = model(source, decoder_input_ids=tokens).logits[0]
    program = Runtime.get().load_program(pte)
    encode, decode = map(program.load_method, ("encode", "decode"))
    encode.execute((source,))
    for at in range(24):
        [logits] = decode.execute((tokens[:, at : at + 1].clone(), torch.tensor([at])))
        torch.testing.assert_close(logits[0, 0], expected[at], rtol=0, atol=2e-3)
    assert "whisper" in name or bytes_by_script(run, tmp_path, monkeypatch) == pte.read_bytes()


def test_watch_verifies_and_times_export_llm_and_its_file_gets_no_false_advice(tmp_path):
    folder = saved(tmp_path / "model", hidden_size=128, head_dim=32)
    arguments = upstream_llm.export_llm_arguments(folder, tmp_path / "m.pte", 256, 64)
    flags = ["--save", "r.etrun", "--benchmark-seconds", "0.3", "--generated-inputs", "1"]
    done = command("watch", *flags, "-m", upstream_llm.MODULE, *arguments, cwd=tmp_path)
    assert (done.returncode, "temp allocator" in done.stderr) == (0, False)
    run = explorer.load(tmp_path / "r.etrun")
    assert {claims_of(run)[name] for name in ("runs", "matches", "state")} == {"yes"}
    assert list(run.benchmarks[run.benchmarks.contender == "xnnpack"].label) == [
        "prefill",
        "decode",
    ]
    assert run.token_times.position.max() == 255
    for each in (run, explore(tmp_path / "m.pte", until="benchmark")):
        assert not each.findings.message.str.contains("custom_sdpa|update_cache").any()
        assert not each.findings.advice.str.contains("uantise it").any()
