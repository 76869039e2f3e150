"""YAML files in the three dialects."""

import itertools
import json
import re
import sys
from pathlib import Path

import pytest

from knover.common.errors import Findings, UserError
from knover.compat.axolotl import keys as axolotl_keys
from knover.compat.mindformers import keys as mindformers_keys
from knover.config.model_config import KEYS
from knover.config.options import SPECS_BY_ANY_NAME
from knover.planning.sources import read_sources
from tests.support import (
    EXAMPLE,
    REFERENCE,
    ROOT,
    TOKENIZER,
    losses,
    needs_reference,
    output_rows,
    plan,
    run,
    run_conf,
    shell,
    write,
    write_conf,
    write_rows,
)

SPECS = REFERENCE.parent / "specs"
EXAMPLES = ROOT / "package" / "yaml"
MINDFORMERS = (EXAMPLES / "mindformers.yaml").read_text()
TYPE = r"(?:bool|int|float|str|string|list|dict|-)(?:[ /(][\w /()]*)?"


def documented_keys():
    text = (SPECS / "mindformers-config.txt").read_text()
    keys = re.findall(rf"^([a-z][\w.]+) \|\n(?:.* \|\n)?{TYPE} \|$", text, re.MULTILINE)
    keys += re.findall(r"^((?:recompute|swap)_config\.\w+)$", text, re.MULTILINE)
    callbacks = text.split("\nMFLossMonitor\nThis")[1].split("\nCheckpointMonitor\nThis")
    for kind, section in zip(("MFLossMonitor", "CheckpointMonitor"), callbacks, strict=True):
        keys += [f"callbacks[].{kind}.{key}" for key in re.findall(rf"(\w+)\n{TYPE}\nOptional$", section, re.MULTILINE)]
    return set(keys) - {"int", "str", "bool", "float", "string", "list"}


@needs_reference
def test_every_key_of_the_two_documents_has_a_rule():
    keys = documented_keys()
    assert len(keys) > 240 and {"seed", "mstx", "swap_config.swap", "callbacks[].CheckpointMonitor.prefix"} <= keys
    sections = {name.partition(".")[0] for name in mindformers_keys.KEY_RULES}
    assert keys - set(mindformers_keys.KEY_RULES) == {"eval_dataset", "eval_dataset_task"} < sections
    keys = set(re.findall(r"^(\w+):", (SPECS / "axolotl-data-precision.txt").read_text(), re.MULTILINE))
    assert len(keys) == 5 and all(axolotl_keys.KEY_RULES[key].kind == "honoured" for key in keys)


def test_rules_name_real_options_and_the_reference_is_current():
    for rule in (*mindformers_keys.KEY_RULES.values(), *axolotl_keys.KEY_RULES.values()):
        assert set(rule.options) <= set(KEYS if rule.sets_model_config else SPECS_BY_ANY_NAME)
    page = shell(sys.executable, "-m", "tools.yaml_reference", cwd=ROOT).ok().out
    assert (ROOT / "docs" / "yaml-keys.md").read_text() == page, (
        "Run: python -m tools.yaml_reference > docs/yaml-keys.md"
    )


def trains_and_infers_as(example, training, decoding, **overrides):
    rows = write_rows(Path("rows.tsv"), 3, "test.tsv")
    assert (
        "warning" not in run_conf(EXAMPLES / example, save_path="yaml", log_steps=1, max_steps=4, **overrides).ok().err
    )
    run("train", **training | overrides, save_path="conf", log_steps=1, max_steps=4).ok()
    assert len(losses("yaml")) == 4
    assert (losses("yaml"), losses("yaml", "valid")) == (losses("conf"), losses("conf", "valid"))
    run_conf(
        EXAMPLES / example,
        run_mode="predict",
        init_params="yaml/latest",
        infer_file=rows,
        save_path="yaml",
        **decoding[0],
    ).ok()
    run("infer", init_params="conf/latest", infer_file=rows, save_path="conf", **decoding[0] | decoding[1]).ok()
    assert output_rows("yaml") == output_rows("conf") and len(output_rows("yaml")) == 3


