"""Every family, by `model_type`. A new one is an entry in `FAMILIES`."""

import functools

from moe_jax._checkpoints.families import traits as t
from moe_jax._checkpoints.families.family import Family, Held
from moe_jax._checkpoints.families.layers import (
    layers_by_pattern,
    layers_unless_dense,
    usual_layers,
)
from moe_jax._checkpoints.layouts import (
    NUMBERED,
    Layout,
    beside_the_block,
    fused,
    mlp,
    named,
    with_biases,
)

_WIDE = "intermediate_size"  # In families whose dense layers, if any, are no wider than an expert.
_SPARSE_OR_MLP = "block_sparse_moe", "mlp"
_NO_GROUPS = {"n_group": 1, "topk_group": 1}
_EACH_EXPERT = mlp("experts.{expert}", names=NUMBERED)
_NUMBERED_SHARED = mlp("shared_experts", "shared_", NUMBERED)
_OCR = Held(respelled=((".model.language_model.layers.", ".model.layers."),))
_SINGULAR = Held(shared=mlp("shared_expert", "shared_"))


def _dense(count: int, **others: object) -> dict[str, object]:
    return {"first_k_dense_replace": count, **others}


_MIXTRAL = Family((t.SOFTMAX,), width=_WIDE, blocks=_SPARSE_OR_MLP, tensors=_EACH_EXPERT)
_OLMOE = Family((t.SOFTMAX, t.MAY_NORMALIZE), width=_WIDE)
_QWEN3 = Family((t.SOFTMAX, t.MAY_NORMALIZE))
_QWEN2 = _QWEN3.but(t.SHARED_BY_SIZE, t.SHARED_GATE, held=_SINGULAR)
_QWEN4 = _QWEN2.but(defaults={"norm_topk_prob": True})

_UNSHARED = Family((t.SIGMOID, t.BIASED, t.GROUPED, t.MAY_NORMALIZE, t.SCALED))
_DEEPSEEK_V3 = _UNSHARED.but(t.SHARED_BY_COUNT, defaults=_dense(3), prediction_layers=1)
_GLM = _DEEPSEEK_V3.but(defaults=_dense(1, **_NO_GROUPS, norm_topk_prob=True))
_DEEPSEEK_V2 = Family(
    (t.SOFTMAX, t.GROUPED_BY_BEST, t.UNNORMALIZED, t.SCALED, t.SHARED_BY_COUNT),
    defaults={"topk_method": "greedy", "routed_scaling_factor": 1.0, "hidden_act": "silu"},
)
_BIASED_SIGMOID = Family((t.SIGMOID, t.BIASED, t.SCALED))
_HY_V4 = _GLM.but(
    t.fixed("", shared_activation="swiglu"),
    activation=t.CLAMPED_SWIGLU,
    tensors=named("shared_w_gate", "shared_experts.linear_gate.weight"),
)

_SHARED_MLP = fused(
    "/shared_mlp.input_linear.weight", "/shared_mlp.output_linear.weight", "shared_"
)
_GRANITE = Family(
    (t.SOFTMAX,),
    width=_WIDE,
    blocks=("block_sparse_moe",),
    tensors=(
        *named("w_router", "router.layer.weight"),
        *fused("input_linear.weight", "output_linear.weight"),
        *_SHARED_MLP,
    ),
    held=Held(shared=_SHARED_MLP),
)
_GRANITE_SHARED = _GRANITE.but(t.SHARED_BY_SIZE)

