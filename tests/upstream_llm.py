"""The command by which ExecuTorch's own `export_llm` lowers a Llama model from Hugging Face."""

import json
from pathlib import Path

import torch
import transformers
from executorch.examples.models.qwen3.convert_weights import qwen_3_tune_to_meta

MODULE = "executorch.extension.llm.export.export_llm"


def export_llm_arguments(name, pte: Path, context, prefill, **config_changes) -> list[str]:
    """The arguments for upstream's usual `8da4w` recipe. This writes a checkpoint beside `pte`."""
    model = transformers.AutoModelForCausalLM.from_pretrained(
        name, dtype=torch.float32, **config_changes
    )
    config, checkpoint, params = model.config, pte.with_suffix(".pth"), pte.with_suffix(".json")
    # SmolLM2's own converter needs torchtune. Qwen's reads the same names.
    weights = qwen_3_tune_to_meta(model.state_dict())
    for key, weight in weights.items():
        if key.endswith(("wq.weight", "wk.weight")):
            # Upstream rotates neighbouring features, and transformers the two halves of a head.
            halves = weight.unflatten(0, (-1, 2, config.head_dim // 2))
            weights[key] = halves.transpose(1, 2).reshape(weight.shape)
    torch.save(weights, checkpoint)
    sizes = {
        "dim": config.hidden_size,
        "hidden_dim": config.intermediate_size,
        "n_heads": config.num_attention_heads,
        "n_kv_heads": config.num_key_value_heads,
        "n_layers": config.num_hidden_layers,
        "norm_eps": config.rms_norm_eps,
        "rope_theta": config.rope_parameters["rope_theta"],
        "vocab_size": config.vocab_size,
    }
    params.write_text(json.dumps(sizes))
    return [
        "base.model_class=smollm2",
        f"base.checkpoint={checkpoint}",
        f"base.params={params}",
        "model.use_kv_cache=True",
        "model.use_sdpa_with_kv_cache=True",
        "quantization.qmode=8da4w",
        "quantization.group_size=32",
        "quantization.embedding_quantize='8,0'",
        "backend.xnnpack.enabled=True",
        "backend.xnnpack.extended_ops=True",
        f"export.max_seq_length={prefill}",
        f"export.max_context_length={context}",
        f"export.output_name={pte}",
        f"hydra.run.dir={pte.parent}",
    ]
