"""A whole model saved by an earlier release opens, and trains as it did."""

import copy

import pytest
import torch
from stored_models import FOLDER, public_names, train

from invtorch import InvertibleSequential


@pytest.mark.parametrize(("release", "count"), [("version-1", 59), ("1af9462", 9)])
def test_every_stored_model_gives_its_outputs_and_gradients(release, count, device):
    stored = torch.load(FOLDER / f"{release}.pt", map_location=device, weights_only=False)
    assert len(stored) >= count
    for name, (model, inputs, context, expected) in stored.items():
        assert repr(model)
        torch.testing.assert_close(train(model, inputs, context), expected, msg=lambda text, name=name: name + text)


def test_a_stored_model_may_hold_any_public_function_or_class():
    stored = [torch.load(path, weights_only=False).held for path in FOLDER.glob("*-names.pt")]
    assert len(stored) >= 2 and set().union(*stored) == public_names().keys()
    for held in stored:
        assert held.items() <= public_names().items()


def test_a_chain_keeps_a_tolerance_that_was_stored_as_a_plain_attribute():
    old = InvertibleSequential()
    del old._tolerance
    vars(old)["tolerance"] = 0.01  # as `chain.tolerance = 0.01` did in version 1
    chain = copy.deepcopy(old)
    assert chain.tolerance == 0.01
    chain.tolerance = None
    assert chain.tolerance is None
