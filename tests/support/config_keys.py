"""Compares what a family reads from config.json with what transformers does."""

import pytest
import torch

FOR_TRAINING = {"initializer_range", "attention_dropout", "router_aux_loss_coef", "pretraining_tp"}
FOR_TRAINING |= {"router_jitter_noise"}
FOR_TRAINING |= {"time_step_min", "time_step_max", "time_step_floor", "rescale_prenorm_residual"}
FOR_TRAINING |= {"hidden_dropout"}
# These choose among kernels, or their precision. Baton keeps a recurrent state in float32.
FOR_KERNELS = {"chunk_size", "mamba_chunk_size", "use_mamba_kernels", "moe_shared_expert_overlap"}
FOR_KERNELS |= {"mamba_ssm_cache_dtype", "mamba_ssm_dtype", "residual_in_fp32"}
FOR_OTHER_HEADS = {"id2label", "label2id", "problem_type", "chunk_size_feed_forward"}
FOR_PYTHON_CALLERS = {"use_cache", "return_dict", "output_hidden_states", "output_router_logits"}
FOR_PYTHON_CALLERS |= {"num_logits_to_keep"}
READ_BY_THE_CHECKPOINT = {"architectures", "dtype", "eos_token_id", "image_token_id"}
NO_EFFECT = {"transformers_version", "bos_token_id", "pad_token_id"}
HARMLESS = FOR_TRAINING | FOR_OTHER_HEADS | FOR_PYTHON_CALLERS | READ_BY_THE_CHECKPOINT | NO_EFFECT
HARMLESS |= FOR_KERNELS


def keys_read_by(config_type):
    read = {name for name, _ in getattr(config_type, "key_aliases", ())}
    for name, field in config_type.model_fields.items():
        read |= {name, *getattr(field.validation_alias, "choices", [field.validation_alias])}
    return read


def assert_same_attention(config, decoder):
    """Compares each layer's window, scale and RoPE with those of transformers' decoder on meta."""
    theirs, cpu = decoder.config, torch.device("cpu")
    rope = getattr(decoder, "rotary_emb", None) and type(decoder.rotary_emb)(theirs)
    for index, layer in enumerate(decoder.layers):
        if getattr(layer, "block_type", "full_attention") != "full_attention":
            continue  # its tensors' names and shapes show what it is
        attention = layer.mixer if hasattr(layer, "mixer") else layer.self_attn
        spec = config.layer_spec(index)
        window = getattr(attention, "sliding_window", getattr(theirs, "sliding_window", None))
        scale = config.softmax_scale if spec.is_latent else spec.options.scale
        assert (spec.window, scale) == (window, pytest.approx(attention.scaling))
        if not spec.is_latent:
            assert spec.head_dim == attention.head_dim
            assert spec.heads // spec.kv_heads == attention.num_key_value_groups

        if not rope:
            _, sin = config.rotary_embedding(2, cpu).cos_sin[1]
            assert not (config.has_rope(index) and sin.any())
            continue
        kind = "" if hasattr(rope, "inv_freq") else f"{theirs.layer_types[index]}_"
        cos, sin = config.for_layer(index).rotary_embedding(2, cpu).cos_sin[1]
        inv_freq = getattr(rope, f"{kind}inv_freq")
        torch.testing.assert_close(sin.atan2(cos), inv_freq, rtol=1e-5, atol=0)
        assert cos.hypot(sin)[0] == pytest.approx(getattr(rope, f"{kind}attention_scaling"))
