"""Tests of input whitening, and of Adam in whitened coordinates."""

import torch
from torch import nn

from rawdet.adaptation.optimizer import (
    _WHITENED_LEARNING_RATE,
    WhitenedAdam,
    compute_whitening_matrices,
)


def test_whitening_matrix_decorrelates_a_convolutions_patches():
    torch.manual_seed(0)
    convolution = nn.Conv2d(2, 4, 3, padding=1)
    model = nn.Sequential(convolution, nn.Conv2d(4, 4, 3, groups=4))
    images = torch.randn(8, 2, 16, 16) + 1
    matrices = compute_whitening_matrices(model, lambda: model(images))
    assert list(map(id, matrices)) == [id(convolution.weight)]
    # As filters, the matrix's columns must give uncorrelated outputs of nearly equal power.
    filters = matrices[convolution.weight].T.reshape(-1, 2, 3, 3)
    outputs = nn.functional.conv2d(images, filters, padding=1).transpose(0, 1).flatten(1)
    moment = outputs @ outputs.T
    torch.testing.assert_close(moment / moment.diag().mean(), torch.eye(18), atol=0.1, rtol=0)


def test_whitened_adam_equals_adam_on_the_reparametrized_weight():
    torch.manual_seed(0)
    layer = nn.Conv2d(2, 4, 3, bias=False).to(memory_format=torch.channels_last)
    images = torch.randn(4, 2, 8, 8) + 1
    initial_weight = layer.weight.detach().clone()
    matrices = compute_whitening_matrices(layer, lambda: layer(images))
    optimizer = WhitenedAdam([layer.weight], matrices)
    offset = torch.zeros(4, 18, requires_grad=True)
    learning_rate = _WHITENED_LEARNING_RATE * initial_weight.square().mean().sqrt().item()
    reference_optimizer = torch.optim.Adam([offset], learning_rate, (0.9, 0.99))

    def compute_update():
        return (offset @ matrices[layer.weight].T).view(4, 2, 3, 3)

    for _ in range(5):
        layer.zero_grad()
        layer(images).square().sum().backward()
        optimizer.step()
        reference_optimizer.zero_grad()
        nn.functional.conv2d(images, initial_weight + compute_update()).square().sum().backward()
        reference_optimizer.step()
    torch.testing.assert_close(layer.weight - initial_weight, compute_update(), atol=1e-6, rtol=0)
