"""Every family split over two real ranks, against transformers."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from knover.runtime.rank_environment import environment_of_rank
from tests.pretrained.llama_cpp import free_port
from tests.pretrained.oracle import CHATS, DECODERS, load, save_tiny, torch, write_chats
from tests.support import ROOT, environment


@pytest.mark.slow
def test_logits_and_cached_greedy_replies(tmp_path):
    names = [name for name in DECODERS if name != "llama with biases"]  # its one key head cannot be split
    folders = [save_tiny(tmp_path / name, name) for name in names]
    rows = write_chats(tmp_path / "rows.tsv", CHATS[1:2])
    command = [sys.executable, Path(__file__).with_name("split_logits.py"), rows, *folders]
    master = f"127.0.0.1:{free_port()}"
    shared = environment(PYTHONPATH=str(ROOT), GLOO_SOCKET_IFNAME="lo")
    ranks = [subprocess.Popen(command, env=shared | environment_of_rank(rank, 2, 2, master, False)) for rank in (0, 1)]
    try:
        assert [rank.wait(timeout=600) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()

    for folder in folders:
        ours, model = np.load(folder / "split.npz"), load(folder)
        prompt = torch.tensor(ours["token_ids"])[None]
        with torch.no_grad():
            np.testing.assert_allclose(ours["logits"], model(prompt).logits[0], atol=1e-3, err_msg=folder.name)
        reply = model.generate(prompt, do_sample=False, max_new_tokens=8, eos_token_id=[0, 2], pad_token_id=0)
        assert ours["reply"].tolist() == reply[0, prompt.shape[1] :].tolist(), folder.name
