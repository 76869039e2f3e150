"""/v1/embeddings, and the sources of a reply, on the routes and in Python."""

import numpy as np
import openai
import pytest

import knover
from tests.serving.servers import messages, serving_in_process
from tests.support import EXAMPLE

TEXTS = ["Is it raining?", "Tea, please. " * 9]
QUESTION = "What is the price of the Brisk Blender?"
DOCUMENTS = {"documents": EXAMPLE / "faq.csv", "embedding_model": "none", "max_dec_len": 4}
DOCUMENTS |= {"max_knowledge_len": 100, "max_src_len": 100, "max_tgt_len": 64}


def test_embeddings(trained):
    options = {"init_params": trained["UnifiedTransformer"], "embedding_model": trained["NSPModel"]}
    bot = knover.load(options["init_params"], **options)
    expected = bot.embed(TEXTS)
    assert (expected.shape, expected.dtype) == ((2, 16), np.float32) and not np.allclose(*expected)
    np.testing.assert_allclose(bot.embed(TEXTS[0]), expected[0], atol=1e-5)
    with serving_in_process(**options) as server:
        embed = server.client().embeddings.create
        for form in ({}, {"encoding_format": "float"}):  # the client asks for base64, and decodes it
            found = embed(model="any", input=TEXTS, **form)
            np.testing.assert_allclose([item.embedding for item in found.data], expected, atol=1e-5)
            assert [item.index for item in found.data] == [0, 1] and found.usage.total_tokens > 40
        assert isinstance(embed(model="any", input="a", encoding_format="base64").data[0].embedding, str)
        [short] = embed(model="any", input=TEXTS[0], dimensions=4).data
        np.testing.assert_allclose(short.embedding, expected[0, :4] / np.linalg.norm(expected[0, :4]), atol=1e-5)
        assert (
            "300 tokens, and saw only the start of 1 text: at index 1"
            in embed(model="a", input=["a", "a " * 400]).notes[0]
        )
        for wrong, words in (
            ({"input": []}, "none empty"),
            ({"input": [[5]]}, "token ids"),
            ({"dimensions": 17}, "16"),
        ):
            with pytest.raises(openai.BadRequestError, match=words):
                embed(**{"model": "any", "input": "a"} | wrong)
    with pytest.raises(knover.UserError, match="list of strings"):
        bot.embed([1])


def test_sources_and_a_server_without_an_encoder(trained):
    model = trained["UnifiedTransformer"]
    bot = knover.load(model, **DOCUMENTS)
    sources = bot.respond(QUESTION).sources
    assert sources[0]["id"] == "brisk-price" and {"text", "title", "score"} <= sources[0].keys()
    assert bot.candidates(QUESTION)[0].sources == sources
    assert [reply.sources for reply in bot.respond_batch([QUESTION, "Who wrote Hamlet?"])] == [sources, []]
    assert bot.score(QUESTION, "Ten.") != knover.load(model).score(QUESTION, "Ten.")
    with pytest.raises(knover.UserError, match="embedding_model"):
        bot.embed("a")

    with serving_in_process(init_params=model, **DOCUMENTS) as server:
        client = server.client()
        assert client.chat.completions.create(model="any", messages=messages(QUESTION), n=2).sources == sources
        first, *_ = client.chat.completions.create(model="any", messages=messages(QUESTION), stream=True)
        assert first.sources == sources == server.post("/api/chitchat", json={"context": [QUESTION]}).json()["sources"]
        assert client.chat.completions.create(model="any", messages=messages("Who wrote Hamlet?")).sources == []
        with pytest.raises(openai.BadRequestError, match="embedding_model"):
            client.embeddings.create(model="any", input="a")
