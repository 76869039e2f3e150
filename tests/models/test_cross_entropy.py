import numpy as np
import paddle
import paddle.nn.functional as F
import pytest

from knover.models import cross_entropy
from knover.models.cross_entropy import chunked_cross_entropy

VOCABULARY = 50


@pytest.mark.parametrize("trained", ["hidden", "head", "hidden head"])
def test_chunks_give_the_losses_and_gradients_of_the_whole(trained, monkeypatch):
    monkeypatch.setattr(cross_entropy, "LOGITS_PER_CHUNK", 4 * VOCABULARY)
    rng = np.random.default_rng(0)
    states, matrix, label_weights = (rng.normal(size=size).astype("float32") for size in [(11, 8), (8, VOCABULARY), 11])
    labels = np.where(np.arange(11) % 2, (states @ matrix).argmax(axis=1), 3)
    results, rows_seen = [], []
    for is_chunked in (False, True):
        hidden = paddle.to_tensor(states, stop_gradient="hidden" not in trained)
        weight = paddle.to_tensor(matrix, stop_gradient="head" not in trained)

        def head(rows, weight=weight):
            rows_seen.append(len(rows))
            return 30 * F.tanh(rows @ weight / 30)

        rows_seen.clear()
        if is_chunked:
            losses, num_correct = chunked_cross_entropy(head, hidden, labels, VOCABULARY)
            assert num_correct.item() == ((states @ matrix).argmax(axis=1) == labels).sum()
        else:
            losses = F.cross_entropy(head(hidden), paddle.to_tensor(labels), reduction="none").flatten()
        (losses * paddle.to_tensor(label_weights)).sum().backward()
        results.append([losses.numpy(), *(item.grad.numpy() for item in (hidden, weight) if not item.stop_gradient)])
    for whole, chunked in zip(*results, strict=True):
        np.testing.assert_allclose(chunked, whole, atol=1e-5)
    # One row finds out whether the head is frozen. Only a trained head runs again, and not for the last chunk.
    assert rows_seen == [1, 4, 4, 3] + ([4, 4] if "head" in trained else [])
