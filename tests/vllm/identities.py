"""Prints the connector's identity for some of vLLM's real configurations, or null for none."""

import json
import pickle

from huggingface_hub import ResolvedRevision
from vllm import EngineArgs

from attnd.vllm.identity import identify
from attnd.vllm.weights import Unidentified

GPT2 = "openai-community/gpt2"


def configure(model, max_model_len=256, overwrite=None, **settings):
    arguments = EngineArgs(model, max_model_len=max_model_len, skip_tokenizer_init=True, **settings)
    config = arguments.create_engine_config()
    vars(config.model_config).update(overwrite or {})
    try:
        return identify(pickle.loads(pickle.dumps(config)), [], None)  # as the scheduler gets it
    except Unidentified:
        return None


if __name__ == "__main__":
    report = {
        "phi": configure("phi"),
        "copy": configure("copy"),
        "other scheduling": configure("phi", max_num_seqs=3, seed=5, served_model_name="a"),
        "tuned": configure("tuned"),
        "long": configure("phi", max_model_len=1024),
        "overridden": configure("phi", hf_overrides={"rms_norm_eps": 0.1}),
        "half": configure("phi", dtype="float16"),
        "dummy": configure("phi", load_format="dummy"),
        "bucket": configure("phi", overwrite={"model_weights": "s3://models/phi"}),
        "hub": configure(GPT2),
        "pushed": configure(GPT2, overwrite={"revision": ResolvedRevision("1" * 40, "main")}),
        "unresolved": configure(GPT2, overwrite={"revision": "main"}),
    }
    print("\nREPORT", json.dumps(report))
