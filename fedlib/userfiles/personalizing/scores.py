"""How good each client's model is on its test samples, beside the least that is of any use."""

from collections.abc import Iterable, Sequence

import numpy as np
import pandas as pd
from scipy.stats import binomtest
from sklearn.metrics import roc_auc_score

from fedlib.data import Split
from fedlib.data.sources.samples import Samples


def report(
    probabilities: Sequence[np.ndarray], samples: Samples, splits: Sequence[Split]
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """The tables of clients.csv and predictions.csv, from each client's test probabilities."""
    table = pd.DataFrame(
        {"client": name, **_scores(p, samples, split)}
        for name, p, split in zip(samples.client_names, probabilities, splits, strict=True)
    )
    test = np.concatenate([split.test for split in splits])
    known = {
        "client": table["client"].repeat(table["n_test"]).to_numpy(),
        **{unit: places[test] for unit, places in samples.places.items()},
        "label": np.array(samples.class_names, object)[samples.y[test]],
    }
    answers = prediction_table(np.concatenate(probabilities), samples.class_names)
    return table, pd.DataFrame(known).join(answers).iloc[test.argsort()].reset_index(drop=True)


def _scores(probabilities: np.ndarray, samples: Samples, split: Split) -> dict[str, float]:
    y, truth = samples.y, samples.y[split.test]
    right, present = probabilities.argmax(axis=1) == truth, np.unique(truth)
    ranked = len(present) > 1 and np.isfinite(probabilities).all()
    auc = np.nan
    if ranked:
        auc = np.mean([roc_auc_score(truth == c, probabilities[:, c]) for c in present])
    # One subject's rows are not independent trials, so each subject counts once.
    subjects = len(truth if samples.subject is None else set(samples.subject[split.test]))
    low, high = binomtest(round(right.mean() * subjects), subjects).proportion_ci(method="wilson")
    return {
        "n_train": len(split.train),
        "n_test": len(truth),
        "accuracy": right.mean(),
        "majority": np.mean(truth == np.bincount(y[split.train]).argmax()),
        "balanced_accuracy": np.mean([right[truth == c].mean() for c in present]),
        "auc": auc,
        "accuracy_low": low,
        "accuracy_high": high,
    }


def prediction_table(probabilities: np.ndarray, classes: Sequence[str]) -> pd.DataFrame:
    """Each sample's likeliest class, and then a probability for each."""
    table = pd.DataFrame(probabilities, columns=[f"p_{name}" for name in classes])
    table.insert(0, "prediction", np.array(classes, object)[probabilities.argmax(axis=1)])
    return table


def cautions(table: pd.DataFrame) -> list[str]:
    """A sentence for the clients whose model is no better than `majority`, or not clearly."""
    useless = table["accuracy"] <= table["majority"]
    unclear = ~useless & (table["accuracy_low"] <= table["majority"])
    return [
        f"For {client_list(np.flatnonzero(which), table['client'].tolist())}, the model is "
        f"{verdict} than always answering the commonest class (see majority and auc)"
        for which, verdict in ((useless, "no better"), (unclear, "not clearly better"))
        if which.any()
    ]


def unlearnt_classes(
    predictions: pd.DataFrame, samples: Samples, splits: Sequence[Split]
) -> str | None:
    """A note if models mostly miss a class that their own client's training samples lack."""
    names = np.array(samples.class_names)
    seen = {
        c: set(names[samples.y[s.train]]) for c, s in zip(samples.client_names, splits, strict=True)
    }
    right = predictions["prediction"] == predictions["label"]
    recalls = right.groupby([predictions["client"], predictions["label"]]).mean()
    missed = [
        f"{label!r} at {client!r} (recall {recall:.2f})"
        for (client, label), recall in recalls.items()
        if label not in seen[client] and recall < 0.8
    ]
    if not missed:
        return None
    listed = ", ".join(missed[:10])
    if len(missed) > 10:
        listed += f" and {len(missed) - 10:,} more"
    note = f"Models miss classes that their client's training samples lack: {listed}."
    return f"{note} --method fedavg gives all clients every class."


def client_list(clients: Iterable[int], names: Sequence[str]) -> str:
    """Some clients in words, such as "clients 'north', 'west'"."""
    chosen = [repr(names[client]) for client in sorted(clients)]
    more = f" and {len(chosen) - 100:,} more" if len(chosen) > 100 else ""
    return f"client{'s' if len(chosen) > 1 else ''} {', '.join(chosen[:100])}{more}"
