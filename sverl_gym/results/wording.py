"""An explanation in plain words: the question, the table, the two ends, and how far to trust it."""

from collections.abc import Iterator, Mapping
from itertools import repeat, zip_longest

import numpy as np

from sverl_gym.results.ranking import rank
from sverl_gym.results.summary import NumberFormat, Summary, Table, amount, count, listing
from sverl_gym.results.uncertainty import critical_value
from sverl_gym.shapley.estimates import shows_no_error
lazy from sverl_gym.results.explanation import Explanation

ACTION_TAKEN = "the action taken"
MOST_ROWS = 20
MOST_PAIRS = 8
OUTPUTS_A_TABLE = 4
MOST_OUTPUTS = 8

_TYPICAL = "at a typical visited state"
_MAIN_ERRORS = {
    "sampling": "Most of the error comes from sampling; raise `budget` (and lower `tolerance`) to reduce it.",
    "fitting": "Most of the error comes from the visited states and the fit to them; raise `n_states` to reduce it.",
}


def describe(result: Explanation) -> Summary:
    shown = result.focused()
    blocks = _values(shown)
    if result.at_states:
        sample = result.at_states.focused()
        blocks = [
            f"At each state, a feature has a share of {quantity(sample)}. Over {count(len(sample), 'state')} "
            "drawn from those that the agent meets, the mean size of its share is:",
            *(_tables_by_output(sample) if sample.output_names else [_table(sample)]),
            "With their signs, the values largely cancel over the states:",
            *blocks[1:],
        ]
    elif result.kind in ("policy", "value", "q") and _place(result) == _TYPICAL:
        blocks.append("Averaged over the visited states, such values cancel. Pass a state, or use `explain_many`.")
    if (whole := result.diagnostics.get("episode_return")) is not None:
        blocks.append(
            "These returns count from a typical moment of an episode. A whole episode earns "
            f'{amount(whole, result.diagnostics.get("episode_stderr", 0.0))}; start="initial" shares that out instead.'
        )
    found = list(details(result))
    if "title" in result.settings:
        return Summary(question(result), _tables_by_output(shown) if shown.output_names else [_table(shown)], found)
    if wider := result.wider:
        horizon = wider.settings.get("horizon")
        counted = f", in the return of the next {horizon} steps" if horizon != result.settings.get("horizon") else ""
        blocks += [
            "No value differs from zero: the agent recovers from one blind step here. The shortest blind stretch found "
            f"to cost return is {wider.scope} steps. Over those steps (`result.wider`), the features are "
            f"worth{counted}:",
            *_values(wider.focused())[1:],
        ]
        found += [
            (f"{label} over {wider.scope} steps", text) for label, text in details(wider) if label == "What holds"
        ]
    elif result.kind == "performance" and result.scope != "global" and not result.significant().any():
        blocks.append(
            "No value differs from zero: no feature's effect can be measured over so few steps. Hide features "
            'for longer with `scope` (such as scope=20 or scope="global"), or shorten `horizon` to cut the noise.'
        )
    return Summary(question(result), blocks, found)


def _values(shown: Explanation) -> list[str | Table]:
    opening = f"Each value is a {_player(shown)}'s share of {quantity(shown)}."
    if shown.many:
        opening += " The table gives their mean size, without sign; `result[i]` is one state."
    if shown.output_names is None:
        return [opening, _table(shown), _ends(shown), *_pairs(shown)]
    return [opening, *_tables_by_output(shown)]


def stopped_note(sizes: Mapping[str, int] | None) -> str:
    """For a run that `max_seconds` cut short. With no `sizes`, it stopped in mid-round and cannot be repeated."""
    if sizes is None:
        return "The run was stopped part of the way, for lack of time. Asked again, an Explainer goes on from there."
    repeat = " and ".join(f"{name}={size}" for name, size in sizes.items())
    return f"`max_seconds` set the size of this run. To repeat it, pass {repeat}, with the same seed."


