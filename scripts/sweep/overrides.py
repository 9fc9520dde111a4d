"""What a model type needs beyond the generic cuts, to be built or to have its peculiarities switched on.

An entry also applies where the type is part of a larger config. `...` leaves a key out.
"""

from typing import Any

import tiny
from sizes import HEAD, SPAN, WIDTH

_FULL = "full_attention"
_SLIDING = "sliding_attention"
_INDEXED = "indexed_attention"
_LINEAR = "linear_attention"

_MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 16}
_EXPERTS = {"num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 32}
_SHARED_KEYS = {"num_hidden_layers": 4, "layer_types": [_SLIDING, _FULL] * 2, "num_kv_shared_layers": 2}
_GEMMA4 = _SHARED_KEYS | {"per_layer_config": {layer: {"head_dim": 2 * HEAD} for layer in (1, 3)}}
_IMAGE_TOKENS = ("<image>", "<|extra_200|>", "IMGIMGBZ", "<|visual token 000000|>")
_IMAGE_IDS = {"vocabulary_map": {token: 1000 + i for i, token in enumerate(_IMAGE_TOKENS)}}
_MOLMO = {"adapter_config": {"vision_feature_layer": [1, 0]}}
_THINKER = {"vision_start_token_id": 1000}  # checkpoints have it, and the default config lacks it
_SECTIONS = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [3, 3, 2]}
_LONG_ROTARY = {
    "rope_type": "longrope",
    "short_factor": [1.0] * 8,
    "long_factor": [8.0] * 8,
    "original_max_position_embeddings": 48,
}

