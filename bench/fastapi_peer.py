"""The attention service that one would write in an afternoon, as a baseline."""

import safetensors.torch
import torch
from fastapi import FastAPI, Request, Response

app = FastAPI()


@app.post("/v1/attention")
async def attention(request: Request) -> Response:
    tensors = safetensors.torch.load(await request.body())
    with torch.inference_mode():
        output = torch.nn.functional.scaled_dot_product_attention(
            tensors["q"], tensors["k"], tensors["v"]
        )
    return Response(safetensors.torch.save({"output": output.contiguous()}))
