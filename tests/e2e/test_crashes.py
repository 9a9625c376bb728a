"""After a crash or a disk fault, each sequence is as it was at its last save, or later."""

import os
import random
import threading
from contextlib import suppress
from functools import partial
from itertools import count

import pytest
from stored import BLOCK_BYTES, LAYERS, create, holds, matches, text, write

import attnd
from bench.launch import BINARY, Server

KILLS = int(os.environ.get("ATTND_TEST_KILLS", "25"))
FLAGS = f"--cache-memory={9 * BLOCK_BYTES}", "--threads=1", "--log=none"
SEQUENCES, ABSENT = 5, None


class History:
    """Makes random changes, and knows which states a crash may leave: each layer's tokens."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.states = {sequence: [ABSENT] for sequence in range(SEQUENCES)}
        self.prompts = []

    def change(self, sequence, state, call):
        """A call that is cut short may have counted. One that is refused has not."""
        self.states[sequence].append(state)
        try:
            call()
        except attnd.AttndError:
            last = self.states[sequence][-2]
            self.states[sequence][-1:] = [] if state else [ABSENT, last]
            raise

    def step(self, cache):
        sequence, other = self.random.sample(range(SEQUENCES), 2)
        state, action = self.states[sequence][-1], self.random.random()
        if state is ABSENT or action < 0.45:
            state = state or [[]] * LAYERS
            position = min(max(min(map(len, state)) - self.random.choice([0, 0, 30]), 0), 130)
            tokens = text(self.random.getrandbits(32), self.random.choice([1, 70]))
            for layer in range(LAYERS):
                state = [
                    each[:position] + tokens if i == layer else each for i, each in enumerate(state)
                ]
                self.change(
                    sequence, state, partial(write, cache, sequence, tokens, position, [layer])
                )
        elif action < 0.6:
            self.change(other, state, lambda: cache.fork(sequence, other, replace=True))
        elif action < 0.65:
            self.change(sequence, ABSENT, lambda: cache.delete_sequence(sequence))
            self.states[sequence] = [ABSENT]
        elif action < 0.75 and state[0] == state[1]:
            self.prompts.append(state[0])
            cache.publish(sequence, state[0])
        else:
            cache.save(sequence)
            self.states[sequence] = [state]

    def check(self, client):
        cache = create(client)
        for sequence, states in self.states.items():
            try:
                file = cache.export_sequence(sequence)
                found = [state for state in states if state and matches(file, state)]
            except attnd.NotFound:
                found = [state for state in states if state is ABSENT]
            assert found, f"sequence {sequence} is in none of its {len(states)} states"
            self.states[sequence] = found[:1]
        for prompt in self.prompts[-3:]:
            assert holds(cache, 99, prompt[: cache.match(99, prompt, replace=True)])
        return cache


def test_kills_at_random_moments(tmp_path):
    history = History(0)
    for _ in range(KILLS):
        with (
            Server(f"--data-dir={tmp_path}", *FLAGS) as server,
            attnd.Client(server.url, retries=0) as client,
        ):
            cache = history.check(client)
            threading.Timer(history.random.uniform(0, 0.1), server.process.kill).start()
            with suppress(OSError):
                while True:
                    history.step(cache)
            server.process.wait()


@pytest.mark.native
@pytest.mark.parametrize("fault", ["cut", "error", "full"])
def test_a_fault_at_every_write_and_sync(tmp_path, fault):
    stride = 1 if KILLS >= 1000 else 5
    for at in count(1, stride):
        folder, history, log = tmp_path / str(at), History(1), ""
        env = {
            "LD_PRELOAD": str(BINARY.with_name("failing-disk.so")),
            "ATTND_DATA_DIR": str(folder),
        }
        try:
            server = Server(*FLAGS, env=env | {"DISK_FAULT": fault, "DISK_FAULT_AT": str(at)})
        except RuntimeError as error:
            log = str(error)
        else:
            with server, attnd.Client(server.url, retries=0) as client:
                with suppress(OSError):
                    with suppress(attnd.CacheFull):
                        create(client)
                    for _ in range(40):
                        with suppress(attnd.CacheFull):
                            history.step(client.cache("kept"))
                server.process.kill()
                server.process.wait()
                log = server.log()
        with Server(f"--data-dir={folder}", *FLAGS) as server, attnd.Client(server.url) as client:
            history.check(client)
        if "fault has come" not in log:
            break
    assert at > 150