def test_our_own_example():
    shape = json.loads((ROOT / "package" / "demo" / "small.json").read_text())
    shape |= {"num_experts": 4, "expert_hidden_size": 128, "expert_aux_loss_coef": 0.01}
    options = {"model": "UnifiedTransformer", **TOKENIZER, "config_path": write(Path("a.json"), json.dumps(shape))}
    options |= {"train_file": EXAMPLE / "train.tsv", "valid_file": EXAMPLE / "valid.tsv", "max_src_len": 32}
    options |= {"max_tgt_len": 48, "lr": 0.002, "lr_scheduler": "cosine", "warmup_ratio": 0.1, "max_grad_norm": 1}
    trains_and_infers_as("knover.yaml", options, ({"max_dec_len": 8}, {}))
    run_conf("yaml/resolved_train.conf", save_path="again").ok()
    assert losses("again") == losses("yaml")


def test_the_mindformers_example():
    llama = {"model_type": "llama", "hidden_size": 96, "num_hidden_layers": 2, "num_attention_heads": 4}
    llama |= {"num_key_value_heads": 2, "vocab_size": 1001, "max_position_embeddings": 128, "intermediate_size": 256}
    shape = write(Path("a.json"), json.dumps(llama | {"rms_norm_eps": 1e-5}))
    options = {"model": "UnifiedTransformer", **TOKENIZER, "config_path": shape, "seed": 7, "group_by_length": False}
    options |= {"train_file": EXAMPLE / "train.tsv", "valid_file": EXAMPLE / "valid.tsv", "max_src_len": 64}
    options |= {"max_tgt_len": 64, "lr": 0.002, "lr_scheduler": "cosine", "warmup_ratio": 0.1, "max_grad_norm": 1}
    options |= {"beta2": 0.95, "adam_epsilon": 1e-6, "weight_decay": 0.01}
    decoding = {"decoding_strategy": "topk_topp_sampling", "topk": 5, "topp": 0.9, "max_dec_len": 32}
    trains_and_infers_as("mindformers.yaml", options, ({}, decoding))


def test_the_axolotl_example(tmp_path):
    base = pytest.importorskip("tests.pretrained.oracle").save_tiny(tmp_path / "base", "llama")
    options = {"train_file": EXAMPLE / "chats.jsonl", "val_set_size": 0.1, "lora_rank": 8, "lora_dropout": 0.05}
    options |= {"lora_target_modules": "query,value", "batch_size": 1, "gradient_accumulation_steps": 2, "seed": 42}
    options |= {"lr": 5e-4, "lr_scheduler": "cosine", "warmup_ratio": 0.1, "max_grad_norm": 1, "group_by_length": False}
    budgets = {"max_src_len": 128, "max_tgt_len": 128, "max_knowledge_len": 0}
    trains_and_infers_as("axolotl.yaml", options, ({"max_dec_len": 8, **budgets}, {}), init_params=base, **budgets)


def mindformers_plan(changes, job="train", **options):
    """The example, with dotted keys that replace its own."""
    text = MINDFORMERS
    for key in changes:
        text = re.sub(rf"(?m)^ *{key.rpartition('.')[2]}:.*\n", "", text)
    text += "".join(f"{key}: {value}\n" for key, value in changes.items())
    return plan(job, yaml_config=write(Path("a.yaml"), text), **options)


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, {"batch_size": 16, "num_epochs": 2, "recompute_attention": True, "bf16": "auto", "nproc_per_node": 0}),
        ({}, {"amp_loss_scaling": 1, "use_dynamic_loss_scaling": False, "save_steps": 50, "log_steps": 10}),
        (
            {"lr_scale": "on", "lr_scale_factor": 64, "train_dataset.repeat": 3},
            {"learning_rate": 5e-4, "num_epochs": 6},
        ),
        ({"recompute_config.recompute": [1]}, {"use_recompute": True, "recompute_layers": 1}),
        ({"runner_wrapper.use_clip_grad": "no", "do_eval": False}, {"max_grad_norm": 0, "do_eval": False}),
        (
            {"train_dataset.data_loader.shuffle": False, "resume_training": True},
            {"sort_pool_size": 0, "resume_training": True},
        ),
        (
            {"use_parallel": True, "parallel_config.model_parallel": 2, "parallel.enable_parallel_optimizer": True},
            {"nproc_per_node": 16, "mp_degree": 2, "sharding_degree": 8, "dp_degree": 1},
        ),
        (
            {
                "monitor_config.target": ["a", "b"],
                "monitor_config.local_norm_format": ["log"],
                "metric.type": "PerplexityMetric",
            },
            {"monitor_target": "a|b", "local_norm_format": "log", "eval_metric": "-ppl"},
        ),
        ({"lr": 0.5}, {"learning_rate": 0.5}),
        ({"lr_schedule.warmup_lr_init": "0."}, {"batch_size": 16}),
        ({"lr_schedule.warmup_lr_init": "1e-4"}, {"warmup_lr_init": 1e-4}),
    ],
)
def test_what_mindformers_keys_become(changes, expected):
    options = mindformers_plan(changes).options
    assert {name: options[name] for name in expected} == expected


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("", {"random_seed": 1, "max_grad_norm": 1, "lr_scheduler": "cosine", "learning_rate": 5e-5, "log_steps": 1}),
        ("runner_wrapper: {type: MFTrainOneStepCell}", {"max_grad_norm": 0}),
        ("lr_schedule: {learning_rate: 0.512}\nlr_scale: true", {"learning_rate": 0.002}),
    ],
)
def test_mindformers_defaults(text, expected, trained):
    yaml_config = write(Path("a.yaml"), f"load_checkpoint: {trained['Plato']}\n{text}")
    options = plan("train", yaml_config=yaml_config, train_file=EXAMPLE / "test.tsv").options
    assert {name: options[name] for name in expected} == expected


