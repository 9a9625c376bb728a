"""usage: drive.py SETTINGS PROMPTS_FILE. Runs a real vLLM, and prints what it generated as JSON."""

import json
import sys
from pathlib import Path

from vllm import LLM, SamplingParams

if __name__ == "__main__":
    engine, report = LLM(**json.loads(sys.argv[1])), []
    for prompts in json.loads(Path(sys.argv[2]).read_text()):
        lengths = [4 + 7 * i for i in range(len(prompts))]
        results = engine.generate(
            [{"prompt_token_ids": prompt} for prompt in prompts],
            [SamplingParams(temperature=0, max_tokens=n, ignore_eos=True) for n in lengths],
            use_tqdm=False,
        )
        report.append([[[*r.outputs[0].token_ids], r.num_cached_tokens] for r in results])
    print("\nREPORT", json.dumps(report))
