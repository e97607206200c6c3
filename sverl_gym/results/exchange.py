"""Explanations in the formats of pandas and shap."""

from typing import Any

import numpy as np
lazy import pandas
lazy import shap

from sverl_gym.errors import SverlError
lazy from sverl_gym.results.explanation import Explanation


def to_frame(result: Explanation) -> pandas.DataFrame:
    levels: dict[str, Any] = {"state": range(len(result))} if result.many else {}
    levels["feature"] = result.feature_names
    if result.output_names is not None:
        levels["output"] = result.output_names
    low, high = result.interval()
    columns = {
        "value": result.values,
        "stderr": result.stderr,
        "model_error": result.model_error,
        "low": low,
        "high": high,
    }
    if result.feature_values is not None:
        readings = result.feature_values if result.output_names is None else result.feature_values[..., None]
        columns["reading"] = np.broadcast_to(readings, result.values.shape)
    if result.effects is not None:
        names = ("loss_alone", "loss_alone_stderr", "gain_alone", "gain_alone_stderr")
        columns |= {name: getattr(result.effects, name) for name in names}
    index = pandas.MultiIndex.from_product(list(levels.values()), names=list(levels))
    return pandas.DataFrame(
        {name: array.flatten() for name, array in columns.items()},
        index=index if index.nlevels > 1 else index.get_level_values(0),
    )


def to_shap(result: Explanation) -> shap.Explanation:
    try:
        build = shap.Explanation
    except ImportError as error:
        raise SverlError("to_shap() needs the shap package. Install it with `pip install shap`.") from error
    return build(
        values=result.values.copy(),
        base_values=np.array(result.base_value) if np.ndim(result.base_value) else result.base_value,
        data=None if result.feature_values is None else result.feature_values.copy(),
        feature_names=list(result.feature_names),
        output_names=None if result.output_names is None else list(result.output_names),
    )
