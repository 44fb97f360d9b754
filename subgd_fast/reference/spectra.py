"""The form in which the ops on small least-squares systems hand on their decomposition."""

from typing import NamedTuple

from torch import Tensor


class Spectra(NamedTuple):
    """The eigenpairs of the smaller of J Jᵀ and Jᵀ J, which is k × k, for each of T tasks."""

    J: Tensor  # [T, m, r]
    s: Tensor  # [T, k]: eigenvalues in any order; 0 if mere rounding, and NaN unless J is finite
    vectors: Tensor  # [T, k, k]: an eigenvector in each row
