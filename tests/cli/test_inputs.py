import pytest
import torch

from fxsplit.cli.example_inputs import InputSpec, arguments
from fxsplit.errors import FxsplitError


@pytest.mark.parametrize("text", ["8x3x224", " 8 X 3 X 224 ", "8,3,224", "(8, 3, 224)", "[8,3,224]", "8*3*224"])
def test_a_shape_is_read_as_people_write_it(text):
    assert InputSpec.parse(text) == InputSpec(None, (8, 3, 224))


@pytest.mark.parametrize("text", ["x=8x2:float16", "x:8x2:fp16", "x = 8x2 : torch.half"])
def test_an_input_may_have_a_name_and_a_dtype(text):
    assert InputSpec.parse(text) == InputSpec("x", (8, 2), torch.float16)


@pytest.mark.parametrize("text", ["", "8x", "8x-1", "8.5x2", "8x2:real", "99999999x99999999"])
def test_anything_else_is_refused(text):
    with pytest.raises(FxsplitError):
        InputSpec.parse(text)


def test_an_input_has_the_models_dtype_unless_its_name_says_integers():
    args, kwargs = arguments([InputSpec.parse(text) for text in ("2", "input_ids=2", "grids=2")], torch.half, "cpu")
    assert [each.dtype for each in (*args, *kwargs.values())] == [torch.half, torch.int64, torch.half]


def test_a_name_given_twice_is_refused():
    with pytest.raises(FxsplitError, match="x twice"):
        arguments([InputSpec("x", (1,))] * 2, torch.half, "cpu")
