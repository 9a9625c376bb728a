"""Faulty attention kernels in PyTorch, written apart from the server's replays of them."""

import math
import random
from dataclasses import dataclass, field

import torch
from wire import normal

HALVES = [torch.bfloat16, torch.float16]


@dataclass
class Case:
    q: torch.Tensor
    k: torch.Tensor
    v: torch.Tensor
    options: dict = field(default_factory=dict)

    def visible(self, **changes):
        options = self.options | changes
        queries, keys = self.q.shape[2], self.k.shape[2]
        shift = keys - queries if options.get("align") == "bottom_right" else 0
        behind = torch.arange(queries)[:, None] + shift - torch.arange(keys)
        seen = (behind >= (0 if options.get("causal") else -keys)) & (
            behind <= options.get("window_left", queries + keys)
        )
        mask = options.get("mask")
        return seen & mask if mask is not None and mask.dtype == torch.bool else seen

    def run(self, scores=None, softmax=None, visible=None, expand=torch.repeat_interleave):
        """Returns the scores, probs and output of a kernel that is right but for what is passed."""
        k, v = (expand(t, self.q.shape[1] // t.shape[1], 1).float() for t in (self.k, self.v))
        scale = self.q.shape[3] ** -0.5
        logits = (scores or (lambda q, k, scale: q @ k.mT * scale))(self.q.float(), k, scale)
        logits = logits.float().masked_fill(
            ~(self.visible() if visible is None else visible), -math.inf
        )
        probs = softmax(logits) if softmax else logits.softmax(-1).nan_to_num()
        return logits, probs, (probs.float() @ v).to(self.q.dtype)


def random_case(rng, layers):
    """Normal tensors, some with outlier channels, or a few heads of a real layer."""
    dtype = rng.choice([torch.float32, *HALVES])
    if layers and rng.random() < 0.4:
        layer = rng.choice(layers)
        tensors = layer.q, layer.k, layer.v
    else:
        tokens, width = rng.choice([150, 256, 400]), rng.choice([48, 64, 80, 128])
        tensors = list(normal(1, 4, 2, tokens, tokens, width, seed=rng.getrandbits(31)).values())
        for tensor in tensors[:2]:
            tensor[..., :4] += rng.choice([0, 0, 8, 20])
    return Case(*(t.to(dtype) for t in tensors), {"causal": rng.random() < 0.7})


def scores_rounded(case, rng):
    dtype, where = rng.choice(HALVES), rng.choice(["before", "after", "both"])

    def scores(q, k, scale):
        products = q @ k.mT if where == "after" else (q @ k.mT).to(dtype).float()
        return products * scale if where == "before" else (products * scale).to(dtype)

    return case.run(scores)


def sum_rounded(case, rng):
    dtype, tile, online = rng.choice(HALVES), rng.choice([1, 16, 32, 64]), rng.random() < 0.5

    def softmax(logits):
        top = logits.amax(-1, keepdim=True)
        running, total = torch.full_like(top, -1e30) if online else top, torch.zeros_like(top)
        for part in logits.split(tile, -1):
            raised = torch.maximum(running, part.amax(-1, keepdim=True))
            total = total * (running - raised).exp() + (part - raised).exp().sum(-1, keepdim=True)
            running, total = raised, total.to(dtype).float()
        return (logits - top).exp() / total

    return case.run(softmax=softmax)


def q_prescaled(case, rng):
    dtype, base = rng.choice(HALVES), rng.choice([1, math.log2(math.e)])
    return case.run(lambda q, k, scale: (q * (scale * base)).to(dtype).float() @ k.mT / base)


def no_max_subtraction(case, rng):
    dtype = rng.choice([torch.float32, torch.float16])
    return case.run(
        softmax=lambda logits: (
            (weights := logits.to(torch.float32).exp().to(dtype)) / weights.sum(-1, keepdim=True)
        )
    )


def approximate_exp(case, rng):
    def bit_trick(x, offset=rng.choice([0, 366393, 486411])):  # noqa: B008
        return (
            (x.double() * (2**23 / math.log(2)) + (127 * 2**23 - offset))
            .clamp(min=0)
            .int()
            .view(torch.float32)
        )

    def squarings(x, n=rng.choice([64, 256])):  # noqa: B008
        return (1 + x / n).clamp(min=0) ** n

    exp = rng.choice([bit_trick, squarings])
    return case.run(
        softmax=lambda s: (
            (weights := exp(s - s.amax(-1, keepdim=True))) / weights.sum(-1, keepdim=True)
        )
    )


def wrong_scale(case, rng):
    width = case.q.shape[3]
    ratio = rng.choice([width**0.5, width**-0.5, math.log(2), 2**0.5, rng.uniform(0.5, 0.95)])
    return case.run(lambda q, k, scale: q @ k.mT * (scale * ratio))


def with_bool_mask(case):
    case.options["mask"] = torch.rand(case.q.shape[2], case.k.shape[2]) > 0.3
    return case.options["mask"]


def mask_ignored(case, rng):
    with_bool_mask(case)
    return case.run(visible=case.visible(mask=None))


def mask_inverted(case, rng):
    return case.run(visible=case.visible(mask=~with_bool_mask(case)))


def mask_scaled(case, rng):
    bias = case.options["mask"] = 2 * torch.randn(case.q.shape[2], case.k.shape[2])
    return case.run(lambda q, k, scale: (q @ k.mT + bias) * scale)


def causal_ignored(case, rng):
    case.options["causal"] = True
    return case.run(visible=case.visible(causal=False))


def causal_alignment(case, rng):
    right, wrong = rng.sample(["top_left", "bottom_right"], 2)
    case.q = case.q[:, :, -rng.choice([1, 8, 100]) :]
    case.options |= {"causal": True, "align": right}
    return case.run(visible=case.visible(align=wrong))


def window_off_by_one(case, rng):
    case.options["window_left"] = width = rng.choice([7, 31, 128])
    return case.run(visible=case.visible(window_left=width + rng.choice([-1, 1])))


def gqa_interleaved(case, rng):
    return case.run(expand=lambda tensor, group, _: tensor.repeat(1, group, 1, 1))


def skipped_blocks_leak(case, rng):
    tokens = case.k.shape[2]
    count = -(-tokens // 32)
    blocks = (torch.rand(count, count) > 0.5) | torch.eye(count, dtype=torch.bool)
    case.options |= {"block_mask": blocks, "block_size": 32}
    kept = blocks.repeat_interleave(32, 0).repeat_interleave(32, 1)[:tokens, :tokens]
    return (
        case.run(lambda q, k, scale: q @ k.mT * scale * kept) if rng.random() < 0.6 else case.run()
    )


def window_ignored(case, rng):
    visible = case.visible()
    case.options["window_left"] = rng.choice([7, 31, 100])
    return case.run(visible=visible)


def causal_unrequested(case, rng):
    case.q = case.q[:, :, -rng.choice([8, 100, 999]) :]
    case.options["causal"] = False
    align = rng.choice(["top_left", "bottom_right"])
    return case.run(visible=case.visible(causal=True, align=align))


def softcap_ignored(case, rng):
    case.options["softcap"] = rng.choice([5, 30, 50])
    return case.run()


def alibi_ignored(case, rng):
    heads = case.q.shape[1]
    case.options["alibi_slopes"] = 2 ** (-8 * torch.arange(1, heads + 1) / heads)
    return case.run()


def sinks_ignored(case, rng):
    stages = case.run()
    case.options["sinks"] = stages[0].logsumexp(-1).mean((0, 2)) + rng.choice([-3, 0, 2])
    return stages


def padding_attended(case, rng):
    case.options["causal"] = False
    keys = case.k.shape[2] - rng.randrange(1, 20)
    case.k, case.v = case.k[:, :, :keys], case.v[:, :, :keys]
    padding = -keys % rng.choice([32, 64, 128])
    return case.run(
        softmax=lambda s: torch.nn.functional.pad(s, (0, padding)).softmax(-1)[..., :keys]
    )


def output_gain(case, rng):
    scores, probs, output = case.run()
    return scores, probs, output * rng.choice([0.96, 1.04, 0.5, 1.015])


KNOWN = [
    scores_rounded,
    sum_rounded,
    q_prescaled,
    no_max_subtraction,
    approximate_exp,
    wrong_scale,
    mask_ignored,
    mask_inverted,
    mask_scaled,
    causal_ignored,
    causal_alignment,
    window_off_by_one,
    gqa_interleaved,
    skipped_blocks_leak,
    output_gain,
    window_ignored,
    causal_unrequested,
    softcap_ignored,
    alibi_ignored,
    sinks_ignored,
    padding_attended,
]


def foreign(case, rng):
    """Damages one head in a way that no table lists. Returns that head and the output."""
    output = case.run()[2]
    head = rng.randrange(output.shape[1])
    damage = rng.choice(
        [
            lambda x: x.mT.reshape(x.shape),
            lambda x: x[..., torch.randperm(x.shape[-1])],
            lambda x: x * 0,
            lambda x: x.roll(1, -2),
            lambda x: x.index_fill(-2, torch.tensor([77]), math.nan),
        ]
    )
    if rng.random() < 0.3:
        return None, damage(output)
    output[:, head] = damage(output[:, head].clone())
    return head, output


def seeded(seed, layers):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    return random_case(rng, layers), rng
