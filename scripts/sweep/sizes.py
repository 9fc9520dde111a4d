"""The size that each config key is cut down to, whichever model type has it."""

import tiny

LAYERS = 3  # or more, where it takes more to have every kind of layer
WIDTH = 64
HEADS = 4
HEAD = 16
SPAN = 40  # of a window or a chunk: the probe's trial fits inside it, and the sweep's texts don't
CONTEXT = 128

LAYER_COUNTS = ("num_hidden_layers", "num_layers", "n_layer", "n_layers", "decoder_layers")
CONTEXT_KEYS = (
    "max_position_embeddings",
    "n_positions",
    "n_ctx",
    "max_seq_len",
    "context_length",
    "max_target_positions",
)

_KEYS = {
    tiny.VOCABULARY: """vocab_size decoder_vocab_size vocab_size_per_layer_input unpadded_vocab_size shape_vocab_size
        encoder_hash_byte_group_vocab ngram_vocab_size_base""",
    CONTEXT: " ".join(CONTEXT_KEYS),
    48: "original_max_position_embeddings",
    WIDTH: """hidden_size d_model n_embd dim emb_dim embed_dim embedding_dim embedding_size word_embed_proj_dim
        out_hidden_size text_hidden_size output_dim projection_dim pooler_hidden_size encoder_hidden_size lru_width
        adapter_input_size adapter_in_dim adapter_out_dim
        attention_hidden_size input_embedding_size output_embedding_size d_latents ple_embed_dim hidden_size_global
        decoder_hidden_size backbone_hidden_size projector_hidden_size projector_input_dim projector_output_dim""",
    96: """intermediate_size ffn_dim ffn_hidden_size d_ff d_inner dff dim_ff hidden_dim mlp_dim decoder_ffn_dim
        encoder_ffn_dim feed_forward_size intermediate_size_mlp dense_intermediate_size mlp_only_intermediate_size
        first_dense_intermediate_size projection_intermediate_size merged_hidden_size alignment_intermediate_size""",
    SPAN: """sliding_window sliding_window_size attention_chunk_size attention_window_size attention_window
        local_attention window_size keep_window_size index_topk indexer_budget floor_scale log_scaling_n_floor
        rel_extent local_attention_window_len""",
    32: """moe_intermediate_size shared_expert_intermediate_size shared_experts_intermediate_size moe_hidden_size
        shared_intermediate_size moe_shared_expert_intermediate_size expert_ffn_hidden_size share_expert_dim
        q_lora_rank kv_lora_rank o_lora_rank base_channels entity_vocab_size shape_embed_dim nemo_conv_channels
        pronunciation_embed_dim downsample_hidden_size num_latents""",
    HEAD: """head_dim d_head dim_head d_kv kv_channels attention_head_size swa_head_dim v_head_dim qk_head_dim
        global_head_dim index_head_dim indexer_head_dim linear_head_dim linear_key_head_dim linear_value_head_dim
        query_pre_attn_scalar hidden_size_per_layer_input chunk_size mamba_chunk_size hc_lowrank router_hidden_size""",
    8: """qk_rope_head_dim qk_nope_head_dim rotary_dim num_experts num_local_experts n_routed_experts moe_num_experts
        state_size ssm_state_size mamba_d_state time_step_rank mamba_dt_rank laurel_rank adapter_rank""",
    HEADS: """num_attention_heads n_head n_heads num_heads attention_heads decoder_attention_heads num_kv_heads
        encoder_attention_heads swa_num_attention_heads num_sliding_attention_heads linear_num_heads
        linear_num_value_heads num_decoder_attention_heads num_encoder_attention_heads zero_expert_num""",
    2: """num_key_value_heads swa_num_key_value_heads linear_num_key_heads num_experts_per_tok num_experts_per_token
        moe_k moe_topk n_group num_expert_group n_groups o_groups encoder_layers depth hc_sinkhorn_iters""",
    1: "topk_group first_k_dense_replace num_dense_layers",
}
SIZES = {key: size for size, keys in _KEYS.items() for key in keys.split()}

# Defaults leave these unset. Some models need them, and in others they switch a peculiarity on.
FILLED = {
    "head_dim": HEAD,
    "num_key_value_heads": 2,
    "n_routed_experts": 8,
    "n_shared_experts": 1,
    "num_experts_per_tok": 2,
    "sliding_window": SPAN,
    "final_logit_softcapping": 30.0,
}
