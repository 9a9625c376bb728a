"""examples/chat.py replies as eager attention would, to many users and across restarts."""

import json
import threading
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import pytest
import torch
import transformers
from small_models import GROUPED, twins

import attnd.hf
from bench.launch import Server, free_port, until
from examples import chat

pytestmark = pytest.mark.native
DOCUMENT, REPLY_TOKENS = "The keys stay on the server. " * 20, 4
TEMPLATE = "{% for m in messages %}{{ m.role }}:{{ m.content }}\n{% endfor %}assistant:"


@pytest.fixture
def eager(tmp_path):
    """Saves it in `tmp_path`, with a tokenizer."""
    attnd.hf.register()
    tokenizer = transformers.AutoTokenizer.from_pretrained("openai-community/gpt2")
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(tmp_path)
    model = next(twins("llama", GROUPED | {"vocab_size": len(tokenizer)}))
    model.save_pretrained(tmp_path)
    return model


@contextmanager
def serving(folder):
    service = chat.Chat(str(folder), DOCUMENT, folder / "chat.sqlite", REPLY_TOKENS)
    with chat.http_server(service, 0) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        service.url = f"http://127.0.0.1:{server.server_port}"
        try:
            yield service
        finally:
            server.shutdown()


def post(service, body):
    try:
        with urllib.request.urlopen(service.url, json.dumps(body).encode()) as response:
            return json.load(response)
    except urllib.error.HTTPError as error:
        with error:
            return error.code


def in_one_batch(service, eager, bodies):
    """Checks the replies. Gives the conversations, and the tokens that each reused."""
    held = threading.Event()
    service._worker.submit(held.wait, 60)
    with ThreadPoolExecutor(len(bodies)) as users:
        answers = users.map(lambda body: post(service, body), bodies)
        until(lambda: len(service._waiting) == len(bodies))
        busy = post(service, {"message": "", "conversation": service._waiting[0].conversation})
        held.set()
    assert busy == 409
    found = []
    for answer in answers:
        conversation = answer["conversation"]
        ids = torch.tensor([service._prompt(conversation, service._messages(conversation)[:-1])])
        reply = eager.generate(
            ids, attention_mask=torch.ones_like(ids), max_new_tokens=REPLY_TOKENS
        )
        text = service.tokenizer.decode(reply[0, ids.shape[1] :], skip_special_tokens=True)
        assert answer["reply"] == text
        found.append((conversation, answer["reused_tokens"]))
    return zip(*found, strict=True)


def test_conversations_share_batches_and_outlast_both_sides(eager, tmp_path, monkeypatch):
    port = f"--port={free_port()}"
    with ExitStack() as stack:
        with Server(port, f"--data-dir={tmp_path}/data") as server:
            attnd.hf.register(server.url)
            with serving(tmp_path) as service:
                bodies = [{"message": "Why? " * count} for count in (90, 40, 40)]
                users, reused = in_one_batch(service, eager, bodies)
                assert max(reused) == 128  # of the document
                assert post(service, bodies[0])["reused_tokens"] == 128  # and no more of another's

        bodies = [{"message": "How?", "conversation": user} for user in users]
        with Server(port, f"--data-dir={tmp_path}/data"):
            service = stack.enter_context(serving(tmp_path))
            _, reused = in_one_batch(service, eager, bodies)
            assert reused[0] > 256  # which includes the first turn
            assert min(reused) > 128

        # attnd is down as the turns arrive, and comes back with nothing.
        monkeypatch.setattr(chat.logging, "warning", lambda *_: stack.enter_context(Server(port)))
        assert list(in_one_batch(service, eager, bodies))[1] == (0, 0, 0)

        assert post(service, {"message": "", "conversation": "unknown"}) == 404
        assert post(service, {"message": " a" * 3000}) == 413
        for body in [], {}, {"message": 1}, {"message": "", "conversation": [1]}:
            assert post(service, body) == 400
