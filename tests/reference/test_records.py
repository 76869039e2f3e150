"""Our records against those that Knover makes of the same rows."""

import dataclasses
import json
import tempfile
from pathlib import Path

import pytest

from knover.common.errors import Findings
from knover.config.resolve import resolve
from knover.data.builders.base import LAST_TURN_CUT
from knover.data.builders.choice import make_builder
from knover.data.dialogue import RowError
from knover.data.formats.base import Reading
from knover.data.formats.detection import open_format
from knover.data.tokenizers.base import load_tokenizer
from knover.planning.sources import read_sources
from tests.support import REFERENCE, needs_reference, run, write

pytestmark = needs_reference
EXPECTED = json.loads((REFERENCE / "records.json").read_text()) if REFERENCE.is_dir() else {"cases": []}
CASES = {case["name"]: case for case in EXPECTED["cases"]}
TOO_LONG = ("src_one_over", "last_turn_too_long", "truncate_first_turn_last_too_long")
KNOVERS_FAULTS = ("knowledge_roles_truncate_right", "tokenized_empty_tgt")


@pytest.fixture(autouse=True)
def _in_the_reference(monkeypatch):
    monkeypatch.chdir(REFERENCE)


def build(case):
    findings = Findings()
    words = f"{EXPECTED['common_flags']} {case['flags']}".split()
    options = resolve("infer", read_sources("infer", words, {}, findings), findings)
    findings.raise_problems()
    tokenizer = load_tokenizer(options.tokenizer)
    builder = make_builder(tokenizer, options.records)
    name = "tsv" if options.batches.data_format == "raw" else options.batches.data_format
    with tempfile.TemporaryDirectory() as folder:
        header = write(Path(folder, "header.tsv"), "\t".join(case["row"]) + "\n")
        record = builder.build(open_format(header, Reading(name, use_role=options.records.use_role)).parse(case["row"]))
    if case["mode"] == "generate":
        record = record.with_reply(record.reply_ids[:-1])
    fields = {name: value for name, value in dataclasses.asdict(record).items() if value not in (None, ())}
    fields["tgt_start_idx"] = fields.pop("reply_start")
    return fields, builder


@pytest.mark.parametrize(
    "name", [name for name, case in CASES.items() if "record" in case and name not in KNOVERS_FAULTS]
)
def test_the_same_record(name):
    assert build(CASES[name])[0] == CASES[name]["record"]


@pytest.mark.parametrize("name", TOO_LONG)
def test_a_last_turn_that_knover_drops_is_cut_from_the_left_and_counted(name):
    case = CASES[name]
    record, builder = build(case)
    budget = builder.options.max_src_len
    last_turn = builder.tokenizer.encode(case["row"]["src"].split("[SEP]")[-1])
    assert record["token_ids"][: record["tgt_start_idx"]] == [1, *last_turn[-(budget - 2) :], 2]
    assert builder.tally == {LAST_TURN_CUT: 1}


def test_roles_on_only_some_turns_are_refused():
    with pytest.raises(RowError, match="every turn"):
        build(CASES["roles_partial"])


def test_knowledge_cut_on_the_right_has_one_role_for_each_token():
    case = CASES["knowledge_roles_truncate_right"]
    roles = case["record"]["role_ids"]
    assert build(case)[0] == case["record"] | {"role_ids": roles[:21] + roles[22:]}


def test_a_missing_tokenized_tgt_is_no_prefix():
    case = CASES["tokenized_empty_tgt"]
    expected = {name: value[:-1] if isinstance(value, list) else value for name, value in case["record"].items()}
    assert build(case)[0] == expected


def test_every_case_is_covered():
    assert {name for name, case in CASES.items() if "error" in case} == {*TOO_LONG, "roles_partial"}


@pytest.mark.parametrize(
    ("tool", "expected"), [("pre_tokenize", "train.tokenized.tsv"), ("pre_numericalize", "train.numerical.tsv")]
)
def test_the_tools_write_knovers_files(tool, expected, tmp_path):
    run(tool, *EXPECTED["common_flags"].split(), input_file="example/train.tsv", output_file=tmp_path / "out").ok()
    assert (tmp_path / "out").read_text().splitlines() == (REFERENCE / "example" / expected).read_text().splitlines()
