import json
import shutil
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from knover.config.decoding_options import DecodingOptions, RankingOptions
from knover.data.tokenizers.base import without_chinese_spaces
from knover.decoding import session
from knover.decoding.log_probs import HostLogProbs
from knover.decoding.prompts import PromptEncoder
from knover.decoding.ranking import RepetitionFilter
from knover.decoding.search import Sampling, nucleus, top_mass
from tests.support import EXAMPLE, TOKENIZER, evaluation, output_rows, run, write, write_architecture, write_rows

STRATEGIES = {
    "top-k": {"num_samples": 4},
    "top-p": {"decoding_strategy": "topp_sampling", "num_samples": 4, "ngram_blocking": 2},
    "beam": {"decoding_strategy": "beam_search", "beam_size": 3},
}


@pytest.fixture
def infer(trained, tmp_path):
    rows = write_rows(tmp_path / "rows.tsv", 7)

    def candidates(model="UnifiedTransformer", **options):
        defaults = {"init_params": trained[model], "infer_file": rows, "max_dec_len": 20}
        run("infer", **defaults | options, output_name="candidates").ok()
        return [json.loads(row[0]) for row in output_rows("output")]

    return candidates


def tokens(rows):
    return [sorted(candidate["response_token_ids"] for candidate in row) for row in rows]


@pytest.mark.parametrize("model", ["UnifiedTransformer", "Plato"])
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_replies_do_not_depend_on_batching(model, strategy, infer):
    alone = infer(model, batch_size=1, **STRATEGIES[strategy])
    assert {len(row) for row in alone} == {(3 if strategy == "beam" else 4) * (3 if model == "Plato" else 1)}
    for batching in ({"batch_size": 5}, {"batch_size": 300, "in_tokens": True}, {"mem_efficient": True}):
        assert tokens(infer(model, **batching, **STRATEGIES[strategy])) == tokens(alone)


def test_samples_follow_the_seed_and_the_row(infer, tmp_path):
    same_rows = write(tmp_path / "same.tsv", "src\nHi!\nHi!\n")
    first, second = tokens(infer(infer_file=same_rows, num_samples=5))
    assert first != second
    assert len({tuple(sample) for sample in first}) > 1
    assert tokens(infer(infer_file=same_rows, num_samples=5, generate_seed=12))[0] != first


def test_a_context_is_encoded_once_and_finished_rows_leave(infer, monkeypatch):
    encoded, advanced = [], []
    encode, advance = PromptEncoder._encode, session.Session.advance_in_steps
    monkeypatch.setattr(PromptEncoder, "_encode", lambda s, p: encoded.append(len(p)) or encode(s, p))
    monkeypatch.setattr(
        session.Session, "advance_in_steps", lambda s, p, *rest: advanced.append(len(p)) or advance(s, p, *rest)
    )
    lengths = [len(sample) for row in tokens(infer(num_samples=6, prompt_lookup=False)) for sample in row]
    assert sum(encoded) == 7
    assert len(set(lengths)) > 3
    assert sum(advanced) == sum(lengths) - len(lengths)


def test_the_reference_reply_is_not_fed(infer, tmp_path):
    with_tgt = write(tmp_path / "a.tsv", "src\ttgt\nHi!\tHello there\n")
    plain = infer(infer_file=write(tmp_path / "b.tsv", "src\nHi!\n"))
    assert infer(infer_file=with_tgt) == plain
    assert infer(infer_file=with_tgt, tgt_as_prefix=True) != plain


def test_every_row_gets_a_line_and_cuts_are_counted(trained, tmp_path):
    rows = write(tmp_path / "rows.tsv", "src\tid\n" + "very " * 900 + "long\t1\n\t2\n[SEP]\t3\n")
    outcome = run(
        "infer", init_params=trained["UnifiedTransformer"], infer_file=rows, output_name="data_id,response"
    ).ok()
    assert [row[0] for row in output_rows("output")] == ["0", "1", "2"]
    assert "1 had the last turn cut" in outcome.out


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_decoding_stops_at_the_end_of_the_position_table(strategy, infer, tmp_path):
    rows = write(tmp_path / "long.tsv", "src\n" + "very " * 900 + "\n")
    options = {"max_src_len": 290, "max_tgt_len": 10, "min_dec_len": 50, "max_dec_len": 64}
    (row,) = infer(infer_file=rows, **options, **STRATEGIES[strategy])
    assert {(len(candidate["response_token_ids"]), candidate["demoted"]) for candidate in row} == {(10, "unfinished")}


