"""A chat service about one document. Its users share batches, and attnd keeps their conversations.

    attnd --data-dir /var/tmp/attnd &
    python chat.py README.md &
    curl localhost:8000 -d '{"message": "What is this about?"}'
    curl localhost:8000 -d '{"message": "Tell me more.", "conversation": "ID FROM THE REPLY"}'

The messages are in SQLite, and attnd holds only what can be computed from them. So either side may
restart at any time. A turn computes just the tokens that attnd lacks, which are normally the new
message's. The document is computed and stored once.
"""

from __future__ import annotations

import argparse
import json
import logging
import os
import secrets
import sqlite3
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

from transformers import AutoModelForCausalLM, AutoTokenizer

import attnd.hf

MAX_BATCH, MAX_BODY_BYTES, ATTEMPTS = 8, 1 << 16, 7
ATTND_FAILURES = (OSError, attnd.AttndError)


class Refused(Exception):
    """Holds an HTTP status and a message."""


@dataclass
class Turn:
    conversation: str
    messages: list[dict[str, str]]
    prompt: list[int]
    answer: Future[dict[str, Any]] = field(default_factory=Future)


class Chat:
    """Any thread may call `ask`. One thread runs the model, on all the turns that are waiting."""

    def __init__(self, model: str, document: str, database: Path, reply_tokens: int) -> None:
        self.model: Any = AutoModelForCausalLM.from_pretrained(
            model, attn_implementation="attnd", dtype="float32"
        )
        self.tokenizer: Any = AutoTokenizer.from_pretrained(model, padding_side="left")
        self.tokenizer.pad_token = self.tokenizer.pad_token or self.tokenizer.eos_token
        self.document, self.database, self.reply_tokens = document, database, reply_tokens
        self._lock, self._worker = threading.Lock(), ThreadPoolExecutor(1)
        self._waiting: list[Turn] = []
        self._busy: set[str] = set()  # conversations
        self._sql("CREATE TABLE IF NOT EXISTS conversations (id TEXT PRIMARY KEY, messages TEXT)")
        self._generate([self._prompt("", [{"role": "user", "content": ""}])], 1)  # the document

    def ask(self, message: str, conversation: str | None) -> dict[str, Any]:
        """With no conversation, it starts one. Its id is the secret that lets a user go on."""
        is_new, conversation = conversation is None, conversation or secrets.token_hex(12)
        with self._lock:
            if conversation in self._busy:
                raise Refused(409, "this conversation is waiting for a reply")
            messages = [] if is_new else self._messages(conversation)
            messages.append({"role": "user", "content": message})
            turn = Turn(conversation, messages, self._prompt(conversation, messages))
            self._busy.add(conversation)
            self._waiting.append(turn)
        try:
            self._worker.submit(self._run_batch)
            return turn.answer.result()
        finally:
            self._busy.remove(conversation)

    def _sql(self, statement: str, *values: str) -> Any:
        with closing(sqlite3.connect(self.database)) as connection, connection:
            return connection.execute(statement, values).fetchone()

    def _messages(self, conversation: str) -> list[dict[str, str]]:
        if row := self._sql("SELECT messages FROM conversations WHERE id = ?", conversation):
            return list(json.loads(row[0]))
        raise Refused(404, "there is no such conversation")

    def _prompt(self, conversation: str, messages: list[dict[str, str]]) -> list[int]:
        """A token is reused only if all before it are the same. So all users share the document,
        and the id after it keeps them from finding each other's messages."""
        system = f"Answer questions on this document.\n\n{self.document}\n\nChat {conversation}"
        prompt: list[int] = self.tokenizer.apply_chat_template(
            [{"role": "system", "content": system}, *messages], add_generation_prompt=True
        )["input_ids"]
        if len(prompt) + self.reply_tokens > self.model.config.max_position_embeddings:
            raise Refused(413, "the document and the messages are too long for the model")
        return prompt

    def _run_batch(self) -> None:
        with self._lock:
            turns, self._waiting = self._waiting[:MAX_BATCH], self._waiting[MAX_BATCH:]
        if not turns:  # an earlier batch took them
            return
        try:
            replies, computed = self._generate([turn.prompt for turn in turns], self.reply_tokens)
            for turn, reply in zip(turns, replies, strict=True):
                messages = json.dumps([*turn.messages, {"role": "assistant", "content": reply}])
                self._sql("REPLACE INTO conversations VALUES (?, ?)", turn.conversation, messages)
                reused = max(len(turn.prompt) - computed, 0)
                turn.answer.set_result(
                    {"conversation": turn.conversation, "reply": reply, "reused_tokens": reused}
                )
        except Exception:
            logging.exception("A batch failed")
            for turn in turns:
                if not turn.answer.done():
                    turn.answer.set_exception(Refused(503, "there is no reply: ask again"))

    def _generate(self, prompts: list[list[int]], tokens: int) -> tuple[list[str], int]:
        """If attnd is restarting, the batch runs again."""
        for attempt in range(ATTEMPTS - 1):
            try:
                return self._generate_once(prompts, tokens)
            except ATTND_FAILURES as error:
                logging.warning("Trying again, after: %s", error)
                time.sleep(0.25 * 2**attempt)
        return self._generate_once(prompts, tokens)

    def _generate_once(self, prompts: list[list[int]], tokens: int) -> tuple[list[str], int]:
        """Gives the replies, and how many of each prompt's last tokens had to be computed."""
        batch = self.tokenizer.pad({"input_ids": prompts}, return_tensors="pt")
        ids, mask = batch.input_ids, batch.attention_mask
        # Leaving the block publishes the replies, for the next turn. The salt is this service's.
        with attnd.hf.RemoteCache(
            self.model, prefix=ids, attention_mask=mask, salt="chat"
        ) as cache:
            output = self.model.generate(
                **batch.to(self.model.device),
                cache=cache,
                max_new_tokens=tokens,
                pad_token_id=self.tokenizer.pad_token_id,
            )
        replies = self.tokenizer.batch_decode(output[:, ids.shape[1] :], skip_special_tokens=True)
        return replies, ids.shape[1] - cache.matched


