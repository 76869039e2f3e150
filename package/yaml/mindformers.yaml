# MindSpore Transformers' dialect: a small Llama from scratch.
# Then: job.sh package/yaml/mindformers.yaml run_mode=predict init_params=output/yaml/mindformers/latest
seed: 7
run_mode: train
output_dir: output/yaml/mindformers
load_checkpoint: ''

context:
  mode: 0
  device_target: Ascend

trainer:
  type: CausalLanguageModelingTrainer
  model_name: example

runner_config:
  epochs: 2
  batch_size: 16
  sink_mode: True

runner_wrapper:
  type: MFTrainOneStepCell
  scale_sense: 1.0
  use_clip_grad: True

optimizer:
  type: AdamW
  betas: [0.9, 0.95]
  eps: 1.e-6
  weight_decay: 0.01

lr_schedule:
  type: CosineWithWarmUpLR
  learning_rate: 2e-3
  warmup_ratio: 0.1
  total_steps: -1

train_dataset: &train
  batch_size: 4  # the runner's wins
  drop_remainder: True
  data_loader:
    type: SFTDataLoader
    dataset_dir: data/example/train.tsv
    shuffle: True
train_dataset_task:
  type: CausalLanguageModelDataset
  dataset_config: *train

do_eval: True
eval_step_interval: 40
eval_dataset:
  data_loader:
    dataset_dir: data/example/valid.tsv

use_parallel: False
parallel_config:
  data_parallel: 8
  pipeline_stage: 1

recompute_config:
  recompute: False
  select_recompute: True

callbacks:
  - type: MFLossMonitor
    per_print_times: 10
  - type: CheckpointMonitor
    save_checkpoint_steps: 50
    keep_checkpoint_max: 2

model:
  arch:
    type: LlamaForCausalLM
  model_config:
    type: LlamaConfig
    num_layers: 2
    num_heads: 4
    n_kv_heads: 2
    hidden_size: 96
    vocab_size: 1001
    seq_length: 128
    compute_dtype: bfloat16
    extend_method: "None"
    use_past: False
    top_k: 5
    top_p: 0.9
    max_new_tokens: 32

processor:
  tokenizer:
    vocab_file: package/dialog_en/spm.model
