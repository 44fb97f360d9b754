"""Each kind of basis against its dense matrix."""

import pytest
import torch

from subgd_fast.subspace.bases import Coordinates, JoinedBasis, MatrixBasis

from ..helpers import assert_near, mlp, random_space


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_products_and_their_independence_of_other_rows(dtype):
    space = random_space(mlp()).to("int8")
    V, layout, identity = space.basis().to(dtype), space.contents.layout, torch.eye(space.size)
    tiled, head = space.operator, Coordinates.of(layout, ["6.weight", "6.bias"])
    last = identity[:, -9:].to(dtype)
    for basis, dense in (
        (tiled, V),
        (MatrixBasis(V), V),
        (head, last),
        (Coordinates.of(layout), identity.to(dtype)),
        (JoinedBasis(head, tiled), torch.cat([last, V], dim=1)),
    ):
        c, g = torch.randn(33, basis.rank, dtype=dtype), torch.randn(33, basis.size, dtype=dtype)
        assert_near(basis.expand(c), c @ dense.T)
        assert_near(basis.project(g), g @ dense)
        assert basis.stored_form()["size"] == len(dense)
        if not isinstance(basis, MatrixBasis):
            assert torch.equal(basis.expand(c)[7:8], basis.expand(c[7:8]))