def http_server(chat: Chat, port: int) -> ThreadingHTTPServer:
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self) -> None:
            try:
                status, answer = 200, chat.ask(*self.read_request())
            except Refused as error:
                status, answer = error.args[0], {"error": error.args[1]}
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(json.dumps(answer).encode() + b"\n")

        def read_request(self) -> tuple[str, str | None]:
            size = self.headers.get("Content-Length", "")
            if not size.isdecimal() or int(size) > MAX_BODY_BYTES:
                raise Refused(413, f"give a Content-Length of at most {MAX_BODY_BYTES}")
            try:
                body = json.loads(self.rfile.read(int(size)))
                message, conversation = body["message"], body.get("conversation")
                (message + (conversation or "")).encode()  # only text can do this
            except (ValueError, TypeError, KeyError):
                raise Refused(400, 'send {"message": TEXT}, with any "conversation": ID') from None
            return message, conversation

    return ThreadingHTTPServer(("127.0.0.1", port), Handler)


def main() -> None:
    parser = argparse.ArgumentParser(description="A chat service about one document.")
    parser.add_argument("document", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--attnd", default="http://127.0.0.1:8080", help="its URL")
    parser.add_argument("--database", type=Path, default="chat.sqlite")
    parser.add_argument("--port", type=int, default=8000)
    parser.add_argument("--reply-tokens", type=int, default=128)
    given = parser.parse_args()
    attnd.hf.register(attnd.Client(given.attnd, api_key=os.environ.get("ATTND_API_KEY")))
    chat = Chat(given.model, given.document.read_text(), given.database, given.reply_tokens)
    with http_server(chat, given.port) as server:
        print(f"Listening on http://127.0.0.1:{server.server_port}", flush=True)
        server.serve_forever()


if __name__ == "__main__":
    main()
