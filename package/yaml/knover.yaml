# Our own dialect: each key is an option. This trains a small mixture of experts.
# Then: job.sh package/yaml/knover.yaml run_mode=infer init_params=output/yaml/knover/latest
run_mode: train
model: UnifiedTransformer
vocab_path: package/dialog_en/vocab.txt
spm_model_file: package/dialog_en/spm.model
config_path: package/demo/small.json
architecture:  # changes to that JSON
  num_experts: 4
  num_experts_per_token: 2
  expert_hidden_size: 128
  expert_aux_loss_coef: 0.01

train_file: data/example/train.tsv
valid_file: data/example/valid.tsv
infer_file: data/example/test.tsv
max_src_len: 32
max_tgt_len: 48

in_tokens: false
batch_size: 16
max_steps: 200
lr: 2e-3
lr_scheduler: cosine
warmup_ratio: 0.1
max_grad_norm: 1.0
log_steps: 20
print_expert_load: true
save_path: output/yaml/knover