_GPT_OSS = Family(
    (t.SOFTMAX, t.fixed("biases", use_bias=True, use_router_bias=True)),
    activation=t.SHIFTED_SWIGLU,
    width=_WIDE,
    tensors=with_biases(
        *named("w_router", "router.weight", "router.linear.weight"),
        *fused(is_input_major=True, is_interleaved=True),
        # Tools that know only linear layers give each expert its own.
        *mlp("experts.{expert}"),
        *fused(
            "experts.gate_up_projs.{expert}.weight",
            "experts.down_projs.{expert}.weight",
            is_interleaved=True,
        ),
        Layout("experts.{expert}.gate_up_proj.weight", ("w_gate", "w_up"), is_interleaved=True),
    ),
)
_GEMMA = Family(
    (t.SOFTMAX, t.NORMED_ROUTER),
    activation=t.gated("hidden_activation"),
    blocks=(),
    tensors=beside_the_block(
        *named("w_router", "router.proj.weight"),
        *named("router_norm_scale", "router.scale"),
        *named("expert_scale", "router.per_expert_scale"),
        *fused(),
        *mlp("experts.{expert}"),
    ),
)
_INKLING2 = Family(
    (t.NAMED_SCORE, t.BIASED, t.SCALED),
    activation=t.SOFTCAPPED_SWIGLU,
    defaults={"scoring_func": "sigmoid"},
    tensors=(
        *named("selection_bias", "gate.bias"),
        *fused("experts.w13_weight", "experts.w2_weight", is_interleaved=True),
    ),
)
_KOLIBRI = Family(
    (
        t.SIGMOID,
        t.fixed("a selection bias on the logits", use_selection_bias=True, bias_logits=True),
        t.MAY_NORMALIZE,
        t.SHARED_BY_SIZE,
    ),
    tensors=named("selection_bias", "/moe.router.expert_bias"),
)
_FUSED_SHARED = fused(
    "shared_experts.gate_up_proj.weight", "shared_experts.down_proj.weight", "shared_"
)
_MINIMAX_M3 = _BIASED_SIGMOID.but(
    t.SHARED_BY_SIZE,
    activation=t.SHIFTED_SWIGLU,
    width=_WIDE,
    blocks=_SPARSE_OR_MLP,
    tensors=_FUSED_SHARED,
    held=Held(shared=_FUSED_SHARED),
)
_STEP = _BIASED_SIGMOID.but(
    t.SHARED_BY_SIZE,
    activation=t.CLAMPED_BY_LAYER,
    defaults=_dense(3),
    blocks=("moe", "mlp"),
    tensors=(*mlp(""), *named("selection_bias", "router_bias"), *mlp("/share_expert", "shared_")),
)

