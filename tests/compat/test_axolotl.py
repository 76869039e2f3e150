"""What Axolotl's keys become. The expected meanings and defaults are those of Axolotl 0.21."""

import json
import math
from pathlib import Path

import pytest

from knover.common.errors import Findings, UserError
from knover.config.resolve import resolve
from knover.planning.sources import read_sources
from tests.support import EXAMPLE, flags, losses, plan, run, run_conf, write, write_rows

LORA = "adapter: lora\nlora_r: 4\n"
LIGER = "axolotl.integrations.liger.LigerPlugin"


def translated(text, job="train", **overrides):
    """The options and the findings, without opening the model or the data."""
    findings = Findings()
    path = write(Path("a.yaml"), f"base_model: some/model\n{text}")
    options = resolve(job, read_sources(job, flags(yaml_config=path, **overrides), {}, findings), findings)
    findings.raise_problems()
    return options, findings


def values(options, names):
    return {name: options[name] for name in names}


def write_records(name, records):
    return write(Path(name), "".join(json.dumps(record) + "\n" for record in records))


@pytest.fixture
def base(tmp_path):
    return pytest.importorskip("tests.pretrained.oracle").save_tiny(tmp_path / "base", "llama")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("", {"bf16": "auto", "warmup_ratio": 0.03, "max_warmup_steps": 100, "group_by_length": False}),
        ("", {"saves_per_epoch": 1, "keep_checkpoint_max": 4, "random_seed": 42, "max_grad_norm": 1}),
        ("adapter: qlora\nlora_r: 4", {"load_in_4bit": True, "lora_rank": 4}),
        (LORA + "load_in_8bit: true", {"load_in_8bit": True, "load_in_4bit": False}),
        (LORA + "lora_modules_to_save: [embed_tokens, lm_head]", {"lora_modules_to_save": "embed_tokens,lm_head"}),
        (LORA + "lora_target_modules: [self_attn.q_proj, up_proj]", {"lora_target_modules": "q_proj,up_proj"}),
        (
            LORA + r"lora_target_modules: 'model.language_model.layers.[\d]+.(mlp|self_attn).(up|v)_proj'",
            {"lora_target_modules": "v_proj,up_proj"},
        ),
        ("num_epochs: 0.5\nevals_per_epoch: 0.5", {"num_epochs": 0.5, "evals_per_epoch": 0.5}),
        (
            "eval_steps: 0.25\nsave_steps: .5\nlogging_steps: 1e-1",
            {"validation_steps_ratio": 0.25, "save_steps_ratio": 0.5, "log_steps_ratio": 0.1, "saves_per_epoch": 0},
        ),
        ("save_steps: 1", {"save_steps": 1, "save_steps_ratio": 0, "saves_per_epoch": 0}),
        ("save_strategy: 'no'\nsave_steps: 0.5", {"save_steps": 0, "save_steps_ratio": 0, "saves_per_epoch": 0}),
        ("warmup_steps: 0.2", {"warmup_ratio": 0.2, "warmup_steps": 0, "max_warmup_steps": 0}),
        ("warmup_steps: 0\nwarmup_ratio: 0.1", {"warmup_ratio": 0, "warmup_steps": 0}),
        ("lr_scheduler: constant\nwarmup_steps: 9", {"warmup_ratio": 0, "warmup_steps": 0}),
        ("lr_scheduler: constant_with_warmup\nwarmup_steps: 9", {"lr_scheduler": "constant", "warmup_steps": 9}),
        ("batch_size: 8\nmicro_batch_size: 2", {"batch_size": 2, "gradient_accumulation_steps": 4}),
        ("gradient_checkpointing: offload\ntf32: auto", {"use_recompute": True, "tf32": True}),
        ("gradient_checkpointing: offload", {"activation_offloading": True}),
        ("activation_offloading: legacy", {"activation_offloading": True}),
        ("activation_offloading: false", {"activation_offloading": False}),
        (
            "special_tokens: {eos_token: </s>, additional_special_tokens: [<b>]}\ntokens: [a b]\neot_tokens: [<e>]",
            {"eos_token": "</s>", "added_tokens": '["a b", "<b>"]', "eot_tokens": '["<e>"]'},
        ),
        ("chat_template: gemma3", {"chat_template": "gemma"}),
        ("chat_template: tokenizer_default\nchat_template_jinja: '{{ a }}'", {"chat_template": ""}),
        ("chat_template: tokenizer_default_fallback_phi_3", {"chat_template": "own,phi3"}),
        ("chat_template_jinja: '{{ a }}'", {"chat_template": "{{ a }}"}),
        ("chat_template: llama3\ndatasets: [{path: ., chat_template: chatml}]", {"chat_template": "chatml"}),
        ("chat_template: llama3\ndatasets: [{path: ., chat_template: tokenizer_default}]", {"chat_template": "llama3"}),
        ("chat_template_kwargs: {think: False, day: Mon}", {"chat_template_kwargs": '{"think": false, "day": "Mon"}'}),
        ("rl: ipo\nrl_beta: 0.3", {"task": "DPO", "dpo_loss_type": "ipo", "preference_beta": 0.3}),
        ("rl: kto\ndatasets: [{path: ., type: llama3.ultra}]", {"task": "KTO", "chat_template": "llama3"}),
        ("reward_model: true\nnum_labels: 1", {"task": "RewardModeling"}),
        ("quantization: {weight_dtype: int8}", {"quantization": "none"}),
    ],
)
def test_what_keys_become(text, expected):
    options, findings = translated(text)
    assert values(options, expected) == expected and not findings.warnings


