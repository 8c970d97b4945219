"""Recurrent layers, which run as one program for each piece of a sequence."""

import copy
import functools

import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import eager_iree
from eager_iree.dispatch import recurrent
from eager_iree.dispatch.dispatcher import planner
from tests.support import assert_matches_eager

LAYERS = {"lstm": nn.LSTM, "gru": nn.GRU, "tanh": nn.RNN, "relu": functools.partial(nn.RNN, nonlinearity="relu")}


def _with_gradients(layer, x, create_graph=False):
    output, last = layer(x.requires_grad_())
    results = [output, *(last if isinstance(last, tuple) else [last])]
    loss = sum((result * result).sum() for result in results)
    return results, torch.autograd.grad(loss, [x, *layer.parameters()], create_graph=create_graph)


@pytest.fixture
def short_pieces(monkeypatch):
    monkeypatch.setattr(recurrent, "_PIECE", 3)


@pytest.mark.parametrize("cell", LAYERS)
def test_stacked_layers_in_pieces(cell, short_pieces):
    layer = LAYERS[cell](8, 4, 2, dropout=0.3, bidirectional=True, batch_first=True)
    for _ in range(3):  # Recorded, joined, and repeated.
        assert_matches_eager(_with_gradients, layer, torch.randn(2, 6, 8))


def test_one_step_without_biases_in_inference_mode():
    layer, x = nn.GRU(6, 4, bias=False), torch.randn(1, 2, 6)
    assert_matches_eager(_with_gradients, layer, x)
    assert_matches_eager(torch.inference_mode()(lambda layer, x: layer(x)), layer, x)


@pytest.mark.parametrize("cell", ["gru", "tanh"])
def test_a_step_is_two_launches_forward_and_two_back(cell):
    layer, counts = eager_iree.wrap(LAYERS[cell](8, 4)), []
    for length in (5, 15):
        eager_iree.reset_stats()
        eager_iree.unwrap(_with_gradients(layer, eager_iree.wrap(torch.randn(length, 2, 8))))
        counts.append(eager_iree.stats().launches)
    assert counts[1] - counts[0] == 10 * 4


@pytest.mark.parametrize("cell", ["lstm", "gru"])
def test_a_longer_sequence_repeats_the_programs_of_its_pieces(cell, short_pieces):
    layer, recorded = eager_iree.wrap(LAYERS[cell](8, 4)), []
    for length in (9, 12, 15):
        eager_iree.unwrap(_with_gradients(layer, eager_iree.wrap(torch.randn(length, 2, 8))))
        recorded.append({key for key in planner.plans if "_layer" in key[0].name})
    assert recorded[0] == recorded[2]


def test_second_derivatives(short_pieces):
    def run(layer, x):
        _, grads = _with_gradients(layer, x, create_graph=True)
        return torch.autograd.grad((grads[2] * grads[2]).sum(), [x, *layer.parameters()], materialize_grads=True)

    assert_matches_eager(run, nn.RNN(8, 4, bidirectional=True), torch.randn(6, 2, 8), rtol=1e-4, atol=1e-3)


def test_the_output_may_be_overwritten_before_backward():
    def run(layer, x):
        output = layer(x)[0].mul_(2)
        return torch.autograd.grad((output * output).sum(), layer.weight_hh_l0)

    assert_matches_eager(run, nn.RNN(8, 4), torch.randn(3, 2, 8))


def test_a_mode_sees_the_products():
    layer, counts = nn.RNN(8, 4), []
    for put in (copy.deepcopy, eager_iree.wrap):
        moved, x = put(layer), put(torch.randn(3, 2, 8))
        with FlopCounterMode(display=False) as counter:
            moved(x)
        counts.append(counter.get_total_flops())
    assert counts[0] == counts[1] > 0


def test_weights_that_do_not_fit_raise_pytorchs_error():
    operands = torch.ones(3, 2, 8), torch.ones(1, 2, 4), [torch.ones(12, 8), torch.ones(12, 5)]
    for put in (copy.deepcopy, eager_iree.wrap):
        with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
            torch.gru(*put(operands), False, 1, 0.0, False, False, False)
