"""A real model under a real vLLM, on its own backend and on ours. It runs in vLLM's environment."""

from __future__ import annotations

import json
import subprocess
import sys
import time
from collections.abc import Callable
from typing import Any

from bench import models, vllm_setup
from bench.document import publish_for_cpu, table

REQUESTS, NEW_TOKENS = 8, 32


class Stopwatch:
    """vLLM mixes this into its worker."""

    def watch_attention(self) -> None:
        from vllm.v1.attention.backends.registry import AttentionBackendEnum

        def watched(method: Callable[..., Any]) -> Callable[..., Any]:
            def call(*args: Any, **kwargs: Any) -> Any:
                self.seconds -= time.perf_counter()
                result = method(*args, **kwargs)
                self.seconds += time.perf_counter()
                return result

            return call

        self.seconds, kind = 0.0, AttentionBackendEnum.CPU_ATTN.get_class().get_impl_cls()
        for name in {"forward", "do_kv_cache_update"} & vars(kind).keys():
            setattr(kind, name, watched(getattr(kind, name)))

    def attention_seconds(self) -> float:
        return self.seconds


def serve() -> dict[str, Any]:
    from vllm import LLM, SamplingParams

    name, context = models.subject()
    engine = LLM(
        name,
        dtype="float32",
        max_model_len=context,
        enforce_eager=True,
        worker_extension_cls="bench.vllm_serving.Stopwatch",
    )
    short, long = context // 4, context - 2 * NEW_TOKENS
    text = models.real_tokens(name, (REQUESTS + 4) * short)[0].tolist()
    generated: list[list[int]] = []

    def seconds(prompts: list[list[int]], new: int) -> float:
        settings = SamplingParams(temperature=0, max_tokens=new, ignore_eos=True)
        start = time.perf_counter()
        results = engine.generate(
            [{"prompt_token_ids": p} for p in prompts], settings, use_tqdm=False
        )
        generated.extend([*each.outputs[0].token_ids] for each in results)
        return time.perf_counter() - start

    seconds([text[-40:]], 4)
    engine.collective_rpc("watch_attention")
    whole = seconds([text[(4 + i) * short :][:short] for i in range(REQUESTS)], NEW_TOKENS)
    share = engine.collective_rpc("attention_seconds")[0] / whole
    figures = {
        f"{REQUESTS} requests of {short} + {NEW_TOKENS} tokens, s": whole,
        "Attention's part of that, s": share * whole,
        f"First token at {long}, s": seconds([text[:long]], 1),
    }
    for batch in 1, 8:
        prompts = [[*text[:long], token] for token in text[long:][:batch]]
        seconds(prompts, 1)
        steps = seconds(prompts, 1 + NEW_TOKENS) - seconds(prompts, 1)
        figures[f"A step of {batch} on that prefix, ms"] = 1e3 * steps / NEW_TOKENS
    return {"figures": figures, "generated": generated}


def main() -> None:
    if sys.argv[1:] == ["serve"]:
        print("\nREPORT", json.dumps(serve()))
        return
    command, reports = [sys.executable, "-m", "bench.vllm_serving", "serve"], []
    for ours in False, True:
        environment = vllm_setup.environment(ours, VLLM_CPU_KVCACHE_SPACE="3")
        output = subprocess.check_output(command, env=environment, text=True)
        reports.append(json.loads(output.split("\nREPORT")[1].splitlines()[0]))
    theirs, own = (report["figures"] for report in reports)
    rows = [
        [name, f"{theirs[name]:.3g}", f"{own[name]:.3g}", f"{theirs[name] / own[name]:.2f}"]
        for name in own
    ]
    same = [a == b for a, b in zip(*(report["generated"] for report in reports), strict=True)]
    text = table([f"{models.subject().label}, f32", "vLLM's own", "attnd", "Ratio"], rows)
    text += f"\n\nThe greedy tokens are the same in {sum(same)} of {len(same)} requests."
    publish_for_cpu("vllm.md", "serving", text)


if __name__ == "__main__":
    main()
