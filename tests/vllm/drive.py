"""usage: drive.py SETTINGS FD. Runs a real vLLM, and answers each line of its input on FD."""

import json
import sys

from vllm import LLM, SamplingParams


def generate(engine, prompts):
    results = engine.generate(
        [{"prompt_token_ids": prompt} for prompt in prompts],
        [
            SamplingParams(temperature=0, max_tokens=4 + 7 * i, ignore_eos=True)
            for i in range(len(prompts))
        ],
        use_tqdm=False,
    )
    return [[[*result.outputs[0].token_ids], result.num_cached_tokens] for result in results]


if __name__ == "__main__":
    engine = LLM(**json.loads(sys.argv[1]))
    with open(int(sys.argv[2]), "w") as answers:
        for line in sys.stdin:
            name, arguments = json.loads(line)
            method = generate if name == "generate" else getattr(LLM, name)
            print(json.dumps(method(engine, **arguments)), file=answers, flush=True)