def test_experts_in_both_model_configs():
    legacy = {"expert_num": 4, "num_experts_chosen": 1, "capacity_factor": 1.5, "aux_loss_factor": [0.05]}
    shape = mindformers_plan({f"moe_config.{key}": value for key, value in legacy.items()}).architecture
    assert (shape.num_experts, shape.num_dense_layers, shape.expert_aux_loss_coef) == (4, 1, 0.05)
    mcore = """
    model:
      model_config: {model_type: qwen2, hidden_size: 16, num_layers: 2, num_attention_heads: 2, vocab_size: 1001,
        num_moe_experts: 8, moe_router_num_groups: 4, moe_router_group_topk: 1, hidden_act: swiglu, kv_channels: 4}
    """
    shape = plan(
        "evaluate", yaml_config=write(Path("m.yaml"), mcore), eval_file=EXAMPLE / "test.tsv", **TOKENIZER
    ).architecture
    assert (shape.num_expert_groups, shape.router_pre_softmax, shape.value_size, shape.qkv_bias) == (4, False, 4, True)


def new_shape(keys, above=""):
    text = f"{above}\nmodel:\n  model_config: {{hidden_size: 16, num_attention_heads: 2, vocab_size: 1001, {keys}}}"
    yaml_config = write(Path("m.yaml"), text)
    return plan("evaluate", yaml_config=yaml_config, eval_file=EXAMPLE / "test.tsv", **TOKENIZER).architecture


def test_a_mixtral_has_eight_experts_unless_it_says_otherwise():
    shape = new_shape("num_layers: 2, model_type: mixtral, num_experts_per_tok: 4, moe_intermediate_size: 8")
    assert (shape.num_experts, shape.num_experts_per_token, shape.expert_hidden_size) == (8, 4, 8)
    assert new_shape("num_layers: 2, model_type: mixtral", "moe_config.expert_num: 1").num_experts == 0


def test_the_order_of_architecture_keys_decides_nothing():
    assert new_shape("num_layers: 2", "architecture: {num_hidden_layers: 3}").num_hidden_layers == 3
    with pytest.raises(UserError, match=r"num_hidden_layers: it is one key with .*num_layers"):
        new_shape("num_layers: 2, num_hidden_layers: 4")


def test_a_fine_tuning_with_nothing_to_resume_starts_from_its_pretrained_weights(trained):
    text = f"""
    pretrained_model_dir: {trained["Plato"]}
    output_dir: out
    load_checkpoint: out
    resume_training: true
    optimizer: {{type: Muon}}
    """
    found = plan("train", yaml_config=write(Path("a.yaml"), text), train_file=EXAMPLE / "test.tsv", do_eval=False)
    assert found.start.checkpoint.path.resolve() == trained["Plato"].resolve()
    assert (found.options["resume_training"], found.options["optimizer"]) == (True, "Muon")


