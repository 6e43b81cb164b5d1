"""Everything private to torch that fxsplit relies on. ``fxsplit._compat.features`` says how a name is looked up."""
# ruff: noqa: F403

from fxsplit._compat.torch_private.autograd_engine import *
from fxsplit._compat.torch_private.dispatcher import *
from fxsplit._compat.torch_private.fake_tensors import *
from fxsplit._compat.torch_private.module_tables import *
from fxsplit._compat.torch_private.tensor_internals import *
from fxsplit._compat.torch_private.vendor_kernels import *
