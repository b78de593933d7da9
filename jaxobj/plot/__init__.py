"""Pictures of losses, training and uncertainty. Each takes an optional matplotlib `ax` and returns it."""

from jaxobj.plot.estimates import coefficients
from jaxobj.plot.predictions import prediction, reliability
from jaxobj.plot.strengths import cross_validation, path
from jaxobj.plot.training import history, losses

__all__ = ["coefficients", "cross_validation", "history", "losses", "path", "prediction", "reliability"]