def test_an_empty_reply_is_an_empty_cell(infer, trained):
    rows = infer(min_dec_len=0, topk=1001, num_samples=60, max_dec_len=1, nsp_init_params=trained["NSPModel"])
    assert any(candidate["response"] == "" and "demoted" not in candidate for row in rows for candidate in row)


def test_ids_that_the_tokenizer_lacks_are_never_generated(training, infer, tmp_path):
    run(
        "train", **training | {"config_path": write_architecture(tmp_path / "wide.json", vocab_size=4000), "lr": 0}
    ).ok()
    rows = infer(init_params=training["save_path"] / "latest", decoding_strategy="topp_sampling", topp=1, num_samples=9)
    drawn = [token for row in tokens(rows) for sample in row for token in sample]
    assert min(drawn) > 0
    assert 950 < max(drawn) < 1000


def test_blocked_ngrams_do_not_occur(infer):
    def repeats(**options):
        samples = [sample for row in tokens(infer(topk=2, num_samples=4, min_dec_len=15, **options)) for sample in row]
        return sum(len(pairs := list(pairwise(sample))) - len(set(pairs)) for sample in samples)

    assert repeats() > 0
    assert repeats(ngram_blocking=2) == 0


def test_a_reranker_has_its_own_config_and_tokenizer(training, infer, tmp_path):
    pieces = [line.split("\t")[0] for line in TOKENIZER["vocab_path"].read_text().splitlines()[:1001]]
    own = {
        "model": "NSPModel",
        "vocab_path": write(tmp_path / "reversed.txt", "\n".join(reversed(pieces))),
        "config_path": write_architecture(tmp_path / "other.json", hidden_size=24, num_hidden_layers=1),
        "do_lower_case": True,
    }
    run("train", **training | own).ok()
    reranker = training["save_path"] / "latest"
    rows = infer(nsp_init_params=reranker, ranking_score="nsp_score", num_samples=3)
    contexts = [line.split("\t")[0] for line in (tmp_path / "rows.tsv").read_text().splitlines()[1:]]
    pairs = "".join(
        f"{context}\t{item['response']}\n" for context, row in zip(contexts, rows, strict=True) for item in row
    )
    run("infer", init_params=reranker, infer_file=write(tmp_path / "pairs.tsv", "src\ttgt\n" + pairs)).ok()
    candidates = [candidate for row in rows for candidate in row]
    assert [item["nsp_score"] for item in candidates] == pytest.approx(
        [float(r[0]) for r in output_rows("output")], rel=1e-4
    )
    assert all(item["score"] == item["nsp_score"] - 1000 * ("demoted" in item) for item in candidates)


def test_the_reranker_sees_knowledge_and_roles(training, infer, tmp_path):
    grounding = {"max_knowledge_len": 16, "use_role": True}
    for model in ("UnifiedTransformer", "NSPModel"):
        run("train", **training | grounding | {"model": model, "save_path": tmp_path / model}).ok()
    rows = write(tmp_path / "k.tsv", "src\tknowledge\nHi!\x011\tI cook.\nHi!\x011\tIt rains.\nHi!\x013\tI cook.\n")
    models = {"init_params": "UnifiedTransformer/latest", "nsp_init_params": "NSPModel/latest"}
    found = infer(
        infer_file=rows, **models, decoding_strategy="beam_search", beam_size=1001, max_dec_len=1, min_dec_len=0
    )
    assert len({item["nsp_score"] for row in found for item in row if item["response_token_ids"] == [2]}) == 3


def test_a_failed_job_leaves_the_last_output(trained, tmp_path):
    shutil.copy(EXAMPLE / "test.tsv", "rows.tsv")
    options = {"init_params": trained["NSPModel"], "infer_file": "rows.tsv"}
    run("infer", **options).ok()
    before = output_rows("output")
    write(tmp_path / "rows.tsv", (EXAMPLE / "valid.tsv").read_text() + "no tab\n")
    run("infer", **options).refused("rows.tsv, line 72")
    assert output_rows("output") == before


@given(st.integers(0, 999), st.floats(0.01, 1), st.floats(0.1, 8))
def test_top_p_keeps_what_a_full_sort_keeps(seed, p, sharpness):
    logits = np.random.default_rng(seed).normal(0, sharpness, (3, 700))
    log_probs = (logits - np.log(np.exp(logits).sum(1, keepdims=True))).astype(np.float32)
    tokens, sorted_log_probs = top_mass(HostLogProbs(log_probs), p)
    for row, found, weights in zip(log_probs, tokens, nucleus(np.exp(sorted_log_probs, dtype=float), p), strict=True):
        order = np.argsort(-row, kind="stable")
        mass = np.exp(row[order].astype(np.float64))
        assert list(found[weights > 0]) == list(order[np.cumsum(mass) - mass < p])