@pytest.mark.parametrize(
    ("line", "words"),
    [
        (f"test_datasets: [{{path: {EXAMPLE / 'test.tsv'}, split: 'test[:10%'}}]", "line 2, datasets[].split"),
        ("peft_layers_to_transform: [0]", "line 2, peft_layers_to_transform: refused"),
        ("sequence_len: 16384", "line 2, sequence_len"),
        ("architecture: {num_hidden_layers: 7}", "line 2, architecture.num_hidden_layers"),
    ],
)
def test_an_evaluation_names_the_line_that_it_cannot_follow(line, words, trained):
    yaml_config = write(Path("a.yaml"), f"base_model: {trained['Plato']}\n{line}")
    run("evaluate", yaml_config=yaml_config, eval_file=EXAMPLE / "test.tsv").refused(words)


def test_a_server_takes_the_size_of_its_prefix_cache_from_the_model_config(trained):
    blocks = "model:\n  model_config:\n    use_past: True\n    block_size: 32\n    num_blocks: 7\n"
    path = write(Path("serve.yaml"), f"load_checkpoint: {trained['UnifiedTransformer']}\n{blocks}")
    options = plan("run_server", yaml_config=path).options
    assert (options["block_size"], options["num_blocks"]) == (32, 7)


def test_a_file_with_weights_predicts_whatever_its_training_sections_ask(trained):
    text = f"""
    run_mode: predict
    load_checkpoint: {trained["UnifiedTransformer"]}
    train_dataset: {{data_loader: {{type: MindDataset, dataset_dir: ""}}}}
    optimizer: {{type: Lamb}}
    parallel_config: {{pipeline_stage: 4}}
    moe_config: {{expert_num: 1, num_experts_chosen: 1}}
    processor: {{tokenizer: {{vocab_file: /path/to/tokenizer.model}}}}
    generation_config: {{max_new_tokens: 5, do_sample: off}}
    """
    out = run_conf(write(Path("a.yaml"), text), infer_file=EXAMPLE / "test.tsv", dry_run=True).ok().out
    assert all(words in out for words in ("dry run of infer", "  max_dec_len=5 ", "  topk=1 "))


@pytest.mark.parametrize(("pattern", "modules"), [(".*attention.wq|.*wv", "query,value"), (".*linear_fc1", "gate,up")])
def test_lora_targets(pattern, modules):
    text = f"load_checkpoint: a\nmodel.model_config.pet_config: {{lora_rank: 2, target_modules: '{pattern}'}}"
    assert (
        read_sources("train", ["--yaml_config", str(write(Path("a.yaml"), text))], {}, Findings()).last(
            "lora_target_modules"
        )
        == modules
    )


def test_precedence_origins_and_the_dry_run(training, tmp_path):
    keys = training | {"lr": "1e-5", "beta1": 0.1, "beta2": 0.1, "weight_decay": 0.1, "log_dir": "log"}
    yaml = write(Path("my run.yaml"), "".join(f"{name}: {value}\n" for name, value in keys.items()))
    conf = write(
        Path("a.conf"), f"yaml_config='{yaml}'\nbeta1=0.2\nbeta2=0.2\nweight_decay=0.2\ntrain_args='--beta2 0.3'\n"
    )
    before = set(tmp_path.iterdir())
    out = run_conf(conf, dry_run=True, weight_decay=0.4).ok().out
    for line in (
        r"learning_rate=1e-05 +my run.yaml, line 9, lr",
        r"beta1=0.2 +\S*a.conf",
        r"beta2=0.3 +train_args",
        r"weight_decay=0.4 +the command line",
        r"ema_decay=0.0 +default",
        r"num_epochs=0 +worked out.*",
        r"memory on each rank .*MB.*",
    ):
        assert re.search(rf"^  {line}$", out, re.MULTILINE), line
    assert set(tmp_path.iterdir()) == before
    count = re.search(r"^  parameters +([\d,]+)$", out, re.MULTILINE)[1]
    assert f"{count} parameters" in run_conf(conf).ok().out
    conf = write_conf(tmp_path / "b.conf", "interact", init_params="out/latest")
    assert re.search("max_src_len=128 +the checkpoint", run_conf(conf, dry_run=True).ok().out)


