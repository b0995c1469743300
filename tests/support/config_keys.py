"""Compares what a family reads from config.json with what transformers does."""

import pytest
import torch

FOR_TRAINING = {"initializer_range", "attention_dropout", "router_aux_loss_coef", "pretraining_tp"}
FOR_TRAINING |= {"router_jitter_noise"}
FOR_OTHER_HEADS = {"id2label", "label2id", "problem_type", "chunk_size_feed_forward"}
FOR_PYTHON_CALLERS = {"use_cache", "return_dict", "output_hidden_states", "output_router_logits"}
READ_BY_THE_CHECKPOINT = {"architectures", "dtype", "eos_token_id", "image_token_id"}
NO_EFFECT = {"transformers_version", "bos_token_id", "pad_token_id"}
HARMLESS = FOR_TRAINING | FOR_OTHER_HEADS | FOR_PYTHON_CALLERS | READ_BY_THE_CHECKPOINT | NO_EFFECT


def keys_read_by(config_type):
    read = {name for name, _ in getattr(config_type, "key_aliases", ())}
    for name, field in config_type.model_fields.items():
        read |= {name, *getattr(field.validation_alias, "choices", [field.validation_alias])}
    return read


def assert_same_attention(config, decoder):
    """Compares each layer's window, scale and RoPE with those of transformers' decoder on meta."""
    theirs, cpu = decoder.config, torch.device("cpu")
    rope = type(decoder.rotary_emb)(theirs)
    for index, layer in enumerate(decoder.layers):
        attention, spec = layer.self_attn, config.layer_spec(index)
        window = getattr(attention, "sliding_window", getattr(theirs, "sliding_window", None))
        scale = config.softmax_scale if spec.is_latent else spec.options.scale
        assert (spec.window, scale) == (window, pytest.approx(attention.scaling))
        if not spec.is_latent:
            assert spec.head_dim == attention.head_dim
            assert spec.heads // spec.kv_heads == attention.num_key_value_groups

        kind = "" if hasattr(rope, "inv_freq") else f"{theirs.layer_types[index]}_"
        cos, sin = config.for_layer(index).rotary_embedding(2, cpu).cos_sin[1]
        inv_freq = getattr(rope, f"{kind}inv_freq")
        torch.testing.assert_close(sin.atan2(cos), inv_freq, rtol=1e-5, atol=0)
        assert cos.hypot(sin)[0] == pytest.approx(getattr(rope, f"{kind}attention_scaling"))
