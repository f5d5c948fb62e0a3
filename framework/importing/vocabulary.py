"""What the keys of Axolotl, LLaMA-Factory, TRL and transformers mean here.

Each row of a table has their names, apart by spaces. A name may be a pattern, such as `fsdp*`.
"""

import fnmatch
from typing import NamedTuple


class Term(NamedTuple):
    """The meaning of another tool's key."""

    ours: str | None  # the key that takes its place, if any
    note: str = ""
    matters: bool = True  # whether leaving it out can change what is learned


_BATCH = (
    "Gradient accumulation is automatic: train.batch_size counts all the rows of a step, so give "
    "per-device batch x accumulation steps x GPUs."
)
_FROZEN_TOWER = "The vision tower and the projector are frozen unless it, or lora.vision, says otherwise."

# Their names, our key, and what else a user has to know.
_COUNTERPARTS = (
    ("base_model model_name_or_path model_name model_id pretrained_model_name_or_path", "model.path", ""),
    ("revision_of_model model_revision", "model.revision", ""),
    ("tokenizer_config tokenizer_name tokenizer_name_or_path", "model.tokenizer", ""),
    ("freeze_vision_tower freeze_multi_modal_projector freeze_mm_modules", "model.train_vision", _FROZEN_TOWER),
    ("media_dir", "data.image_folder", ""),
    ("trust_remote_code", "model.trust_remote_code", ""),
    ("train_from_scratch reinit_weights", "model.init", "Give model.init=random."),
    (
        "overrides_of_model_config model_config rope_scaling rope_theta",
        "model.config",
        "It overrides values of config.json.",
    ),
    ("tokens add_tokens add_special_tokens special_tokens", "model.add_tokens", ""),
    (
        "load_in_4bit load_in_8bit quantization_bit qlora",
        "model.quantize",
        "For QLoRA, give model.quantize=nf4 and lora.rank.",
    ),
    ("moe_aux_loss_coef router_aux_loss_coef", "model.router_loss", ""),
    ("adapter use_peft peft use_lora finetuning_type", "lora.rank", "A rank, such as 16, turns LoRA on."),
    ("lora_r lora_rank", "lora.rank", ""),
    ("lora_alpha", "lora.alpha", ""),
    ("lora_dropout", "lora.dropout", ""),
    ("lora_target_modules lora_target target_modules lora_target_linear", "lora.targets", ""),
    ("lora_target_parameters", "lora.experts", "Give lora.experts=true for adapters on fused experts."),
    ("lora_modules_to_save modules_to_save additional_target", "lora.train", ""),
    ("lora_model_dir adapter_name_or_path", "lora.adapter", ""),
    ("use_dora peft_use_dora", "lora.dora", ""),
    ("use_rslora peft_use_rslora", "lora.rslora", ""),
    ("rl stage", "objective", "Give one such as objective=dpo."),
    ("beta rl_beta dpo_beta pref_beta orpo_alpha", "objective.beta", ""),
    ("loss_type dpo_loss_type pref_loss", "objective.loss", "For ORPO and SimPO, give objective=orpo or simpo."),
    ("simpo_gamma", "objective.gamma", ""),
    ("label_smoothing dpo_label_smoothing", "objective.label_smoothing", ""),
    ("pref_ftx rpo_alpha cpo_alpha", "objective.sft_weight", ""),
    ("desirable_weight kto_desirable_weight kto_chosen_weight", "objective.desirable_weight", ""),
    ("undesirable_weight kto_undesirable_weight kto_rejected_weight", "objective.undesirable_weight", ""),
    ("ref_model", "objective.reference", ""),
    ("center_rewards_coefficient", "objective.center", ""),
    ("dataset datasets dataset_name dataset_path data_path data_files train_file", "data.train", ""),
    ("eval_dataset test_datasets validation_file", "data.eval", ""),
    ("val_set_size val_size test_split_size", "data.eval_fraction", ""),
    ("interleave_probs", "data.weights", ""),
    ("max_samples max_train_samples", "data.max_rows", ""),
    ("dataset_text_field text_column", "data.columns.text", ""),
    (
        "template chat_template chat_template_path chat_template_jinja",
        "data.chat_template",
        "It takes a Jinja file, or a model whose template to borrow. The default is the tokenizer's own.",
    ),
    ("sequence_len cutoff_len max_length max_seq_length max_seq_len model_max_length block_size", "data.seq_len", ""),
    ("packing sample_packing neat_packing", "data.pack", ""),
    ("num_train_epochs num_epochs max_epochs", "train.epochs", ""),
    ("max_steps", "train.steps", ""),
    ("gradient_accumulation_steps gradient_accumulation accumulate_grad_batches", "train.batch_size", _BATCH),
    ("per_device_train_batch_size global_batch_size train_batch_size", "train.batch_size", _BATCH),
    ("micro_batch_size", "train.micro_batch_size", f"It is chosen for you by default. {_BATCH}"),
    ("max_grad_norm gradient_clipping", "train.clip_norm", ""),
    ("seed", "train.seed", ""),
    (
        "bf16 fp16 fp8 dtype torch_dtype mixed_precision",
        "train.precision",
        "It is bf16, fp16, fp32 or fp8.",
    ),
    ("torch_compile", "train.compile", ""),
    ("freeze_trainable_layers unfrozen_parameters", "train.freeze", "It lists what is not trained."),
    (
        "eval_steps eval_strategy evaluation_strategy evals_per_epoch",
        "train.eval_every",
        "It takes steps, or a span such as epoch or 0.25epoch.",
    ),
    ("eval_on_start", "train.eval_first", ""),
    ("early_stopping_patience early_stopping_steps", "train.early_stopping", ""),
    ("optim", "optimizer", "It is adamw or muon. For 8-bit AdamW, give optimizer.moments=8bit."),
    ("learning_rate", "optimizer.lr", ""),
    ("weight_decay", "optimizer.weight_decay", ""),
    ("adam_beta1 adam_beta2", "optimizer.betas", "It takes both, as in [0.9,0.999]."),
    ("adam_epsilon", "optimizer.eps", ""),
    ("lr_scheduler lr_scheduler_type scheduler", "lr_schedule", "It is constant, linear or cosine."),
    ("warmup_steps num_warmup_steps", "lr_schedule.warmup_steps", ""),
    ("warmup_ratio warmup", "lr_schedule.warmup_ratio", ""),
    ("cosine_min_lr_ratio min_lr min_lr_rate", "lr_schedule.final_ratio", "It is a share of the peak rate."),
    (
        "save_steps save_strategy saves_per_epoch",
        "checkpoint.every",
        "It takes steps, or a span such as epoch or 0.25epoch.",
    ),
    ("save_total_limit", "checkpoint.keep", ""),
    ("load_best_model_at_end", "checkpoint.best", ""),
    ("output_dir", "output_dir", ""),
    ("report_to wandb use_wandb mlflow use_mlflow", "report.to", "Give report.to=wandb or report.to=mlflow."),
    ("wandb_project mlflow_experiment_name", "report.project", "report.to=wandb or mlflow turns the tracker on."),
    ("run_name wandb_name wandb_run_name mlflow_run_name", "report.name", ""),
)

