"""The global random generators, and the functions that draw from them."""

import random
from types import BuiltinFunctionType, FunctionType, MethodType
from typing import Any

import numpy as np
import torch

TORCHS_DRAWS = (
    *("rand", "randn", "randint", "randperm", "rand_like", "randn_like", "randint_like", "normal"),
    *("bernoulli", "multinomial", "poisson", "binomial", "_standard_gamma", "_sample_dirichlet"),
    *("dropout", "manual_seed", "seed", "get_rng_state", "set_rng_state"),
)
TENSORS_DRAWS = (
    *("uniform_", "normal_", "random_", "bernoulli", "bernoulli_", "multinomial", "exponential_"),
    *("geometric_", "cauchy_", "log_normal_"),
)


def is_a_global_generator(value: Any) -> bool:
    return any(value is e for e in (random._inst, np.random.mtrand._rand, torch.default_generator))


def is_a_native_draw(value: Any) -> bool:
    kind = type(value)
    if kind is MethodType and type(value.__func__) is FunctionType:
        return False
    is_torchs = kind is BuiltinFunctionType and value.__module__ == "torch"
    if is_torchs and value.__name__ in TORCHS_DRAWS:
        return True
    return kind in (MethodType, BuiltinFunctionType) and is_a_global_generator(value.__self__)
