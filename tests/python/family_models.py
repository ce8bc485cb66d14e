"""Small models of the families whose experts, routing or checkpoints are unusual."""

import pytest
import torch
import transformers

import reference_models
from reference_models import _COMMON

_LOCAL = {"num_local_experts": 6, "num_experts_per_tok": 2}
_SIZES = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 24, "head_dim": 16}
_VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}


def _rope(*sections):
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": list(sections)}
    return {"rope_parameters": rope}


# A class, its text model's sizes, and its vision model's.
_FAMILIES = {
    "granitemoe": ("GraniteMoeForCausalLM", _LOCAL, None),
    "llama4": ("Llama4ForCausalLM", {**_LOCAL, "head_dim": 16, "intermediate_size_mlp": 48}, None),
    "ergo": (
        "ErgoForCausalLM",
        {**_SIZES, "num_hidden_layers": 3, "first_dense_intermediate_size": 48},
        None,
    ),
    "muse_spark": ("MuseSparkTextModel", {**_SIZES, **_LOCAL, "moe_hidden_size": 16}, None),
    "inkling": ("InklingForCausalLM", {**_SIZES, "n_routed_experts": 6}, None),
    "hunyuan_v1_moe": (
        "HunYuanMoEV1ForCausalLM",
        {"num_experts": 6, "moe_topk": [1, 3], "head_dim": 16},
        None,
    ),
    "longcat_flash": (
        "LongcatFlashForCausalLM",
        {
            "num_layers": 1,
            "n_routed_experts": 6,
            "zero_expert_num": 3,
            "moe_topk": 3,
            "expert_ffn_hidden_size": 24,
            "ffn_hidden_size": 48,
            **dict.fromkeys(["kv_lora_rank", "q_lora_rank", "head_dim", "v_head_dim"], 8),
            **dict.fromkeys(["qk_rope_head_dim", "qk_nope_head_dim"], 8),
        },
        None,
    ),
    "ernie4_5_vl_moe": (
        "Ernie4_5_VLMoeForConditionalGeneration",
        {
            "num_hidden_layers": 3,
            "moe_num_experts": 6,
            "moe_k": 2,
            "moe_intermediate_size": [24, 16],
            **_rope(3, 3, 2),
        },
        _VISION,
    ),
    "qwen3_vl_moe": (
        "Qwen3VLMoeForConditionalGeneration",
        {**_SIZES, **_rope(4, 2, 2)},
        {**_VISION, "out_hidden_size": 32, "deepstack_visual_indexes": [0]},
    ),
}


def model_class(name):
    if not hasattr(transformers, name):
        pytest.skip(f"transformers {transformers.__version__} has no {name}")
    return getattr(transformers, name)


def build(family, **changes):
    """The same weights at every call. It also builds the families of `reference_models`."""
    if family in reference_models.FAMILIES:
        return reference_models.build(family, **changes)
    name, text, vision = _FAMILIES[family]
    kind, sizes = model_class(name), {**_COMMON, **text, **changes}
    sizes = sizes if vision is None else {"text_config": sizes, "vision_config": vision}
    torch.manual_seed(0)
    model = kind(kind.config_class(**sizes, experts_implementation="eager"))
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            # These start alike for all experts, which would hide a misplaced one.
            if "post_expert_norm" in name or name.endswith(("gate.weight", "router.weight")):
                parameter.add_(torch.randn_like(parameter), alpha=0.2)
    return model.eval()
