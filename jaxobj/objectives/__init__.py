"""Model, loss, reduction and penalty joined into `(params, batch) -> scalar`."""
