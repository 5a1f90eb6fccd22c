"""`HeteroDictLinear` against PyG's."""

import pytest
import torch

WIDTHS = {"a": 16, "b": 8, "c": 32}


@pytest.fixture
def name():
    return "HeteroDictLinear"


@pytest.fixture
def rows(features):
    def make(device="cpu", *shape):
        return {key: features(*shape, width, device=device) for key, width in WIDTHS.items()}

    return make


@pytest.mark.usefixtures("poisoned_allocations")
@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("shape", [(5,), (), (2, 3), (0,), (2, 0)], ids=str)
def test_any_leading_shape(device, twins, rows, assert_same, name, shape, bias):
    assert_same(*twins(name, WIDTHS, 8, bias=bias, device=device), rows(device, *shape))


def test_each_output_is_under_its_own_key(device, twins, features, assert_same, name):
    keys = [f"type{number}" for number in range(12)]
    x_dict = {key: features(size, 16, device=device) for size, key in enumerate(reversed(keys))}
    assert_same(*twins(name, 16, 8, keys, device=device), x_dict)


def test_absent_and_unknown_types_are_left_out(device, twins, rows, assert_same, name):
    ours, theirs = twins(name, WIDTHS, 8, device=device)
    x = rows(device, 5)["c"]
    assert_same(ours, theirs, {"c": x, "unknown": x})
    assert ours({}) == {}


def test_an_unused_output_gives_no_gradient(device, twins, rows, assert_same, name):
    layers = twins(name, WIDTHS, 8, device=device)
    assert_same(*layers, rows(device, 5), call=lambda layer, x_dict: layer(x_dict)["b"].relu_())


def test_lazy_types_may_come_late(device, twins, rows, assert_same, name):
    (ours, theirs), x_dict = twins(name, -1, 8, list(WIDTHS), device=device), rows(device, 5)
    for given in {"b": x_dict["b"]}, x_dict, x_dict:
        assert_same(ours, theirs, given)
        assert repr(ours) == repr(theirs)


def test_a_lazy_layer_keeps_what_was_loaded(device, twins, rows, assert_same, name):
    ours = twins(name, -1, 8, list(WIDTHS), device=device)[0]
    theirs = twins(name, WIDTHS, 8, device=device)[1]
    ours.load_state_dict(theirs.state_dict())
    assert_same(ours, theirs, rows(device, 5))


def test_children_may_differ_in_dtype_and_bias(twins, rows, assert_same, name):
    layers, x_dict = twins(name, WIDTHS, 8), rows("cpu", 5)
    for layer in layers:
        layer.lins["b"].float()
        layer.lins["c"].bias = None
    assert_same(*layers, {**x_dict, "b": x_dict["b"].float()})


def test_sparse_features(twins, rows, assert_same, name):
    x_dict = rows("cpu", 5)
    assert_same(*twins(name, WIDTHS, 8), {**x_dict, "a": x_dict["a"].detach().to_sparse()})


def test_autocast_gives_pygs_dtypes(device, twins, rows, assert_same, name):
    def call(layer, x_dict):
        with torch.autocast(device.type, torch.bfloat16):
            return layer({k: x.bfloat16() if k == "b" else x.float() for k, x in x_dict.items()})

    layers = [each.float() for each in twins(name, WIDTHS, 8, device=device)]
    assert_same(*layers, rows(device, 5), call=call, tolerance=0.1)


def test_a_wrong_width_is_named(twins, features, name):
    with pytest.raises(ValueError, match=r"x_dict\['b'\] must have the shape \(\*, 8\)"):
        twins(name, WIDTHS, 8)[0]({"b": features(5, 16)})
