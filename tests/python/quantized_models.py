"""Small FP8 and MXFP4 checkpoints in the published models' file layout, and their plain twins."""

import json

import torch
from safetensors.torch import load_file, save_file

from reference_models import build

_SIZES = {"hidden_size": 256, "initializer_range": 0.05, "moe_intermediate_size": 128}
FAMILIES = {
    "qwen3_moe": {**_SIZES, "num_experts": 5},
    # Its attention's matrices end within a block, as the published model's do.
    "deepseek_v3": {**_SIZES, "num_hidden_layers": 2, "n_routed_experts": 8, "kv_lora_rank": 160},
    "gpt_oss": {"hidden_size": 64, "intermediate_size": 96},
}
_FP8 = {
    "quant_method": "fp8", "activation_scheme": "dynamic", "fmt": "e4m3",
    "weight_block_size": [128, 128],
}  # fmt: skip
_MXFP4 = {
    "quant_method": "mxfp4",
    "modules_to_not_convert": ["model.layers.*.self_attn", "model.layers.*.mlp.router", "lm_head"],
}
_E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def random_fp8(*shape):
    """Codes, scales and their values. The scales differ much, so that a misplaced one shows."""
    *stack, outputs, inputs = shape
    codes = (64 * torch.randn(shape)).clamp(-448, 448).to(torch.float8_e4m3fn)
    exponents = 3 * torch.rand(*stack, -(-outputs // 128), -(-inputs // 128)) - 2
    scales = (2**exponents / 64 / inputs**0.5).bfloat16().float()
    spread = scales.repeat_interleave(128, -2).repeat_interleave(128, -1)
    return codes, scales, codes.float() * spread[..., :outputs, :inputs]


def random_mxfp4(count, outputs, inputs):
    blocks = torch.randint(256, (count, outputs, inputs // 32, 16), dtype=torch.uint8)
    scales = torch.randint(121, 125, blocks.shape[:-1], dtype=torch.uint8)
    nibbles = torch.stack([blocks & 15, blocks >> 4], -1).flatten(-2)
    values = _E2M1[nibbles.long()] * 2 ** (scales[..., None].float() - 127)
    return blocks, scales, values.flatten(2)


def write_checkpoints(folder, family, **changes):
    """Writes `folder / "quantized"`, and `folder / "plain"` with the same values in float32."""
    model = build(family, **{**FAMILIES[family], **changes})
    for name in ("plain", "quantized"):
        model.save_pretrained(folder / name)
    plain = {key: t.clone() for key, t in load_file(folder / "plain/model.safetensors").items()}
    stored = dict(plain)
    for key, tensor in plain.items():
        if family == "gpt_oss" and key.endswith("_proj"):
            del stored[key]
            stored[f"{key}_blocks"], stored[f"{key}_scales"], values = random_mxfp4(
                *tensor.mT.shape
            )
            tensor.copy_(values.mT)
        elif family != "gpt_oss" and "_proj" in key and tensor.ndim == 2:
            stored[key], scales, values = random_fp8(*tensor.shape)
            # Qwen publishes some of its scales in bfloat16.
            stored[f"{key}_scale_inv"] = scales.bfloat16() if family == "qwen3_moe" else scales
            tensor.copy_(values)
    for name, tensors in (("plain", plain), ("quantized", stored)):
        save_file(tensors, folder / name / "model.safetensors", {"format": "pt"})
    path = folder / "quantized/config.json"
    settings = _MXFP4 if family == "gpt_oss" else _FP8
    path.write_text(json.dumps({**json.loads(path.read_text()), "quantization_config": settings}))
    return folder