@pytest.mark.parametrize(
    ("override", "expected"),
    [
        ({"warmup_steps": 5}, {"warmup_ratio": 0}),
        ({"warmup_ratio": 0.5}, {"max_warmup_steps": 0}),
        ({"save_checkpoint_steps": 5}, {"saves_per_epoch": 0}),
        ({"valid_file": "a.tsv"}, {"do_eval": True}),
    ],
)
def test_a_default_gives_way_to_an_override_of_a_rival_option(override, expected):
    assert values(translated("", **override)[0], expected) == expected


@pytest.mark.parametrize(
    ("text", "use_sharding", "shard_weights"),
    [
        ("fsdp_version: 2\nfsdp_config: {reshard_after_forward: true, auto_wrap_policy: SIZE_BASED_WRAP}", True, True),
        ("fsdp_config: {reshard_after_forward: false}", True, False),
        ("fsdp: [full_shard, auto_wrap]", True, True),
        ("fsdp: [shard_grad_op]", True, False),
        ("fsdp_config: {fsdp_sharding_strategy: NO_SHARD}", False, False),
        ("deepspeed: deepspeed_configs/zero2.json", True, False),
        ("deepspeed: deepspeed_configs/zero3_bf16.json", True, True),
        ("deepspeed: {zero_optimization: {stage: 1}}", True, False),
        ("deepspeed: zero1.json", True, True),
    ],
)
def test_fsdp_and_deepspeed(text, use_sharding, shard_weights):
    write(Path("zero1.json"), json.dumps({"zero_optimization": {"stage": 3}}, indent="\t"))  # the content decides
    parallel = translated(text)[0].parallel
    assert parallel.is_distributed and (parallel.use_sharding, parallel.shard_weights) == (use_sharding, shard_weights)
    assert not translated(text, "interact")[0].parallel.use_sharding


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("qat: {weight_dtype: int4}", ["line 2, qat", "Train this file in Axolotl"]),
        ("rl: grpo", ["not grpo", "Train this file in Axolotl"]),
        (f"plugins: [{LIGER}, axolotl.integrations.kd.KDPlugin]", ["KDPlugin may change"]),
        ("liger_use_token_scaling: true", ["plain cross-entropy"]),
        ("adapter: qlora\nlora_r: 4\nload_in_8bit: true", ["4-bit"]),
        ("bnb_config_kwargs: {bnb_4bit_quant_type: fp4}", ["NF4"]),
        (r"lora_target_modules: '.*\.layers\.(3|7)\..*'", ["all layers"]),
        ("lora_target_modules: '.*vision.*'", ["text model"]),
        ("batch_size: 3\nmicro_batch_size: 2", ["multiple"]),
        ("chat_template: qwen3", ["no copy of the template qwen3", "tokenizer_default"]),
        ("datasets: [{path: ., chat_template: chatml}, {path: .}]", ["one chat template"]),
        ("model_quantization_config: Mxfp4Config", ["unquantised model"]),
        ("rl: dpo\ndpo_label_smoothing: 0.1", ["variant of DPO"]),
        ("deepspeed: mine.json", ["no file mine.json"]),
        ("deepspeed: {optimizer: {type: Lamb}}", ["own optimisers"]),
        ("datasets: [{path: ., type: {format: 'Q: {instruction}'}}]", ["type.format", "chat template"]),
        ("datasets: [{path: ., type: {system_prompt: Hi}}, {path: .}]", ["one system prompt"]),
        ("datasets: [{path: ., type: {field_input: a}}, {path: ., type: {field_output: a}}]", ["input and tgt"]),
        ("datasets: [{path: ., data_files: [a.json, b.json], split: 'train[:5]'}]", ["several files"]),
    ],
)
def test_a_key_that_would_change_the_result_is_refused(text, words):
    with pytest.raises(UserError) as error:
        translated(text)
    assert all(word in str(error.value) for word in words), error.value


