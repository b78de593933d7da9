"""Any model, any loss and an L1/L2 penalty as one pure `(params, batch) -> scalar`."""

from jaxobj.losses.binary import binary_cross_entropy, binary_focal, hinge, multilabel_cross_entropy
from jaxobj.losses.location_scale import gaussian_crps, gaussian_mixture_nll, gaussian_nll, laplace_nll, student_t_nll
from jaxobj.losses.log_link import gamma_nll, negative_binomial_nll, poisson_nll, tweedie_deviance
from jaxobj.losses.multiclass import brier, cross_entropy, focal, joint_nll, kl_divergence_from_logits, log_posterior, multiclass_hinge
from jaxobj.losses.regression import absolute_error, huber, log_cosh, pinball, squared_error
from jaxobj.objectives.batch import Batch
from jaxobj.objectives.objective import Objective, Terms, chunked, objective, penalized
from jaxobj.penalties.penalty import Penalty, elastic_net, group_lasso, l1, l2
from jaxobj.penalties.weights import weights
from jaxobj.reduction.linear_head import LinearHead
from jaxobj.reduction.reduce import reduce_loss
from jaxobj.uncertainty.entropies import entropy, gaussian_entropy, multilabel_entropy