OVERRIDES: dict[str, dict[str, Any]] = {
    "apertus1p5": {
        "audio_config": {"codebook_dim": WIDTH, "codebook_size": 64}, "audio_token_offset": 1064,
        "vision_config": {"codebook_size": 64}, "image_token_offset": 1000,
    },
    "bamba": _MAMBA | {"attn_layer_indices": [1]},
    "big_bird": {"block_size": 4, "num_random_blocks": 1},
    "chameleon": _IMAGE_IDS,
    "cohere_compass_text": {
        "layer_types": [_SLIDING, _SLIDING, _FULL], "rope_parameters": {_FULL: _SECTIONS, _SLIDING: _SECTIONS},
        "logit_scale": 0.5,
    },
    "dbrx": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0}, "ffn_config": {"hidden_size": WIDTH}},
    "deepseek_ocr2_text": {"mlp_layer_types": ["dense", "sparse", "sparse"]},
    "deepseek_v4": {"compress_rates": {"heavily_compressed_attention": 16}, "index_topk": SPAN // 4},
    "diffusion_gemma_text": _EXPERTS,
    "dory": {
        "num_hidden_layers": 6, "layer_types": [_SLIDING, "mlp", _FULL, "mlp", _SLIDING, "mlp"],
        "n_input_layers": 2, "n_recurrent_layers": 2, "n_output_layers": 2,
    },
    "emu3": _IMAGE_IDS,
    "esm": {
        "vocab_size": tiny.VOCABULARY, "mask_token_id": 3, "position_embedding_type": "rotary", "token_dropout": True,
    },
    "falcon_h1": _MAMBA | {"mamba_d_ssm": 128, "lm_head_multiplier": 0.5},
    "fast_vlm": {  # its own vision tower needs timm
        "vision_config": {"model_type": "siglip_vision_model", "num_hidden_layers": 1, "num_attention_heads": 4},
    },
    "funnel": {"block_sizes": [2, 1], "block_repeats": [1, 1]},  # with three blocks it fails on a short text
    "gemma3n_text": _SHARED_KEYS | {"activation_sparsity_pattern": [0.95, 0.95, 0.0, 0.0], "intermediate_size": 96},
    "gemma4_text": _GEMMA4 | _EXPERTS | {"enable_moe_block": True},
    "gemma4_unified_text": _GEMMA4,
    "glm5_next_text": {"index_kpool": 4},
    "gpt_neo": {"num_layers": 2, "attention_types": [[["global", "local"], 1]], "attention_layers": ...},
    "granite": {"logits_scaling": 4.0},
    "granite4_vision": {"deepstack_layer_map": [[-1, 0]], "downsample_rate": "1/2", "spatial_target_layers": [1]},
    "granitemoehybrid": _MAMBA | {"layer_types": [_LINEAR, _FULL, _LINEAR]},
    "hrm_text": {"num_layers_per_stack": 1, "num_hidden_layers": 8},
    "hunyuan_vl_text": {"rope_parameters": {"mrope_section": [2, 2, 2, 2]}},
    "hy_v4_vl_text": {"rope_parameters": {"mrope_section": [2, 1, 1]}},
    "inkling2_loop_text": {"n_layers_per_attn_res_block": 1, "loop_layer_index_start": 1, "loop_layer_index_end": 2},
    "inkling2_text": {"n_layers_per_attn_res_block": 2},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kolibri1_1": {
        "layer_types": [_SLIDING, _INDEXED, _INDEXED], "index_layers": [1], "kv_source_layers": [0, 1, 1],
        "index_pool_size": 64, "index_compression": 4, "index_num_heads": 2, "index_num_local_tokens": 8,
    },
    "lfm2": {"layer_types": ["conv", _FULL, "conv"], "full_attn_idxs": ...},
    "lfm2_moe": {"layer_types": ["conv", _FULL, "conv"]},
    "mamba2": {"num_heads": 8},
    "minimax": {"block_size": 16},
    "minimax_m3_vl_text": {
        "layer_types": [_FULL, _INDEXED, _INDEXED], "index_n_heads": 2, "index_block_size": 8, "index_topk_blocks": 5,
    },
    "mistral_large4_text": {
        "num_hidden_layers": 4, "layer_types": [_INDEXED] * 4, "mlp_layer_types": ["dense"] + ["sparse"] * 3,
        "kv_source_layers": [0, 1, 1, 3], "indexer_types": ["full", "full", "shared", "full"],
        "no_rope_layers": [1, 1, 1, 0],
    },
    "molmo2": _MOLMO,
    "molmo3": _MOLMO,
    "nemotron_h": {"mamba_num_heads": 8, "mamba_head_dim": 16},
    "paddleocr_vl_text": {"rope_parameters": _SECTIONS},
    "phi3": {"rope_parameters": _LONG_ROTARY},
    "phimoe": {"rope_parameters": _LONG_ROTARY | {"short_mscale": 1.0, "long_mscale": 1.2}},
    "qwen2_5_omni_thinker": _THINKER,
    "qwen3_omni_moe_thinker": _THINKER,
    "qwen4_exp_text": {
        "indexer_n_heads": 32,  # with few, many scores tie at zero, and the length of the row breaks the tie
        "indexer_kv_heads": 1, "indexer_head_dim": HEAD, "indexer_budget": SPAN,
        "indexer_compress_ratio": 4, "ple_layer_ids": [1], "split_ngram_parts": 2, "number_of_conv_states": ...,
    },
    "reformer": {
        "attn_layers": ["local", "lsh"], "num_hidden_layers": ..., "hash_seed": 0, "num_buckets": 4,
        "axial_pos_embds_dim": [16, 48], "axial_pos_shape": [8, 16],
        "local_attn_chunk_length": 16, "lsh_attn_chunk_length": 16,
    },
    "rwkv": {"rescale_every": 2},
    "xmod": {"default_language": "en_XX"},
    "zamba": {
        "num_hidden_layers": 4, "layers_block_type": [_LINEAR, "hybrid"] * 2,
        "attention_hidden_size": 2 * WIDTH, "attention_head_dim": 2 * HEAD,
    },
    "zamba2": {
        "mamba_headdim": ..., "attention_hidden_size": ..., "attention_head_dim": ..., "hybrid_layer_ids": ...,
        "use_mem_rope": True,
    },
    "zaya": {"layer_types": ["hybrid", "hybrid_sliding", "hybrid"]},
}  # fmt: skip