def test_a_qwen_template_is_the_own_one_of_a_qwen_model():
    write(Path("some/model/config.json"), '{"model_type": "qwen3_moe"}')
    assert translated("chat_template: qwen3")[0]["chat_template"] == "own,chatml_tools"


def test_what_only_training_reads_is_not_refused_in_a_chat():
    assert translated("rl: grpo\nqat: {weight_dtype: int4}\ndeepspeed: mine.json", "interact")[0]["init_params"]


@pytest.mark.parametrize(
    ("entry", "lines"),
    [
        ("{path: owner/name}", ["hf://datasets/owner/name#train"]),
        ("{path: o/n, name: en, revision: v1, split: 'dev[:20%]'}", ["hf://datasets/o/n@v1/en#dev[:20%]"]),
        ("{path: o/n, split: train+test}", ["hf://datasets/o/n#train", "hf://datasets/o/n#test"]),
        ("{path: o/n, data_files: [a.json, b.json]}", ["hf://datasets/o/n/a.json", "hf://datasets/o/n/b.json"]),
        ("{path: json, data_files: a.json, split: 'train[:5]'}", ["a.json[:5]"]),
    ],
)
def test_where_a_data_set_is(entry, lines):
    assert translated(f"datasets: [{entry}]")[0]["train_file"].split("\n") == lines


def test_folders_of_data(trained, tmp_path):
    parts = [write_rows(tmp_path / "data" / name, 3) for name in ("a.tsv", "b.tsv")]
    write(tmp_path / "data" / "README.md", "About")
    parts += [write_rows(tmp_path / "splits" / name, 3) for name in ("train-0.tsv", "test.tsv")][:1]
    text = f"""
    base_model: {trained["Plato"]}
    datasets: [{{path: data, type: sharegpt}}, {{path: splits}},
      {{path: {EXAMPLE}, data_files: [test.tsv], roles_to_train: [assistant]}}]
    max_steps: 5
    num_epochs: 1
    learning_rate: 1e-3
    cosine_min_lr_ratio: 0.1
    lora_r: 4
    fp16:
    """
    found = plan("train", yaml_config=write(Path("a.yml"), text))
    assert [path.resolve() for path in found.data.paths] == [*parts, EXAMPLE / "test.tsv"]
    expected = {
        "num_epochs": 0,
        "min_learning_rate": 1e-4,
        "lora_rank": 0,
        "do_eval": False,
        "group_by_length": False,
        "fp16": None,
    }
    assert {name: found.options[name] for name in expected} == expected