FAMILIES = {
    "afmoe": _BIASED_SIGMOID.but(
        t.SHARED_BY_COUNT, defaults=_dense(1), tensors=named("w_router", "router.gate.weight")
    ),
    "aria_text": Family(
        (t.SOFTMAX, t.SHARED_BY_COUNT),
        activation=t.ONLY_SWIGLU,
        width=_WIDE,
        defaults={"n_shared_experts": 2},
        tensors=(
            *fused("experts.fc1.weight", "experts.fc2.weight", is_input_major=True),
            *fused(is_input_major=True),
        ),
    ),
    "axk1": _DEEPSEEK_V3.but(
        t.NORMED_OUTPUT,
        defaults=_dense(1),
        tensors=named(
            "output_norm_scale", "post_mlp_layernorm.weight", "/post_mlp_layernorm.weight"
        ),
    ),
    "axk2": _GLM,
    "bailing_hybrid": _DEEPSEEK_V3.but(activation=t.CLAMPED_BY_LAYER, defaults=_dense(2)),
    "beam": _UNSHARED.but(defaults=_dense(3)),
    "cohere2_moe": Family((t.SELECTION_FUNCTION, t.SHARED_BY_COUNT, t.MAY_AVERAGE), width=_WIDE),
    "dbrx": Family(
        (t.SOFTMAX, t.P_NORM),
        activation=t.NESTED_ACTIVATION,
        width="ffn_hidden_size",
        defaults={"ffn_act_fn": {}},
        section="ffn_config",
        blocks=("ffn",),
        tensors=(
            *named("w_router", "router.layer.weight"),
            Layout("experts.mlp.w1", ("w_gate",), is_flat=True),
            Layout("experts.mlp.v1", ("w_up",), is_flat=True),
            Layout("experts.mlp.w2", ("w_down",), is_input_major=True, is_flat=True),
        ),
        held=Held(obstacle="transformers holds them all as the rows of one matrix."),
    ),
    "deepseek_ocr2_text": _DEEPSEEK_V2.but(held=_OCR),
    "deepseek_v2": _DEEPSEEK_V2,
    "deepseek_v3": _DEEPSEEK_V3,
    "deepseek_v32": _DEEPSEEK_V3,
    "deepseek_v4": Family(
        (t.NAMED_SCORE, t.BIASED, t.SCALED, t.ONE_SHARED, t.HASHED),
        activation=t.CLAMPED_SWIGLU,
        defaults={"num_hash_layers": 3},
        blocks=("ffn", "mlp"),
        tensors=(
            *_EACH_EXPERT,
            *_NUMBERED_SHARED,
            *named("selection_bias", "gate.bias"),
            Layout("gate.tid2eid", ("routing_table",), is_input_major=True),
        ),
    ),
    "diffusion_gemma_text": _GEMMA.but(
        held=Held(obstacle="Its encoder and decoder share them, but would not share an adapter.")
    ),
    "dots1": _GLM.but(defaults=_dense(0, norm_topk_prob=False)),
    "dots3_note_text": _UNSHARED.but(
        t.shared(
            lambda config, _: (
                config.count("shared_experts_intermediate_size", *t.SHARED_SIZE)
                * config.count(*t.SHARED_COUNT, least=0)
            )
        ),
        defaults=_dense(1, **_NO_GROUPS),
    ),
    "ernie4_5_moe": Family(
        (t.SOFTMAX, t.BIASED, t.NO_FLOOR, t.SHARED_BY_COUNT),
        defaults=_dense(1, moe_norm_min=1e-12),
        tensors=named(
            "selection_bias",
            "moe_statics.e_score_correction_bias",
            "gate.moe_statics.e_score_correction_bias",
        ),
    ),
    "exaone_moe": _GLM,
    "flex_olmo": _OLMOE,
    "flint": Family(
        (t.SIGMOID, t.MAY_NORMALIZE, t.SHARED_BY_SIZE),
        defaults={"mlp_only_layers": [0, 1]},
        held=_SINGULAR,
    ),
    "gemma4_text": _GEMMA.but(defaults={"enable_moe_block": False}),
    "glm4_moe": _GLM,
    "glm4_moe_lite": _GLM,
    "glm4v_moe_text": _GLM,
    "glm5_next_text": _GLM.but(activation=t.CLAMPED_SWIGLU, defaults=_dense(3)),
    "glm_moe_dsa": _GLM.but(defaults=_dense(3)),
    "gpt_oss": _GPT_OSS,
    "granitemoe": _GRANITE,
    "granitemoe_swa": _GRANITE_SHARED.but(defaults={t.SHARED_SIZE[0]: 0}),
    "granitemoehybrid": _GRANITE_SHARED.but(layers=layers_unless_dense),
    "granitemoeshared": _GRANITE_SHARED,
    "hunyuan_v1_moe": Family(
        (t.SOFTMAX, t.ONE_SHARED),
        width=_WIDE,
        tensors=named("w_router", "gate.wg.weight"),
        held=Held(shared=mlp("shared_mlp", "shared_")),
    ),
    "hy_v3": _BIASED_SIGMOID.but(
        t.SHARED_BY_COUNT, defaults=_dense(1), tensors=named("w_router", "router.gate.weight")
    ),
    "hy_v4": _HY_V4,
    "hy_v4_vl_text": _HY_V4,
    "inkling2_loop_text": _INKLING2,
    "inkling2_text": _INKLING2,
    "jamba": Family(
        (t.SOFTMAX, t.UNNORMALIZED),
        width=_WIDE,
        defaults={"expert_layer_period": 2, "expert_layer_offset": 1},
        layers=layers_unless_dense,
        blocks=("feed_forward",),
    ),
    "jetmoe": _GRANITE.but(
        t.fixed("a bias on the output", use_output_bias=True),
        activation=t.gated("activation_function"),
        blocks=("mlp",),
        tensors=(*_GRANITE.tensors, *named("b_output", "bias")),
        held=Held(routed=("input_linear.weight", "output_linear.weight")),
    ),
    "kimi_k2": _DEEPSEEK_V3,
    "kimi_linear": _GLM.but(
        t.LATENT,
        blocks=_SPARSE_OR_MLP,
        tensors=(
            *_EACH_EXPERT,
            *named("w_latent_in", "routed_expert_down_proj.weight"),
            *named("w_latent_out", "routed_expert_up_proj.weight"),
            *named("latent_norm_scale", "routed_expert_norm.weight"),
        ),
    ),
    "kolibri1": _KOLIBRI,
    "kolibri1_1": _KOLIBRI.but(defaults={"mlp_only_layers": [0, 1]}),
    "laguna": _BIASED_SIGMOID.but(
        t.CAPPED_LOGITS,
        t.SHARED_BY_SIZE,
        defaults=_dense(1, routed_scaling_factor=1.0, moe_router_logit_softcapping=0.0),
        tensors=named("selection_bias", "experts.e_score_correction_bias"),
        held=Held(respelled=((".shared_experts.", ".shared_expert."),)),
    ),
    "lara_mini": _QWEN3.but(t.SHARED_BY_SIZE, held=_SINGULAR),
    "lfm2_moe": Family(
        (t.SIGMOID, t.MAY_BE_BIASED, t.MAY_NORMALIZE, t.SCALED),
        activation=t.ONLY_SWIGLU,
        defaults=_dense(2),
        blocks=("feed_forward",),
    ),
    "llama4_text": Family(
        (t.SIGMOID, t.UNNORMALIZED, t.fixed("weighs the input", weight_input=True), t.ONE_SHARED),
        width=_WIDE,
        blocks=("feed_forward",),
        tensors=fused(is_input_major=True),
        held=Held(shared=_SINGULAR.shared, nest="language_model.model", hides_order=True),
    ),
    "longcat_flash": Family(
        (t.SOFTMAX, t.BIASED, t.UNNORMALIZED, t.SCALED, t.IDENTITY_EXPERTS),
        width="expert_ffn_hidden_size",
        defaults={"hidden_act": "silu", "zero_expert_type": "identity", "zero_expert_num": 256},
        layers=functools.partial(usual_layers, count_key="num_layers"),
        tensors=(
            *named("w_router", "router.classifier.weight"),
            *named("selection_bias", "router.e_score_correction_bias"),
        ),
    ),
    "mellum": _QWEN3,
    "mimo_v2_flash": _UNSHARED.but(defaults=_dense(1, **_NO_GROUPS, routed_scaling_factor=1.0)),
    "minicpm5_moe": _GLM,
    "minimax": _MIXTRAL,
    "minimax_m2": Family((t.SIGMOID, t.BIASED), width=_WIDE, blocks=_SPARSE_OR_MLP),
    "minimax_m3": _MINIMAX_M3,
    "minimax_m3_vl_text": _MINIMAX_M3,
    "mistral4": Family((t.SOFTMAX, t.GROUPED, t.MAY_NORMALIZE, t.SCALED, t.SHARED_BY_COUNT)),
    "mistral_large4_text": Family(
        (t.SOFTMAX, t.GROUPED, t.SCALED, t.SHARED_BY_COUNT),
        defaults=_dense(1),
        tensors=beside_the_block(
            *named("w_router", "gate.weight"), *_EACH_EXPERT, *_NUMBERED_SHARED
        ),
        held=Held(respelled=((".mlp.experts.", ".experts."), (".mlp.shared_", ".shared_"))),
    ),
    "mixtral": _MIXTRAL,
    "nemotron_h": _UNSHARED.but(
        t.SHARED_BY_SIZE,
        t.LATENT,
        activation=t.UNGATED,
        defaults=_NO_GROUPS,
        layers=layers_by_pattern,
        blocks=("mixer",),
        tensors=(
            *named("w_up", "experts.up_proj"),
            *named("w_latent_in", "fc1_latent_proj.weight"),
            *named("w_latent_out", "fc2_latent_proj.weight"),
        ),
        held=Held(routed=("experts.up_proj", "experts.down_proj")),
    ),
    "olmoe": _OLMOE,
    "openai_privacy_filter": _GPT_OSS.but(
        tensors=with_biases(*named("w_router", "router.weight"), *fused(is_input_major=True))
    ),
    "param2moe": _GLM,
    "phimoe": _MIXTRAL.but(t.SPARSE_MIXER),
    "qwen2_moe": _QWEN2,
    "qwen3_5_moe_text": Family((t.SOFTMAX, t.SHARED_BY_SIZE, t.SHARED_GATE), held=_SINGULAR),
    "qwen3_moe": _QWEN3,
    "qwen3_next": _QWEN2,
    "qwen3_omni_moe_text": _QWEN3.but(held=Held(nest="thinker.model.language_model")),
    # Its publisher and transformers 5 give the fused tensors the same names, in either order.
    "qwen3_vl_moe_text": Family((t.SOFTMAX,), tensors=fused(is_input_major=None)),
    "qwen4_exp_text": _QWEN4,
    "qwen4_moe_text": _QWEN4,
    "sarvam_mla": _GLM,
    "sarvam_moe": _GLM,
    "solar_open": _GLM.but(defaults=_dense(0)),
    "step3p5": _STEP,
    "step3p7": _STEP,
    "unlimited_ocr_text": _DEEPSEEK_V2.but(defaults=_dense(1), held=_OCR),
}

_NORMS_EACH_EXPERT = "Each expert's output is normed before the outputs are added up."
_DROPS_TOKENS = "It drops tokens by a capacity rule of its own, in an encoder and a decoder."
REFUSED = {
    "doge": "Its experts are single vectors, which are found by product keys.",
    "ergo": _NORMS_EACH_EXPERT,
    "ernie4_5_vl_moe_text": "Each block has two sets of experts, for text and for images.",
    "inkling_text": "Its router weighs the shared experts in one sum with the routed ones.",
    "muse_spark_text": _NORMS_EACH_EXPERT,
    "nllb-moe": _DROPS_TOKENS,
    "switch_transformers": _DROPS_TOKENS,
    "vitpose_backbone": "It has no router: the data set chooses the expert.",
    "zaya": "Its router is an MLP that carries a state from each layer to the next.",
}
