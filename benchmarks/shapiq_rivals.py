"""shapiq's estimators as a server of JSON lines, since shapiq 1.8 needs a Python of its own (3.12 or later).

It first writes its estimators' names. For each job that it reads, it writes `{"coalitions": ...}` and reads their
values, as often as it needs, and then writes `{"values": ...}`.
"""

import json
import sys
import warnings
from typing import Any

import numpy as np
from shapiq.approximator import KernelSHAP, LeverageSHAP, OddSHAP, RegressionMSR

RIVALS = {
    "Kernel SHAP": [(KernelSHAP, {"pairing_trick": True})],
    "Leverage SHAP": [(LeverageSHAP, {})],
    "OddSHAP": [(OddSHAP, {"interaction_factor": factor, "tree_params": {"n_jobs": 1}}) for factor in (10, 5)],
    "Regression MSR": [
        (RegressionMSR, {"index": "SV"}),
        (RegressionMSR, {"index": "SV", "pairing_trick": False}),
        (RegressionMSR, {"index": "SV", "proxy_model": "lightgbm"}),
    ],
}


def send(message: Any) -> None:
    print("JSON", json.dumps(message), flush=True)


def game(coalitions: np.ndarray) -> np.ndarray:
    send({"coalitions": np.atleast_2d(coalitions).astype(int).tolist()})
    return np.array(json.loads(sys.stdin.readline()))


def main() -> None:
    warnings.simplefilter("ignore")
    send({name: len(settings) for name, settings in RIVALS.items()})
    while line := sys.stdin.readline():
        name, setting, n, budget, seed = json.loads(line)
        estimator, options = RIVALS[name][setting]
        found = estimator(n, random_state=seed, **options).approximate(budget, game)
        send({"values": [float(found[(player,)]) for player in range(n)]})


if __name__ == "__main__":
    main()
