"""A real vLLM, in the environment that `make` has installed for it."""

import json
import os
import select
import subprocess
import tempfile
from contextlib import ExitStack, suppress
from pathlib import Path

from bench import vllm_setup

SETTINGS = {"dtype": "float32", "max_model_len": 1024, "max_num_batched_tokens": 256}
SETTINGS |= {"max_num_seqs": 8, "enforce_eager": True, "skip_tokenizer_init": True}
PATIENCE_S = 900


def connector(url, **settings):
    return {
        "kv_connector": "Connector",
        "kv_connector_module_path": "attnd.vllm.connector",
        "kv_role": "kv_both",
        "kv_connector_extra_config": {"url": url, **settings},
    }


class Vllm(ExitStack):
    def __init__(self, model, ours=False, **settings):
        super().__init__()
        self._log = self.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        reading, writing = os.pipe()
        self._answers = self.enter_context(open(reading))  # noqa: SIM115
        settings = json.dumps(SETTINGS | settings | {"model": str(model)})
        self._process = subprocess.Popen(
            [vllm_setup.PYTHON, Path(__file__).with_name("drive.py"), settings, str(writing)],
            env=vllm_setup.environment(ours),
            stdin=subprocess.PIPE,
            stdout=self._log,
            stderr=self._log,
            pass_fds=[writing],
            bufsize=0,
        )
        os.close(writing)
        self.callback(lambda: print(self.log()))
        self.callback(self._process.kill)
        self.callback(self._process.communicate, timeout=PATIENCE_S)

    def log(self):
        return os.pread(self._log.fileno(), 1 << 24, 0).decode(errors="replace")

    def call(self, name, /, **arguments):
        """A method of vLLM's LLM."""
        with suppress(BrokenPipeError):
            self._process.stdin.write(json.dumps([name, arguments]).encode() + b"\n")
        answered = select.select([self._answers], [], [], PATIENCE_S)[0]
        if not (answer := answered and self._answers.readline()):
            raise RuntimeError(f"vLLM gave no answer: {self.log()}")
        return json.loads(answer)

    def generate(self, prompts):
        """For prompt i, 4 + 7 i greedy tokens, and how many of its own were found in a cache."""
        return self.call("generate", prompts=prompts)
