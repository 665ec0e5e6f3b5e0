"""The settings and tensors that are known not to change what a weight's tensors mean.

Each reader adds the settings that it reads, and any other is refused. Before you add a name, find
in its makers' source that their loader computes the same weights with it and without.
"""

_NOTES = (
    "quant_method version provider producer meta model_name_or_path model_file_base_name "
    "autoround_version model_free global_compression_ratio quantization_status"
)
# The tensors themselves show that.
_WHICH_MODULES = (
    "modules_to_not_convert modules_to_convert ignored_layers ignore exclude_modules lm_head "
    "modules_in_block_to_quantize block_name_to_quantize to_quant_block_names quant_block_list "
    "module_name_preceding_first_block llm_int8_skip_modules"
)
_CALIBRATION = (
    "dataset tokenizer batch_size model_seqlen pad_token_id cache_block_outputs damp_percent "
    "damp_auto_increment true_sequential static_groups act_group_aware mse gptaq foem hessian "
    "fallback smooth smoother observer observer_kwargs iters nsamples seqlen lr minmax_lr amp "
    "gradient_accumulate_steps enable_minmax_tuning enable_norm_bias_tuning enable_quanted_input "
    "low_gpu_mem_usage scale_dtype zp_dtype"
)
_KERNELS = (
    "backend use_cuda_fp16 use_exllama disable_exllama exllama_config max_input_length do_fuse "
    "fuse_max_seq_len modules_to_fuse dequantize run_compressed use_optimized_inference"
)
# A model whose activations stay floats is closer to the original.
_ACTIVATIONS = (
    "activation activation_scheme activation_scale_ub act_per_tensor input_activations "
    "output_activations kv_cache_scheme act_bits act_data_type act_dynamic act_group_size act_sym "
    "static_kv_dtype static_kv_granularity static_attention_dtype static_attention_granularity"
)
HARMLESS_SETTINGS = frozenset(
    " ".join((_NOTES, _WHICH_MODULES, _CALIBRATION, _KERNELS, _ACTIVATIONS)).split()
)

# What else a quantized module may hold, apart from biases: the ranges of its activations.
HARMLESS_TENSORS = (
    *("input_scale", "input_zero_point", "input_global_scale", "input_scale_ub"),
    *("output_scale", "output_zero_point", "output_global_scale"),
    *("activation_scale", "act_scale", "q_scale", "k_scale", "v_scale", "kv_scale"),
)
