"""summary()'s ways to give a step, and its report."""

import pytest
import torch
from support import assert_same, state_and_gradients
from support.networks import tagger
from torch import nn

from safe_ops import summary

WAYS = {
    "positional": lambda model, inputs, loss: summary(model, *inputs.values()),
    "keywords": lambda model, inputs, loss: summary(model, **inputs),
    "dictionary": lambda model, inputs, loss: summary(model, inputs),
    "step": lambda model, inputs, loss: summary(model, step=lambda copy: loss(copy(**inputs))),
    "step_with_backward": lambda model, inputs, loss: summary(model, step=lambda copy: loss(copy(**inputs)).backward()),
}


@pytest.mark.parametrize("way", WAYS)
def test_each_way_measures_a_copy(way, capsys):
    model, inputs, loss = tagger()
    before = {name: value.clone() for name, value in model.state_dict().items()}
    report = WAYS[way](model, inputs, loss)
    assert capsys.readouterr().out == f"{report}\n"
    assert report.share < report.footprint_share < 1
    assert f"{report.footprint_share:.2f}x stock's" in str(report) and "from linear" in str(report)
    assert_same(dict(model.state_dict()), before)
    assert all(weight.grad is None for weight in model.parameters())


class TakesADictionary(nn.Linear):
    def forward(self, x):
        return super().forward(x["x"])


def test_a_dictionary_goes_whole_to_a_model_that_takes_it():
    assert summary(TakesADictionary(3, 3), {"x": torch.ones(2, 3)}).share


def test_says_what_saves_nothing():
    model = nn.LSTM(32, 32)
    assert "LSTM: what a recurrent layer keeps" in next(iter(summary(model).sections["Left alone"]))
    text = str(summary(model, torch.ones(50, 8, 32)))
    assert "saves no memory" in text and "is not rebuilt at this level" in text


def test_bad_input():
    model, inputs, _ = tagger()
    before = state_and_gradients(model)
    with pytest.raises(TypeError, match=r"Tagger.forward\(tokens, mask\) cannot take \(words=...\)"):
        summary(model, words=inputs["tokens"])
    with pytest.raises(TypeError, match="not both"):
        summary(model, inputs, step=print)
    with pytest.raises(ValueError, match="return the loss"):
        summary(model, step=lambda copy: None)
    with pytest.raises(ValueError, match="must use the model that it is given"):
        summary(model, step=lambda copy: model(**inputs)["scores"].sum())
    assert_same(state_and_gradients(model), before)


def test_a_loss_with_weights_keeps_its_gradients():
    scale = torch.ones((), requires_grad=True)
    scale.grad = torch.tensor(5.0)
    summary(nn.Linear(4, 4), step=lambda copy: scale * copy(torch.ones(2, 4)).sum())
    assert scale.grad == 5