@pytest.mark.parametrize("options", [{"topk": 3}, {"decoding_strategy": "topp_sampling", "topp": 0.71}])
def test_samples_have_the_models_frequencies(options):
    sampling = Sampling([5], DecodingOptions(num_samples=4000, **options))
    live = sampling.start()
    log_probs = np.log(np.tile(np.float32([0.1, 0.4, 0.3, 0.2]), (4000, 1)))
    drawn = [item.token_ids[0] for item in sampling.step(live, HostLogProbs(log_probs), np.zeros(4000, int), [])]
    assert list(np.bincount(drawn) / 4000) == pytest.approx([0, 4 / 9, 3 / 9, 2 / 9], abs=0.025)


@pytest.mark.parametrize(
    ("options", "reply", "objection"),
    [
        ({}, "Well HOW are you", "echoes the context"),
        ({"filter_cross_repetition": False}, "Well how are you", None),
        ({}, "are you 今天天气好", None),
        ({"repetition_ngram": 2}, "are you", "echoes the context"),
        ({}, "a b c A B C", "repeats itself"),
        ({}, "是的天气好", None),
        ({"is_cn": True}, "是的天气好", "echoes the context"),
    ],
)
def test_repetition(options, reply, objection):
    found = RepetitionFilter([["how", "are", "you"], ["今天天气好"]], RankingOptions(**options))
    assert found.objection(reply.split(), range(5)) == objection


def test_chinese_loses_its_spaces():
    assert without_chinese_spaces("我 用 iPhone 15 拍照 ， ok") == "我用iPhone 15拍照，ok"


def test_lengths_that_count_the_input(trained, tmp_path):
    rows = write(tmp_path / "rows.tsv", "src\nthe\nthe the the the\n")
    options = {"min_total_len": 20, "max_total_len": 20, "output_name": "candidates"}
    run("infer", init_params=trained["UnifiedTransformer"], infer_file=rows, batch_size=2, **options).ok()
    assert [len(json.loads(row[0])[0]["response_token_ids"]) for row in output_rows("output")] == [20 - 4, 20 - 7]


def test_top_p_within_top_k():
    options = DecodingOptions(decoding_strategy="topk_topp_sampling", topk=3, topp=0.7, num_samples=300)
    sampling, log_probs = Sampling([0], options), np.log(np.tile(np.float32([0.1, 0.4, 0.2, 0.15, 0.15]), (300, 1)))
    drawn = sampling.step(sampling.start(), HostLogProbs(log_probs), np.zeros(300, int), [])
    assert {item.token_ids for item in drawn} == {(1,), (2,)}


def test_a_label_that_is_not_used_may_be_anything_and_blank_rows_are_counted(trained, tmp_path):
    rows = write(tmp_path / "a.tsv", "src\ttgt\tlabel\nHi!\tHello.\tjoy\n\t\t\nTea?\tYes.\t-1\n\n")
    assert "1 blank row is" in run("infer", init_params=trained["NSPModel"], infer_file=rows).ok().out
    assert len(output_rows("output")) == 2
    run("evaluate", init_params=trained["Plato"], eval_file=rows).ok()
    run("evaluate", init_params=trained["NSPModel"], eval_file=rows).refused("label 0 or 1")


def numerical_row(context, reply):
    tokens = [1, *[9] * context, 2] + [1, *[10] * reply, 2] * bool(reply)
    types = [int(place > context + 1) for place in range(len(tokens))]
    return ";".join(" ".join(map(str, field)) for field in (tokens, types, range(len(tokens)))) + "\n"


def test_a_numerical_context_is_not_taken_for_the_reply(trained, tmp_path):
    rows = write(tmp_path / "a.num", numerical_row(5, 0))
    run("infer", init_params=trained["Plato"], infer_file=rows, data_format="numerical").refused(
        "line 1", "BOS of type 1"
    )


def test_a_wrong_reply_is_cut_to_the_position_table(trained, tmp_path):
    rows = write(tmp_path / "a.num", numerical_row(250, 5) + numerical_row(5, 100))
    options = {"eval_file": rows, "data_format": "numerical", "ranking_metrics": False}
    run("evaluate", init_params=trained["NSPModel"], **options).ok()
    assert evaluation("output")["examples_num"] == 4
