"""Few-shot adaptation by subspace gradient descent: θ ← θ − lr · V diag(w) Vᵀ g.

`finetune` and `Subspace.from_deltas` learn where tasks differ. `tune` and `adapt`, or `solve`, then
fit many new tasks at once, and `SubGD` fits one in a loop of your own. docs/guide.md walks through
that, and docs/interface.md lists every name.
"""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

from .extras import needing

__version__ = "0.2.0"

# In a checkout, subgd_fast.triton is kernels/triton. A wheel has it inside the package.
_ROOT = os.path.dirname(__path__[0])
if os.path.isfile(os.path.join(_ROOT, "kernels", "triton", "operands.py")):
    __path__.append(os.path.join(_ROOT, "kernels"))

if TYPE_CHECKING:
    from .diagnosis.diagnosing import diagnose as diagnose
    from .diagnosis.verdict import Diagnosis as Diagnosis
    from .errors import BackendError as BackendError
    from .errors import InputError as InputError
    from .errors import RankError as RankError
    from .errors import SubGDError as SubGDError
    from .errors import SubGDWarning as SubGDWarning
    from .fleet.adaptation import adapt as adapt
    from .fleet.adaptation import finetune as finetune
    from .fleet.learning import learn_subspace as learn_subspace
    from .fleet.task_models import TaskModels as TaskModels
    from .fleet.tuning import Tuning as Tuning
    from .fleet.tuning import tune as tune
    from .meta.jacobian_regression import LinearizedModels as LinearizedModels
    from .meta.jacobian_regression import jacobian_regression as jacobian_regression
    from .meta.maml import maml as maml
    from .meta.meta_curvature import meta_curvature as meta_curvature
    from .meta.meta_sgd import meta_sgd as meta_sgd
    from .meta.mt_net import mt_net as mt_net
    from .meta.reptile import reptile as reptile
    from .meta.training import MetaLearned as MetaLearned
    from .models import EulerStateSpace as EulerStateSpace
    from .optim.functional import precondition_fn as precondition_fn
    from .optim.preconditioned import Preconditioned as Preconditioned
    from .optim.subadam import SubAdam as SubAdam
    from .optim.subgd import SubGD as SubGD
    from .posterior.solved import SolvedModels as SolvedModels
    from .posterior.solving import solve as solve
    from .preconditioners.base import Preconditioner as Preconditioner
    from .preconditioners.blend import Blend as Blend
    from .preconditioners.diagonal import Diagonal as Diagonal
    from .preconditioners.per_tensor import PerTensorSubspace as PerTensorSubspace
    from .prior.learning import LearnedPrior as LearnedPrior
    from .prior.learning import learn_prior as learn_prior
    from .representation.head_models import HeadModels as HeadModels
    from .representation.heads import fit_heads as fit_heads
    from .representation.learned import Representation as Representation
    from .representation.learning import learn_representation as learn_representation
    from .representation.measures import head_coverage as head_coverage
    from .representation.measures import head_diversity as head_diversity
    from .representation.refining import refine as refine
    from .representation.refining import tune_refinement as tune_refinement
    from .subspace.extraction import Extraction as Extraction
    from .subspace.sketch import Sketch as Sketch
    from .subspace.stored import StoredSubspace as StoredSubspace
    from .subspace.subspace import Subspace as Subspace
    from .tables.estimator import FewShotRegressor as FewShotRegressor
    from .tasks.episodes import make_episodes as make_episodes

# Imported on first use, so that the command line answers without waiting for torch.
_MODULE_OF = {
    "BackendError": "errors",
    "Blend": "preconditioners.blend",
    "Diagnosis": "diagnosis.verdict",
    "Diagonal": "preconditioners.diagonal",
    "EulerStateSpace": "models",
    "Extraction": "subspace.extraction",
    "FewShotRegressor": "tables.estimator",
    "HeadModels": "representation.head_models",
    "InputError": "errors",
    "LearnedPrior": "prior.learning",
    "LinearizedModels": "meta.jacobian_regression",
    "MetaLearned": "meta.training",
    "PerTensorSubspace": "preconditioners.per_tensor",
    "Preconditioned": "optim.preconditioned",
    "Preconditioner": "preconditioners.base",
    "RankError": "errors",
    "Representation": "representation.learned",
    "Sketch": "subspace.sketch",
    "SolvedModels": "posterior.solved",
    "StoredSubspace": "subspace.stored",
    "SubAdam": "optim.subadam",
    "SubGD": "optim.subgd",
    "SubGDError": "errors",
    "SubGDWarning": "errors",
    "Subspace": "subspace.subspace",
    "TaskModels": "fleet.task_models",
    "Tuning": "fleet.tuning",
    "adapt": "fleet.adaptation",
    "diagnose": "diagnosis.diagnosing",
    "finetune": "fleet.adaptation",
    "fit_heads": "representation.heads",
    "head_coverage": "representation.measures",
    "head_diversity": "representation.measures",
    "jacobian_regression": "meta.jacobian_regression",
    "learn_prior": "prior.learning",
    "learn_representation": "representation.learning",
    "learn_subspace": "fleet.learning",
    "make_episodes": "tasks.episodes",
    "maml": "meta.maml",
    "meta_curvature": "meta.meta_curvature",
    "meta_sgd": "meta.meta_sgd",
    "mt_net": "meta.mt_net",
    "precondition_fn": "optim.functional",
    "refine": "representation.refining",
    "reptile": "meta.reptile",
    "solve": "posterior.solving",
    "tune": "fleet.tuning",
    "tune_refinement": "representation.refining",
}
# `import *` must work without the extras, so it leaves these out.
_EXTRA_OF = {"FewShotRegressor": "tables"}
__all__ = [name for name in _MODULE_OF if name not in _EXTRA_OF]


def __getattr__(name: str) -> Any:
    if name not in _MODULE_OF:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    with needing(_EXTRA_OF.get(name)):
        globals()[name] = getattr(import_module(f".{_MODULE_OF[name]}", __name__), name)
    return globals()[name]


def __dir__() -> list[str]:
    return sorted([*__all__, *(name for name in globals() if name.startswith("__"))])