# Keys that have no counterpart, and no effect on what is learned beyond rounding.
_NEEDLESS = (
    ("video_* audio_*", "Rows with video or sound are refused."),
    (
        "gradient_checkpointing* activation_checkpointing* disable_gradient_checkpointing selective_checkpointing "
        "use_reentrant_gc use_unsloth_gc activation_offloading layer_offloading",
        "Headrace plans what to recompute and offload, within swap.gpu_memory.",
    ),
    (
        "deepcompile fsdp* ddp ddp_* dp_shard_size dp_replicate_size accelerate_config device_map "
        "local_rank ray_* use_ray resources_per_worker max_memory gpu_memory_limit low_cpu_mem_usage lora_on_cpu "
        "qlora_sharded_model_loading bnb_4bit_quant_storage quantization_device_map",
        "Headrace streams layers from host memory, and spreads them over the ranks that torchrun starts.",
    ),
    (
        "flash_attention flash_attn flash_attn_* attn_implementation sdp_attention xformers_attention flex_attention "
        "flex_attn_* eager_attention liger_* use_liger use_liger_kernel enable_liger_kernel use_unsloth unsloth_* "
        "lora_*_kernel cut_cross_entropy chunked_cross_entropy* tiled_mlp* use_kernels use_v1_kernels "
        "experts_implementation torch_compile_* dpo_use_liger_kernel tf32 upcast_layernorm upcast_lmhead_output "
        "embeddings_skip_upcast bf16_full_eval fp16_full_eval use_cache torch_empty_cache_steps gc_steps",
        "Headrace chooses its own kernels.",
    ),
    (
        "per_device_eval_batch_size eval_batch_size auto_find_batch_size eval_accumulation_steps pad_to_sequence_len "
        "pad_to_multiple_of padding_free batch_flattening eval_sample_packing eval_packing pad_token "
        "sample_packing_group_size sample_packing_bin_size",
        "Headrace sizes and pads micro-batches itself.",
    ),
    (
        "dataset_prepared_path dataset_num_proc dataset_processes preprocessing_* overwrite_cache cache_dir "
        "dataloader_num_workers dataloader_pin_memory dataloader_prefetch_factor dataloader_persistent_workers "
        "remove_unused_columns skip_prepare_dataset",
        "Data is tokenised once, into Headrace's cache.",
    ),
    (
        "logging_* log_level* log_on_each_node disable_tqdm plot_loss use_tensorboard tensorboard include_tkps "
        "include_tokens_per_second include_num_input_tokens_seen include_effective_tokens_per_second compute_accuracy",
        "Every step is written to metrics.jsonl and to TensorBoard.",
    ),
    (
        "wandb_entity wandb_mode wandb_watch wandb_log_model wandb_run_id mlflow_tracking_uri hf_mlflow_log_artifacts",
        "Set a tracker up through its own environment variables, such as WANDB_ENTITY or MLFLOW_TRACKING_URI.",
    ),
    ("use_swanlab swanlab_* use_comet comet_* use_trackio trackio_*", "The trackers are wandb and mlflow."),
    (
        "hub_* push_to_hub hf_use_auth_token hf_hub_token",
        "Headrace uploads nothing, and reads the hub with the token of `hf auth login`.",
    ),
    ("overwrite_output_dir auto_resume_from_checkpoints", "An output_dir that holds a run is resumed."),
    (
        "save_only_model save_safetensors save_first_step save_on_each_node",
        "A checkpoint has all that resuming needs, and the export is in safetensors.",
    ),
    (
        "model_type type_of_model tokenizer_type processor_type is_*_derived_model lora_fan_in_fan_out lora_task_type "
        "use_fast_tokenizer tokenizer_use_fast",
        "It is read from the model's files.",
    ),
    ("double_quantization use_bnb_nested_quant", "model.quantize decides how the scales are stored."),
    ("bnb_4bit_quant_type quantization_type quantization_method", "model.quantize names the format, if any."),
    ("precompute_ref_*", "Headrace decides when the reference model runs."),
    ("loss_watchdog_*", "A run ends after five steps in a row that are not finite."),
    (
        "predict_with_generate eval_table_size eval_max_new_tokens generate_samples generate_during_eval",
        "To see replies at each evaluation, give report.prompts.",
    ),
    ("eval_on_each_dataset", "Each source of data.eval has a loss of its own."),
    ("do_train do_eval do_predict strict debug", "A job trains, and evaluates if it has validation data."),
    ("num_gpus num_processes nproc_per_node", "For several GPUs, run torchrun --nproc-per-node N -m framework."),
)

