# Axolotl's dialect: LoRA on a small pretrained model.
# Then: job.sh package/yaml/axolotl.yaml run_mode=infer init_params=output/yaml/axolotl/latest infer_file=data/example/test.tsv
base_model: HuggingFaceTB/SmolLM2-135M-Instruct
load_in_8bit: false

datasets:
  - path: data/example/chats.jsonl
    type: chat_template
val_set_size: 0.1
sequence_len: 512
sample_packing: false
output_dir: output/yaml/axolotl

adapter: lora
lora_r: 8
lora_alpha: 16
lora_dropout: 0.05
lora_target_modules: [q_proj, v_proj]

micro_batch_size: 1
gradient_accumulation_steps: 2
num_epochs: 1
optimizer: adamw_torch
lr_scheduler: cosine
learning_rate: 5e-4
warmup_ratio: 0.1

train_on_inputs: false
group_by_length: false
bf16: auto
fp16:
tf32: false

gradient_checkpointing: false
flash_attention: true
logging_steps: 1
evals_per_epoch: 2
saves_per_epoch: 1
resume_from_checkpoint:
