"""The tiny models that make_every_family.py builds, by their settings."""

HIDDEN, WIDTH, EXPERTS, TOP_K, LAYERS, VOCABULARY = 16, 8, 12, 3, 4, 24
KINDS = ["dense", "dense", "sparse", "sparse"]
# Each model takes those of these that it has. H = 2I makes the gate-and-up matrix square, so that
# no shape check can notice a missing transpose.
SETTINGS = {
    **dict.fromkeys(["hidden_size", "d_model"], HIDDEN),
    **dict.fromkeys(["num_hidden_layers", "n_layers", "num_layers"], LAYERS),
    **dict.fromkeys(["num_attention_heads", "num_key_value_heads", "n_heads"], 2),
    **dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id"], 0),
    "vocab_size": VOCABULARY,
    **dict.fromkeys(["moe_intermediate_size", "expert_ffn_hidden_size"], WIDTH),
    **dict.fromkeys(["num_experts", "num_local_experts", "n_routed_experts"], EXPERTS),
    "moe_num_experts": EXPERTS,
    **dict.fromkeys(["num_experts_per_tok", "moe_topk", "moe_k", "top_k_experts"], TOP_K),
    **dict.fromkeys(["n_shared_experts", "num_shared_experts", "moe_num_shared_experts"], 3),
    **dict.fromkeys(["shared_expert_intermediate_size", "shared_intermediate_size"], 20),
    **dict.fromkeys(["moe_shared_expert_intermediate_size", "share_expert_dim"], 20),
    "shared_experts_intermediate_size": 4,
    **dict.fromkeys(["routed_scaling_factor", "route_scale", "router_scaling_factor"], 1.7),
    **dict.fromkeys(["moe_routed_scaling_factor", "moe_router_scaling_factor"], 1.7),
    **dict.fromkeys(["first_k_dense_replace", "num_dense_layers", "moe_layer_start_index"], 2),
    **dict.fromkeys(["decoder_sparse_step", "interleave_moe_layer_step"], 2),
    "n_group": 4,
    "topk_group": 2,
    "topk_method": "group_limited_greedy",
    "mlp_layer_types": KINDS,
    "mlp_only_layers": [1],
    "enable_moe_block": True,
    "swiglu_limit": 1.5,
    "swiglu_alpha": 1.3,
    "mlp_gate_softcap": 1.5,
    "mlp_up_softcap": 2.5,
    "rms_norm_eps": 0.1,
    "moe_router_logit_softcapping": 2.0,
    "zero_expert_num": 5,
}
ONE_SHARED = {"n_shared_experts": 1}
LIMITS = {"swiglu_limits": [0, 0, 0.8, 0], "swiglu_limits_shared": [0, 0, 1.2, 0.6]}
GELU = {"hidden_act": "gelu_pytorch_tanh"}
# By model type, with a variant after the slash: what else its language model is given.
MODELS = {
    name: {}
    for name in """
    afmoe aria axk1 axk2 beam deepseek_ocr2 deepseek_v3 deepseek_v32 diffusion_gemma dots1
    dots3_note exaone_moe flex_olmo flint gemma4 glm4_moe glm4_moe_lite glm4v_moe glm5_next
    glm_moe_dsa gpt_oss granitemoe granitemoe_swa granitemoehybrid granitemoeshared hunyuan_v1_moe
    hy_v3 hy_v4 hy_v4_vl inkling2 inkling2_loop kimi_k25 kimi_linear kolibri1 kolibri1_1 laguna
    lara_mini lfm2_moe llama4 longcat_flash mellum mimo_v2_flash minicpm5_moe minimax minimax_m2
    minimax_m3_vl mistral4 mistral_large4 olmoe openai_privacy_filter param2moe qwen2_moe
    qwen3_5_moe qwen3_moe qwen3_next qwen3_omni_moe qwen3_vl_moe qwen4_exp qwen4_moe sarvam_mla
    sarvam_moe solar_open unlimited_ocr
    """.split()  # noqa: SIM905
} | {
    "bailing_hybrid": LIMITS,
    "cohere2_moe": {"expert_selection_fn": "sigmoid"},
    "cohere2_moe/sum": {"shared_expert_combination_strategy": "sum"},
    "dbrx": {"ffn_config": {"moe_normalize_expert_weights": None}},
    "dbrx/gelu": {"ffn_config": {"ffn_act_fn": {"name": "gelu_new"}}},
    "deepseek_v2": {"norm_topk_prob": False},
    "deepseek_v2/greedy": {"norm_topk_prob": False, "topk_method": "greedy"},
    "deepseek_v4": ONE_SHARED
    | {"norm_topk_prob": True, "mlp_layer_types": ["hash_moe", "moe", "moe", "moe"]},
    "ernie4_5_moe": {"moe_layer_start_index": 0, "moe_layer_end_index": 2, "moe_layer_interval": 2},
    "inkling2/sqrtsoftplus": {"scoring_func": "sqrtsoftplus"},
    "jamba": {"expert_layer_period": 3, "expert_layer_offset": 2},
    "jetmoe": {"activation_function": "gelu_new"},
    "lfm2_moe/unbiased": {"use_expert_bias": False},
    "mixtral": GELU,
    "nemotron_h": ONE_SHARED | {"layers_block_type": ["mlp", "moe", "mlp", "moe"]},
    "nemotron_h/latent": ONE_SHARED
    | {"layers_block_type": ["moe", "mlp"] * 2, "moe_latent_size": 12, "mlp_hidden_act": "relu"},
    "phimoe": {"num_experts_per_tok": 2, "router_jitter_noise": 0.2},
    "step3p7": LIMITS,
}
# What a model needs for the rest of it to be built at this size.
OTHER_PARTS = {
    "dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 1e4}},
    "granitemoehybrid": {"mamba_n_heads": 2},
    "hunyuan_v1_moe": {"head_dim": 8},
    "kolibri1_1": {"index_num_heads": 1},
    "lfm2_moe": {"layer_types": ["full_attention"] * LAYERS},
    "qwen4_exp": {"layer_types": ["linear_attention"] * LAYERS},
}
AROUND = {  # The same, for the multimodal model around it.
    "dots3_note": {
        "vision_config": {"adapter_out_dim": HIDDEN},
        "audio_config": {"adapter_out_dim": HIDDEN},
    },
    "inkling2": {"vision_config": {"text_hidden_size": HIDDEN}},
    "inkling2_loop": {"vision_config": {"text_hidden_size": HIDDEN}},
    "qwen3_omni_moe": {"enable_audio_output": False},
}
