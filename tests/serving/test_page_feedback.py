"""From the chat page in a real browser to a trained model, and to a win rate."""

import math
from pathlib import Path

import pytest
from playwright.sync_api import expect

from knover.data.live import chat_dialogue
from tests.serving.pages import box, button, downloaded, lines_of, retry, say, send, turns, visit
from tests.serving.servers import serving_in_process
from tests.support import EXAMPLE, losses, plan, run

pytestmark = pytest.mark.slow

FILE = Path("feedback.jsonl")


def press(control):
    control.click()
    expect(control).to_have_attribute("aria-pressed", "true")
    expect(control).to_be_focused()


def write_better(page, text):
    button(page, "Write a better reply").last.click()
    page.get_by_label("Better reply", exact=True).fill(text)
    button(page, "Save").click()


def test_from_chatting_and_rating_to_training(trained, page):
    model = trained["UnifiedTransformer"]
    options = {"num_samples": 6, "topk": 50, "max_dec_len": 100, "generate_seed": 1, "feedback_file": FILE}
    page.add_init_script("Math.random = () => 0.5")  # the seed of Retry
    with serving_in_process(init_params=model, min_dec_len=4, **options) as server:
        visit(page, server)
        expect(page.locator("#privacy")).to_contain_text("saves the conversation on the server")
        say(page, "Hi!")
        bad = turns(page)[-1]
        press(button(page, "Good reply"))
        press(button(page, "Bad reply"))  # a change of mind
        retry(page)
        good = turns(page)[-1]
        button(page, "Good reply").dblclick()
        expect(button(page, "Good reply")).to_have_attribute("aria-pressed", "true")

        say(page, "How are you?")
        passed_over = turns(page)[-1]
        page.get_by_text("6 candidates").last.click()
        press(button(page, "This is better").first)
        picked = turns(page)[-1]

        say(page, "What do you like?")
        replaced = turns(page)[-1]
        write_better(page, "I like tea.")
        expect(page.get_by_text("You wrote this reply.")).to_be_visible()
        expect(button(page, "Write a better reply").last).to_be_focused()

        say(page, "Bye!")
        press(button(page, "Good reply").last)
        button(page, "Good reply").last.click()  # taken back
        expect(button(page, "Good reply").last).to_have_attribute("aria-pressed", "false")
        page.reload()
        expect(button(page, "Good reply").first).to_have_attribute("aria-pressed", "true")
        conversation = downloaded(page, button(page, "Download all"))

    assert len({bad, good}) == len({passed_over, picked}) == 2 and len(lines_of(FILE)) == 7
    assert [turn["content"] for turn in lines_of(FILE)[-1]["prompt"]][1::2] == [good, picked, "I like tea."]

    def rows(**options):
        replies = [example.dialogue.reply for example in plan("train", **options).data]
        return [(reply.content, reply.label, *(worse.content for worse in reply.rejected)) for reply in replies]

    training = {"init_params": model, "train_file": FILE, "do_eval": False, "num_epochs": 4, "log_steps": 1, "lr": 1e-3}
    learnt = [(good, True), (picked, None, passed_over), ("I like tea.", None, replaced)]
    assert rows(**training) == rows(**training | {"train_file": conversation})[:3] == learnt
    assert rows(**training, task="KTO") == [(bad, False), *learnt]
    outcome = run("train", **training, task="DPO", save_path="tuned").ok()
    assert "2 lines of feedback were changed later" in outcome.out + outcome.err
    (_, first), *_, (_, last) = losses("tuned")
    assert last < first == pytest.approx(math.log(2), abs=1e-4)


def test_feedback_that_is_not_stored_is_not_shown_as_stored(trained, page):
    with serving_in_process(init_params=trained["UnifiedTransformer"], feedback_file=FILE, generate_seed=1) as server:
        visit(page, server)
        say(page, "Hi!")
        FILE.unlink()
        FILE.mkdir()
        button(page, "Good reply").click()
        expect(page.locator("#banner")).to_contain_text("Not saved. The server cannot write its feedback_file")
        expect(button(page, "Good reply")).to_have_attribute("aria-pressed", "false")
        write_better(page, "Hello!")
        expect(page.get_by_role("alert")).to_contain_text("Not saved")
        FILE.rmdir()
        page.keyboard.press("Escape")
        button(page, "Write a better reply").click()
        button(page, "Save").click()  # the text is still there
        button(page, "Restore the original").click()
        expect(button(page, "Good reply")).to_be_visible()
    correction, withdrawal = lines_of(FILE)
    assert (correction["better"]["content"], withdrawal["label"]) == ("Hello!", None)


def test_sources_are_shown_and_stored_as_the_model_got_them(trained, page):
    options = {"init_params": trained["UnifiedTransformer"], "max_knowledge_len": 100, "max_src_len": 100}
    options |= {"max_tgt_len": 64}
    documents = {"documents": EXAMPLE / "faq.csv", "embedding_model": "none"}
    question = "What is the price of the Brisk Blender?"
    with serving_in_process(**options, **documents, feedback_file=FILE, generate_seed=1) as server:
        visit(page, server)
        say(page, question)
        page.locator(".sources summary").click()
        expect(page.locator(".sources li").first).to_contain_text("brisk-price")
        write_better(page, "Not much.")
        expect(page.get_by_text("You wrote this reply.")).to_be_visible()
        conversation = downloaded(page, button(page, "Download all"))
        task = server.scheduler.task
        served, _ = task.engine.example(task.retriever.ground(chat_dialogue([question], ""), task.engine.builder))
    for file in (FILE, conversation):
        (example,) = plan("train", **options, train_file=file, do_eval=False).data
        assert example.record.prompt_ids == served.record.prompt_ids


def test_blind_votes_give_a_win_rate(trained, page):
    models = {"init_params": trained["UnifiedTransformer"], "partner_init_params": trained["Plato"]}
    with serving_in_process(**models, feedback_file=FILE, partner_name="Challenger", generate_seed=1) as server:
        visit(page, server)
        button(page, "Compare").click()
        say(page, "Hi!")
        page.reload()
        shown = page.locator(".side .markdown").all_text_contents()
        assert "Challenger" not in page.content() + page.evaluate("JSON.stringify(localStorage)")
        send(page, "And then?")
        expect(page.locator("#banner")).to_contain_text("Vote on the two replies first")
        button(page, "B is better").click()
        expect(page.get_by_text("Your vote: B is better")).to_contain_text("Challenger")
        expect(box(page)).to_be_focused()
        assert (turns(page), box(page).input_value()) == (["Hi!", shown[1]], "And then?")
        press(button(page, "Good reply"))

        button(page, "New chat").click()
        say(page, "Good morning!")
        button(page, "Both are bad").click()
        expect(page.get_by_text("Your vote: Both are bad")).to_be_visible()
        assert lines_of(downloaded(page, button(page, "Download: Good morning!")))[0]["messages"][1]["label"] is False

        say(page, "Once more")
        page.route("**/page/votes", lambda route: route.continue_(post_data=route.request.post_data_json | {"id": "x"}))
        button(page, "A is better").click()  # as after a restart
        expect(page.locator(".assistant .error")).to_contain_text("no longer has this comparison")

    first, rating, second = lines_of(FILE)
    assert rating["reply"] == first["b"]  # with the model that wrote it
    assert [first["a"]["content"], first["b"]["content"], second["choice"]] == [*shown, "both_bad"]
    assert f"win_rate  {0.75 if first['partner'] == 'b' else 0.25:.3f} [" in run("compare", feedback_file=FILE).ok().out
