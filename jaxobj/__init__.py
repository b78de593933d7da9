"""Any model, any loss and an L1/L2 penalty as one pure `(params, batch) -> scalar`."""

from jaxobj.inference.covariance import covariance
from jaxobj.inference.result import Covariance
from jaxobj.losses.binary import binary_cross_entropy, binary_focal, hinge, multilabel_cross_entropy
from jaxobj.losses.censored import censored_nll
from jaxobj.losses.location_scale import gaussian_crps, gaussian_mixture_nll, gaussian_nll, laplace_nll, student_t_nll
from jaxobj.losses.log_link import gamma_nll, negative_binomial_nll, poisson_nll, tweedie_deviance
from jaxobj.losses.multiclass import (
    brier,
    cross_entropy,
    focal,
    joint_nll,
    kl_divergence_from_logits,
    log_posterior,
    multiclass_hinge,
)
from jaxobj.losses.ordinal import ordinal_nll
from jaxobj.losses.regression import absolute_error, huber, log_cosh, pinball, squared_error
from jaxobj.losses.zero_inflated import zero_inflated
from jaxobj.objectives.batch import Batch
from jaxobj.objectives.objective import Objective, Terms, chunked, objective, penalized
from jaxobj.penalties.makers import bounds, elastic_net, group_lasso, l1, l2
from jaxobj.penalties.penalty import Penalty
from jaxobj.penalties.weights import weights
from jaxobj.reduction.linear_head import LinearHead
from jaxobj.reduction.reduce import reduce_loss
from jaxobj.training.accumulate import AccumulateState, accumulate
from jaxobj.training.fit import STOP, Fit, NonFiniteLoss
from jaxobj.training.loop.fit import fit
from jaxobj.training.paths.path import Path, path
from jaxobj.training.paths.zeroing import zeroing_strength
from jaxobj.training.proximal import ProximalState, proximal
from jaxobj.training.solver.minimize import Solution, kkt_residual, minimize
from jaxobj.training.solver.restarts import Status
from jaxobj.uncertainty.accuracy import accuracy
from jaxobj.uncertainty.calibration import calibration_error, gaussian_coverage
from jaxobj.uncertainty.conformal import conformal_threshold
from jaxobj.uncertainty.ensembles import (
    Uncertainty,
    classification_uncertainty,
    multilabel_uncertainty,
    regression_uncertainty,
)
from jaxobj.uncertainty.entropies import entropy, gaussian_entropy, multilabel_entropy
from jaxobj.uncertainty.evaluate import Evaluation, evaluate
from jaxobj.validation.cross_validate import CrossValidation, cross_validate

__all__ = [
    "STOP",
    "AccumulateState",
    "Batch",
    "Covariance",
    "CrossValidation",
    "Evaluation",
    "Fit",
    "LinearHead",
    "NonFiniteLoss",
    "Objective",
    "Path",
    "Penalty",
    "ProximalState",
    "Solution",
    "Status",
    "Terms",
    "Uncertainty",
    "absolute_error",
    "accumulate",
    "accuracy",
    "binary_cross_entropy",
    "binary_focal",
    "bounds",
    "brier",
    "calibration_error",
    "censored_nll",
    "chunked",
    "classification_uncertainty",
    "conformal_threshold",
    "covariance",
    "cross_entropy",
    "cross_validate",
    "elastic_net",
    "entropy",
    "evaluate",
    "fit",
    "focal",
    "gamma_nll",
    "gaussian_coverage",
    "gaussian_crps",
    "gaussian_entropy",
    "gaussian_mixture_nll",
    "gaussian_nll",
    "group_lasso",
    "hinge",
    "huber",
    "joint_nll",
    "kkt_residual",
    "kl_divergence_from_logits",
    "l1",
    "l2",
    "laplace_nll",
    "log_cosh",
    "log_posterior",
    "minimize",
    "multiclass_hinge",
    "multilabel_cross_entropy",
    "multilabel_entropy",
    "multilabel_uncertainty",
    "negative_binomial_nll",
    "objective",
    "ordinal_nll",
    "path",
    "penalized",
    "pinball",
    "poisson_nll",
    "proximal",
    "reduce_loss",
    "regression_uncertainty",
    "squared_error",
    "student_t_nll",
    "tweedie_deviance",
    "weights",
    "zero_inflated",
    "zeroing_strength",
]