# Keys that have no counterpart, and that change what is learned unless they are off.
_UNSUPPORTED = (
    (
        "train_on_inputs train_on_prompt",
        "Only replies are learned. To learn whole texts, give rows that have a `text` field.",
    ),
    ("mask_history", 'Every reply of a chat is learned, unless its message has "train": false.'),
    ("default_system default_system_message", "Give the rows a `system` field, or put it in the chat template."),
    ("chat_template_kwargs", "Give the rows a `chat_template_kwargs` field."),
    ("resume_from_checkpoint", "Headrace resumes only its own runs: name the run's folder in output_dir."),
    (
        "deepspeed",
        "Headrace streams layers from host memory in its place. If its file has an optimizer, a scheduler, clipping "
        'or a batch size that is not "auto", set those here too.',
    ),
    ("neftune_noise_alpha noisy_embedding_alpha", "There is no NEFTune."),
    ("label_smoothing_factor", "The cross-entropy has no label smoothing."),
    ("loraplus_* embedding_lr embedding_lr_scale lr_groups", "All parameters have one learning rate."),
    (
        "pissa_* peft_init_lora_weights loftq_config",
        "Adapters start as peft's do by default, or from lora.adapter.",
    ),
    ("lora_rank_pattern lora_alpha_pattern", "All adapters have one rank and one alpha."),
    ("peft_layers_to_transform", "Name the layers in lora.targets, as in layers.0.*.q_proj."),
    (
        "use_galore galore_* use_apollo apollo_* use_badam badam_* use_adam_mini optim_args optim_target_modules",
        "The optimizers are AdamW and Muon.",
    ),
    ("relora* lisa_* use_llama_pro mixture_of_depths shift_attn s2_attention qat", "Headrace has no such method."),
    ("use_dft* use_eaft* use_asft_loss", "The loss of objective=sft is the plain cross-entropy."),
    (
        "use_weighting dpo_use_weighting ld_alpha dpo_ld_alpha sync_ref_model pref_bco_weight",
        "This variant of DPO is not built in. objective._target_ names an objective of your own.",
    ),
    ("lr_quadratic_warmup cosine_constant_lr_ratio jagged_*", "The warm-up is linear, and the decay linear or cosine."),
    ("group_by_length curriculum_sampling", "Steps take rows in shuffled order, or with data.shuffle=false in turn."),
    ("dataloader_drop_last", "No row is dropped to fill a batch."),
    ("dataset_exact_deduplication", "Rows are not deduplicated."),
    ("streaming dataset_streaming", "The data is read whole before training. data.max_rows limits it."),
    ("max_prompt_length max_prompt_len max_completion_length", "Only the whole row is cut, at data.seq_len."),
    ("metric_for_best_model greater_is_better", "The best checkpoint is the one with the lowest evaluation loss."),
    ("image_*", "Only the model's own processor resizes images, and data.processor changes its settings."),
    ("freeze_language_model", "Name the language model's parameters in train.freeze."),
)


def _table() -> dict[str, Term]:
    rows = [(names, Term(ours, note)) for names, ours, note in _COUNTERPARTS]
    rows += [(names, Term(None, note, matters=False)) for names, note in _NEEDLESS]
    rows += [(names, Term(None, note)) for names, note in _UNSUPPORTED]
    return {name: term for names, term in rows for name in names.split()}


TERMS = _table()


def term_of(key: str) -> Term | None:
    """Returns the meaning of another tool's key, or None if it is not known."""
    matches = (term for pattern, term in TERMS.items() if fnmatch.fnmatchcase(key, pattern))
    return TERMS.get(key) or next(matches, None)
