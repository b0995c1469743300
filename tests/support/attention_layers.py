"""The attention layers of published models, for the kernels' tests at real sizes."""

# heads, kv_heads, head_dim, and the fields of `AttentionOptions` with `has_sinks`
REAL_LAYERS = {
    "gemma-3 local": (16, 8, 256, {"window": 1024}),
    "gemma-3 global": (16, 8, 256, {}),
    "gemma-2 local": (32, 16, 128, {"window": 4096, "softcap": 50.0}),
    "gemma-4 global": (32, 4, 512, {}),
    "gpt-oss local": (64, 8, 64, {"window": 128, "has_sinks": True}),
    "gpt-oss global": (64, 8, 64, {"has_sinks": True}),
    "smaller values": (16, 4, 192, {"value_dim": 128}),
}