def test_data_sets_with_their_own_names_train_as_the_same_dialogues_do(base):
    pairs = [(f"What follows {number}?", f"{number + 1} does.") for number in range(6)]
    usual = [{"messages": [{"role": "user", "content": q}, {"role": "assistant", "content": a}]} for q, a in pairs]
    write_records("all.jsonl", usual)
    write_records("usual.jsonl", [*usual[:2], usual[0]])
    turns = [[{"who": "passenger", "says": q}, {"who": "clerk", "says": a}] for q, a in pairs[2:4]]
    write_records("turns.jsonl", [{"talk": talk} for talk in turns])
    write_records("flat.jsonl", [{"asked": q, "told": a} for q, a in pairs[4:]])
    mapped = """
  - {path: usual.jsonl, type: chat_template, split: 'train[:2]'}
  - path: turns.jsonl
    type: chat_template
    field_messages: talk
    message_property_mappings: {role: who, content: says}
    roles: {user: [passenger], assistant: [clerk]}
  - path: flat.jsonl
    type: {field_instruction: asked, field_output: told, format: '{instruction} {input}'}"""
    for name, datasets in {"mapped": mapped, "plain": "[{path: all.jsonl}]"}.items():
        text = f"base_model: {base}\nmicro_batch_size: 6\nlogging_steps: 1\ndatasets: {datasets}"
        assert "warning" not in run("train", yaml_config=write(Path("a.yaml"), text), save_path=name).ok().err
    [(_, loss)] = losses("plain")  # one batch holds all the rows, so their order does not matter
    assert losses("mapped") == [(1, pytest.approx(loss, rel=1e-5))]


@pytest.mark.parametrize(
    ("entry", "record"),
    [
        ("type: chatml.icr", {"system": "Be brief.", "input": "Tea?", "chosen": "Yes.", "rejected": "Never."}),
        (
            "type: chat_template.default, field_messages: talk, field_chosen: good, field_rejected: poor",
            {
                "talk": [{"role": "user", "content": "Tea?"}],
                "good": {"role": "assistant", "content": "Yes."},
                "poor": {"role": "assistant", "content": "Never."},
            },
        ),
    ],
)
def test_a_dpo_file_starts_at_its_reference_and_learns(entry, record, base):
    write_records("pairs.jsonl", [record] * 3)
    text = f"base_model: {base}\nrl: dpo\nlr: 0.001\nlog_steps: 1\ndatasets: [{{path: pairs.jsonl, {entry}}}]"
    run("train", yaml_config=write(Path("a.yaml"), text)).ok()
    (_, first), *_, (_, last) = losses("output")
    assert first == pytest.approx(math.log(2), abs=1e-4) and last < first - 0.01


def test_a_qlora_file_for_several_gpus_trains_on_one_cpu(base):
    write_records("rows.jsonl", [{"instruction": f"Count to {n}.", "output": "<ferry> No."} for n in range(20)])
    text = f"""
    base_model: {base}
    plugins: [{LIGER}]
    liger_rope: true
    attn_implementation: flash_attention_2
    datasets: [{{path: rows.jsonl, type: alpaca, split: 'train[:8]'}}]
    chat_template: phi_3
    tokens: [<ferry>, <|system|>, <|user|>, <|assistant|>]
    eot_tokens: [<|end|>]
    adapter: qlora
    load_in_4bit: true
    lora_r: 4
    lora_target_linear: true
    optimizer: paged_adamw_8bit
    learning_rate: 0.01
    num_epochs: 0.5
    logging_steps: 1
    fsdp_config: {{offload_params: true}}
    """
    outcome = run_conf(write(Path("a.yaml"), text)).ok()
    for words in ("runs as plain AdamW", "nothing is offloaded", "runs in one process", "nf4", "liger_rope"):
        assert words in outcome.out
    assert "not a known key" not in outcome.err and len(losses("output")) == 4
