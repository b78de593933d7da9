"""Time adelie on a problem in a file. It runs in adelie's own environment, which has no JAX: see bench/paths.py."""

import pickle
import sys
import time

import adelie as ad
import numpy as np
import scipy.sparse


def main(file: str) -> None:
    with open(file, "rb") as f:
        x, y, strengths, is_logistic, group_size = pickle.load(f)
    if isinstance(x, tuple):
        x = ad.matrix.sparse(scipy.sparse.csc_matrix(tuple(map(np.frombuffer, x[:3], "dii")), x[3]))
    else:
        x = np.frombuffer(x, float).reshape(len(y), -1, order="F").copy("F")
    y, groups = np.array(y), np.arange(0, x.shape[1], group_size)
    # adelie halves the squared error.
    strengths = np.array(strengths) / (1 if is_logistic else 2)
    for task in sys.stdin:
        start = time.perf_counter()
        glm = (ad.glm.binomial if is_logistic else ad.glm.gaussian)(y)
        options = dict(groups=groups, penalty=np.ones(len(groups)), early_exit=False, progress_bar=False)
        if task == "folds\n":
            ad.cv_grpnet(x, glm, min_ratio=0.01, lmda_path_size=len(strengths), n_folds=10, seed=0, **options)
        else:
            state = ad.grpnet(x, glm, lmda_path=strengths, **options)
        seconds = time.perf_counter() - start
        if task != "folds\n":
            np.savez(file, w=state.betas.toarray(), b=state.intercepts)
        print(seconds, flush=True)


if __name__ == "__main__":
    main(sys.argv[1])