def alike_note(trials: int) -> str:
    """For rollouts that showed no spread. Three over their number is the 95% bound on what they could all miss."""
    return (
        f"The returns showed no spread in {trials:,} trials, so the error of the rollouts is unknown rather than zero. "
        f"An outcome rarer than 1 in {max(trials // 3, 1):,} could still be hiding, and would move the answer by its "
        "size times its chance."
    )


def question(result: Explanation) -> str:
    """The question that the explanation answers."""
    if "title" in result.settings:
        return str(result.settings["title"])
    place, chosen = _place(result), result.focused().outputs_chosen
    if result.kind == "performance":
        if result.scope == "global" and result.feature_values is None and not result.many:
            initial = result.settings.get("start") == "initial"
            return f"What is each feature worth {'over a whole episode' if initial else 'overall'}, in return?"
        if result.scope in ("local", None):
            return f"What is each feature worth {place}, in return?"
        span = "from then on" if result.scope == "global" else f"for the next {count(int(result.scope or 0), 'step')}"
        return f"Starting {place}, what is each feature worth {span}, in return?"
    if result.kind == "game":
        return "What does each player contribute to the game?"
    if result.kind == "value":
        return f"What makes the agent expect the return that it does {place}?"
    if len(chosen) == 2:
        return f"Why {_quoted(chosen[0])} rather than {_quoted(chosen[1])} {place}?"
    if result.kind == "policy" and result.action is not None and not result.many:
        return f"Why does the agent choose {_quoted(chosen[0])} {place}?"
    return f"What drives {quantity(result.focused())} {place}?"


def quantity(result: Explanation) -> str:
    """What the values are shares of, such as "the probability of 'left'"."""
    if "title" in result.settings:
        return "the comparison"
    if result.kind not in ("policy", "q", "game"):
        return "the expected return" if result.kind == "performance" else "the predicted return"
    names = [_quoted(name) for name in result.outputs_chosen]
    if result.kind == "game":
        return " minus ".join(names) or "the game's value"
    if result.settings.get("action_space") == "box":
        subject = " minus ".join(names) or "in each dimension"
        return f"the action {subject}" if result.kind == "policy" else f"the Q-value of {ACTION_TAKEN}"
    noun = "probability" if result.kind == "policy" else "Q-value"
    return f"the {noun} of {' minus that of '.join(names) or 'each action'}"


