import math
from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import MinPLogitsWarper, RepetitionPenaltyLogitsProcessor, TopKLogitsWarper, TopPLogitsWarper

from hotzone.kernels.reference import Kernels
from hotzone.server.engine.execution import sampler
from hotzone.server.engine.output.detokenizer import Detokenizer
from hotzone.server.engine.request import RequestError, Sampling
from hotzone.server.engine.scheduling.plan import Draw

DRAWS = 500


def draw(quantile=0.5, prompt=(0,), generated=(), **sampling):
    seen = {"prompt_tokens": np.unique(np.array(prompt, np.int32)), "counts": Counter(generated)}
    return Draw(0, 0, len(generated), Sampling(**sampling), 1 - quantile, **seen)


def sample(logits, draws):
    drawn = torch.empty(len(draws), dtype=torch.int32)
    sampler.sample(Kernels(logits.device, logits.dtype), drawn, logits, range(len(draws)), draws)
    return drawn


@given(
    temperature=st.sampled_from([0.3, 1.0, 4.0]),
    top_k=st.sampled_from([0, 3, 400, 10**6]),
    top_p=st.sampled_from([1.0, 0.9, 0.3]),
    min_p=st.sampled_from([0.0, 0.05]),
    repetition_penalty=st.sampled_from([1.0, 1.7]),
)
def test_the_distribution_is_that_of_transformers(**sampling):
    logits = 3 * torch.randn(1, 1000, generator=torch.Generator().manual_seed(0))
    seen = [*logits[0].topk(2).indices.tolist(), 5, 5]
    scores = RepetitionPenaltyLogitsProcessor(sampling["repetition_penalty"])(torch.tensor([seen]), logits.clone())
    scores /= sampling["temperature"]
    for warper in TopKLogitsWarper(sampling["top_k"] or 1000), TopPLogitsWarper(sampling["top_p"]):
        scores = warper(None, scores)
    expected = MinPLogitsWarper(sampling["min_p"])(None, scores).softmax(-1)[0]

    # Evenly spaced quantiles give each token its share to within one draw.
    tokens = sample(logits.repeat(DRAWS, 1), [draw(n / DRAWS, seen, **sampling) for n in range(DRAWS)])
    assert expected[tokens].min() > 0
    assert (torch.bincount(tokens, minlength=1000) - DRAWS * expected).abs().max() <= 1.01


def test_each_row_follows_its_own_settings():
    logits = torch.tensor([3.0, 2.5, 1.0, 0.0]).repeat(7, 1)
    rows = [
        draw(temperature=0),
        draw(temperature=0, logit_bias={3: 5}),
        draw(temperature=0, generated=[0], presence_penalty=0.6),
        draw(temperature=0, generated=[0], frequency_penalty=0.3),
        draw(temperature=0, generated=[0, 0], frequency_penalty=0.3),
        draw(0.0, top_k=2),
        draw(0.0),
    ]
    assert sample(logits, rows).tolist() == [0, 3, 1, 0, 1, 1, 3]
    assert logits[1, 3] == 0


@pytest.mark.parametrize(
    "bad", [{"temperature": -1}, {"temperature": math.nan}, {"top_p": 1.5}, {"n": 0}, {"logit_bias": {1: 1e9}}]
)
def test_bad_settings_are_named(bad):
    with pytest.raises(RequestError, match=next(iter(bad))):
        Sampling(**bad)


@given(st.text("ab é😀", max_size=20), st.lists(st.text("ab😀", min_size=1, max_size=3), max_size=3), st.data())
def test_streamed_text_is_the_same_however_tokens_cut_it(text, stops, data):
    raw = text.encode()
    cuts = sorted(data.draw(st.lists(st.integers(0, len(raw)))))
    stream, sent = Detokenizer(stops), ""
    for start, stop in zip([0, *cuts], [*cuts, None], strict=True):
        if not stream.stopped_by:
            sent += stream.push(raw[start:stop], last=stop is None)
    ends = [end - max(map(len, hits)) for end in range(21) if (hits := [s for s in stops if text[:end].endswith(s)])]
    assert sent == (text[: ends[0]] if ends else text)
