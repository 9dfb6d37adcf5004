"""A whole model saved by an earlier release opens, and trains as it did."""

import pytest
import torch
from stored_models import FOLDER, train


@pytest.mark.parametrize("version", [1])
def test_every_stored_model_gives_its_outputs_and_gradients(version, device):
    stored = torch.load(FOLDER / f"version-{version}.pt", map_location=device, weights_only=False)
    assert len(stored) >= 59
    for name, (model, inputs, context, expected) in stored.items():
        assert repr(model)
        torch.testing.assert_close(train(model, inputs, context), expected, msg=lambda text, name=name: name + text)