def details(result: Explanation) -> Iterator[tuple[str, str]]:
    """Labelled sentences on how the answer was reached, and how far to trust it."""
    settings, found = result.settings, result.diagnostics
    if "agent" in settings and "env" in settings:
        yield "Agent", f"{settings['agent']} on {settings['env']}."
    yield "Method", _method(result)
    if result.method == "amortised":
        size = found["relative_error"]
        yield (
            "Errors",
            f"They are the network's typical ones on held-out episodes, where its relative error is {size:.3g}.",
        )
    elif result.method != "exact":
        errors = ["Standard errors cover all that a new seed would change."]
        if "model_error" in found:
            errors.append("There was too little budget or time to measure the conditional's own error.")
        elif result.model_error.any():
            errors.append("Model errors show how far the conditional may have moved the values.")
        if found.get("stopped_by") == "model_error":
            errors.append("They are the larger, so sampling stopped where more would hardly narrow the intervals.")
        elif found.get("converged") is False and "alike_in" not in found and not result.wider:
            errors.append("The run stopped before it reached `tolerance`.")
        if found.get("stopped_by") != "model_error":
            errors.append(_MAIN_ERRORS.get(found.get("main_error", ""), ""))
        yield "Errors", " ".join(errors).strip()
        if settings.get("conditional") and "alike_in" not in found and (holds := _what_holds(result.focused())):
            yield "What holds", holds
    if settings.get("value_source"):
        yield "Values from", f"{settings['value_source'].rstrip('.')}."
    if constant := found.get("constant_features"):
        yield "Constant", f"{listing(constant, 8)}: given 0, not measured, for never changing in the states seen."
    if trials := found.get("alike_in"):
        yield "Rare outcomes", alike_note(trials)
    elif trials := found.get("ends_alike_in"):
        rarest = max(trials // 3, 1)
        yield (
            "Rare outcomes",
            f"A return shown without an error never varied. An outcome rarer than 1 in {rarest:,} could hide in it.",
        )
    for note in result.notes:
        yield "Note", note


def _what_holds(result: Explanation) -> str | None:
    """The conclusions that survive both errors."""
    if result.values.ndim > 1 or not result.significant().any():
        return None
    order, names = np.argsort(-np.abs(result.values), kind="stable"), result.feature_names
    sure = [names[index] for index in order if result.significant()[index]]
    text = f"Under both errors, {listing(sure, 6)} {'differs' if len(sure) == 1 else 'differ'} from zero"
    if len(order) < 2 or result.deviations is None:
        return f"{text}."
    lead = np.zeros(len(order))
    lead[order[:2]] = np.sign(result.values[order[:2]]) * [1, -1]
    error = np.hypot(np.linalg.norm(result.deviations @ lead), result.model_shift @ lead)
    first, second = names[order[0]], names[order[1]]
    if result.values @ lead > critical_value(freedom=result.degrees_of_freedom) * error:
        return f"{text}, and {first} counts most."
    return f"{text}. Whether {first} counts more than {second} is not settled."


def _method(result: Explanation) -> str:
    settings, cost = result.settings, result.cost
    parts = [result.method]
    if result.kind == "performance":
        scope = f"{result.scope}-step" if isinstance(result.scope, int) else result.scope or "local"
        parts = [f"{scope} SVERL-P", result.method]
    if result.method != "exact":
        parts += [f"{settings[key]} {key}" for key in ("conditional", "estimator") if settings.get(key)]
        parts += [f"seed {settings['seed']}"] if settings.get("seed") is not None else []
    parts += [f"gamma {settings['gamma']}"] if settings.get("gamma") not in (None, 1) else []
    spent = [count(int(cost[key]), key[:-1].replace("_", " ")) for key in ("env_steps", "evaluations") if cost.get(key)]
    spent = spent[:1] + ([f"{cost['seconds']:.1f} s"] if cost.get("seconds", 0) >= 0.05 else [])
    return ", ".join(parts) + (f"; {' in '.join(spent)}." if spent else ".")


def _player(result: Explanation) -> str:
    return "player" if result.kind == "game" and "env" not in result.settings else "feature"


def _quoted(name: str) -> str:
    return name if name == ACTION_TAKEN else f"'{name}'"


def _place(result: Explanation) -> str:
    if result.many:
        return f"at {count(len(result), 'state')}"
    if result.feature_values is not None:
        return "at this state"
    return "at an episode's first state" if result.settings.get("start") == "initial" else _TYPICAL


def _table(result: Explanation) -> Table:
    ranking = rank(result, MOST_ROWS)
    write = NumberFormat(ranking.values, ranking.stderr)
    sign = "" if result.many else "+"
    columns = {_player(result): ranking.names}
    if not result.many and result.feature_values is not None and not np.isnan(result.feature_values).all():
        columns["reading"] = ["" if np.isnan(x) else f"{x:z.4g}" for x in result.feature_values[ranking.features]]
    columns["mean |value|" if result.many else "value"] = [write(value, sign=sign) for value in ranking.values]
    if result.method != "exact":
        columns["std. error"] = ["" if np.isnan(error) else write.error(error) for error in ranking.stderr]
        if "alike_in" in result.diagnostics and shows_no_error(
            result.stderr, np.append(result.values, result.full_value)
        ):
            columns["std. error"] = ["unknown"] * len(ranking.stderr)
    if ranking.model_error.any():
        columns["model error"] = [write.error(error) for error in ranking.model_error]
    if result.effects is not None and not result.many:
        for label, name in (("loss if hidden alone", "loss_alone"), ("gain if seen alone", "gain_alone")):
            values, errors = getattr(result.effects, name), getattr(result.effects, f"{name}_stderr")
            columns[label] = [write(values[index], errors[index], sign) for index in ranking.features]
    return Table(list(columns), list(zip_longest(*columns.values(), fillvalue="")))


def _ends(result: Explanation) -> str:
    write = NumberFormat(result.base_value, result.full_value, digits=_digits_to_tell_apart(result))
    if result.many:
        none, every = (write(np.mean(value)) for value in (result.base_value, result.full_value))
        return f"On average over the states, {quantity(result)} is {none} with no feature seen and {every} with all."
    none, every = write(result.base_value, result.base_stderr), write(result.full_value, result.full_stderr)
    gap = write(result.full_value - result.base_value)
    if result.kind == "game":
        return f"With no player, {quantity(result)} is {none}; with all, {every}. The values add up to {gap}."
    when = ""
    if result.kind == "performance":
        spans: dict[object, str] = {"global": " at any step", "local": " at this state", None: " at this state"}
        when = spans.get(result.scope) or f" for the first {count(int(result.scope or 0), 'step')}"
    return (
        f"With no feature seen{when}, {quantity(result)} is {none}; with all seen, {every}. "
        f"The values add up to the difference, {gap}."
    )


def _digits_to_tell_apart(result: Explanation) -> int:
    """Enough digits for v(none) and v(all) to show two of their difference."""
    gap, size = np.abs(result.full_value - result.base_value).max(), np.abs(result.full_value).max()
    return max(4, 3 + int(np.log10(size / gap))) if 1e-6 * size < gap < size else 4


def _pairs(result: Explanation) -> list[str | Table]:
    if result.many or result.effects is None or result.effects.interactions is None:
        return []
    pairs = [pair for pair in result.pairs() if pair.relation != "unclear"]
    if not pairs:
        return ["No pair of features has an interaction that differs from zero."]
    write = NumberFormat([pair.value for pair in pairs])
    rows = [(f"{p.first} & {p.second}", write(p.value, p.stderr, "+"), p.relation) for p in pairs[:MOST_PAIRS]]
    more = f" These are the largest of {len(pairs)}; `.pairs()` lists all." if len(pairs) > MOST_PAIRS else ""
    return [
        f"Redundant features stand in for each other; complementary ones need each other.{more}",
        Table(("pair", "interaction", "relation"), rows),
    ]


def _tables_by_output(result: Explanation) -> list[str | Table]:
    names = result.output_names or ()
    ranking = rank(result, MOST_ROWS if len(names) <= OUTPUTS_A_TABLE else MOST_ROWS // 2)
    write = NumberFormat(ranking.values, result.base_value, result.full_value, digits=3)
    sign = "" if result.many else "+"
    rows = [(name, *numbers, sign) for name, *numbers in zip(ranking.names, ranking.values, ranking.error, strict=True)]
    if not result.many:
        rows.append(("(none seen)", result.base_value, result.base_stderr, ""))
        rows.append(("(all seen)", result.full_value, result.full_stderr, ""))
    blocks: list[str | Table] = []
    for first in range(0, min(len(names), MOST_OUTPUTS), OUTPUTS_A_TABLE):
        part = slice(first, first + OUTPUTS_A_TABLE)
        cells = [
            (name, *map(write, values[part], np.nan_to_num(errors[part]), repeat(sign)))
            for name, values, errors, sign in rows
        ]
        blocks.append(Table((_player(result), *names[part]), cells))
    advice = [] if result.many else ["In each column, the values add up to (all seen) minus (none seen)."]
    if len(names) > MOST_OUTPUTS:
        advice.append(f"Not shown: {listing(names[MOST_OUTPUTS:], 3)}.")
    effects = ", with its effects" if result.effects is not None and not result.many else ""
    return [*blocks, " ".join([*advice, f"`.for_action(name)` gives one column{effects}."])]
