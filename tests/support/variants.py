"""The options of a tiny checkpoint of each family, and of each kind within it."""

from tests.support.checkpoints import LLAMA_3_ROPE, TINY_DEEPSEEK, YARN

SHORT_ROPE = LLAMA_3_ROPE | {"original_max_position_embeddings": 64, "rope_theta": 500.0}
QWEN_EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 24}
ERNIE_EXPERTS = {"moe_num_experts": 6, "moe_k": 2, "moe_intermediate_size": 32}
DEEPSEEK = TINY_DEEPSEEK | {"architectures": ["DeepseekV3ForCausalLM"], "model_type": "deepseek_v3"}
PLAIN_DEEPSEEK = {
    "q_lora_rank": None,
    "rope_parameters": None,
    "rope_interleave": False,
    "n_group": 1,
    "topk_group": 1,
    "norm_topk_prob": False,
    "attention_bias": True,
}
VARIANTS = {
    "llama": ("llama", {"num_key_value_heads": 4, "attention_bias": True, "mlp_bias": True}),
    "llama-3-sharded": ("llama", {"rope_parameters": SHORT_ROPE, "shard_size": "60KB"}),
    "llama-linear": ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 4.0}}),
    "qwen2-tied": ("qwen2", {"tie_word_embeddings": True}),
    "qwen3": ("qwen3", {"head_dim": 24}),
    "mistral-yarn": ("mistral", {"sliding_window": 256, "rope_parameters": YARN}),
    "ernie": ("ernie4_5", {"head_dim": 24, "use_bias": True}),
    "ernie-moe": ("ernie4_5_moe", ERNIE_EXPERTS | {"moe_layer_end_index": 1}),
    "qwen3-moe": ("qwen3_moe", QWEN_EXPERTS | {"mlp_only_layers": [1], "norm_topk_prob": True}),
    "deepseek": ("deepseek_v3", TINY_DEEPSEEK),
    "deepseek-plain": ("deepseek_v3", TINY_DEEPSEEK | PLAIN_DEEPSEEK),
}