def test_keys_that_do_nothing_are_named_once():
    text = MINDFORMERS.replace("sink_mode", "sink_mod") + "shuffle: 1\n"
    outcome = run("train", yaml_config=write(Path("a.yaml"), text), dry_run=True).ok()
    assert (
        "line 19: 'runner_config.sink_mod' is not a known key, and has no effect. Did you mean runner_config.sink_mode?"
        in outcome.err
    )
    assert "train_dataset.data_loader.shuffle?" in outcome.err
    assert outcome.out.count("context.mode, context.device_target do not apply") == 1
    assert "train_dataset.batch_size does not apply: runner_config.batch_size wins" in outcome.out


LAUGHS = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(9))


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (
            MINDFORMERS.replace("pipeline_stage: 1", "pipeline_stage: 2").replace("parallel: False", "parallel: True")
            + "model.model_config.offset: [[0, 1], [0, -1]]",
            ["model.model_config.offset", "for each stage"],
        ),
        (MINDFORMERS + "swap_config: {swap: True, layer_swap: [{backward_prefetch: 2}]}", ["layer_swap", "layers:"]),
        (MINDFORMERS + "model.model_config.rope_scaling: {type: yarn}", ["rope_scaling", "max_position_embeddings"]),
        (MINDFORMERS.replace("CosineWith", "PolynomialWith"), ["lr_schedule.type", "LinearWithWarmUpLR"]),
        (MINDFORMERS.replace("2e-3", "fast"), ["line 34, lr_schedule.learning_rate", "a number"]),
        (MINDFORMERS.replace("hidden_size: 96", "hidden_size: [96]"), ["model.model_config.hidden_size", "list"]),
        (MINDFORMERS.replace("Llama", "Glm"), ["model.arch.type", "families"]),
        (MINDFORMERS.replace("SFTDataLoader", "MindDataset"), ["data_loader.type", "refused"]),
        (MINDFORMERS.replace("''", "a.ckpt"), ["load_checkpoint", "Hugging Face"]),
        (
            "base_model: a\nadapter: ia3\ngptq: true\noptimizer: lion_8bit",
            ["line 2", "line 3", "line 4"],
        ),
        ("datasets:\n  - path: no/such.jsonl\n    type: completion", ["line 2", "local file", "line 3", "alpaca"]),
        (
            MINDFORMERS + "model.model_config.pet_config: {pet_type: lora, target_modules: '.*wq|.*lm_head'}",
            ["lora_rank", "lm_head"],
        ),
        (
            MINDFORMERS.replace("Llama", "Qwen2Moe") + "model.model_config.rope_scaling: {factor: 2}",
            ["families", "rope_scaling"],
        ),
        (
            "datasets: [{path: ., split: 'train[:10%', message_field_training_detail: a}]",
            ["slice", "message_field_training"],
        ),
        ("lr: 1\nlearning_rate: 2", ["line 2", "one option"]),
        ("lr: 1\nlr: 2", ["line 2", "line 1"]),
        ("a:\n\tb: 1", ["line 2", "spaces"]),
        ("lr: !!python/object/apply:os.system [touch hacked]", ["line 1", "tag"]),
        ("a: &a [*a]", ["limit"]),
        (LAUGHS, ["limit"]),
        ("a: " + "[" * 100_000, ["limit"]),
        ("#" * 300_000, ["limit"]),
        ("a: 1\nlr:\xa01\nb: 2", ["line 2", "no-break"]),
        ("- a", ["key: value"]),
        ("", ["key: value"]),
        ("lr: 1\n---\nlr: 2", ["one YAML document"]),
        ("lr: \x07", ["line 1", "U+0007"]),
    ],
    ids=itertools.count(),
)
def test_a_wrong_file(text, words):
    run("train", yaml_config=write(Path("a.yaml"), text)).refused("a.yaml", *words)
    assert [path.name for path in Path().iterdir()] == ["a.yaml"]


def test_a_file_as_people_save_it_with_merges():
    text = MINDFORMERS.replace("eval_dataset:\n", "eval_dataset:\n  <<: *train\n") + "---\n"
    saved = write(Path("a.yaml"), text.replace("\n", "\r\n").encode("utf-16"))
    found, clean = (plan("train", yaml_config=path) for path in (saved, EXAMPLES / "mindformers.yaml"))
    assert found.architecture == clean.architecture
    assert (found.options.files, found.options.batches) == (clean.options.files, clean.options.batches)
