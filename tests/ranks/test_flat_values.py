"""Values come out of their flat form as they went in."""

import pytest
import torch

from fxsplit.ranks.flat_values import FlatValue


@pytest.mark.parametrize("dtype", [torch.bool, torch.int8, torch.int64, torch.bfloat16, torch.complex64])
@pytest.mark.parametrize("rows", [3, 2, 0])
def test_any_dtype_and_any_smaller_micro_batch_travels_in_one_floating_point_shape(dtype, rows):
    value = torch.randint(-100, 100, (16,)).to(dtype)[1:].view(3, 5)[:rows]
    flat = FlatValue([(3, 5), (rows, 5)], dtype, False)
    sent, described = flat.pack(value), flat.described
    assert (sent.shape, sent.dtype) == (described.shape, described.dtype)
    received = sent.clone().requires_grad_()
    torch.testing.assert_close(flat.unpack(received, 1), value, rtol=0, atol=0)
    assert not received.grad.any()
