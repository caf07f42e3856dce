"""LMS on the rows of a table: how fast its error falls, and where it levels off.

    python models/table_regression.py [FILE --target COLUMN] [--rate A] [--steps N]

FILE is UTF-8 text with a header line, and commas, semicolons or tabs between cells. Its numeric
columns are standardised, and the target is regressed on the others. Without FILE, a table is
generated.
"""

import argparse
import csv
import itertools
import re
import sys
import warnings
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import xarray as xr

import masterflow as mf

LOOKS_NUMERIC = (
    r"\W{0,3}\d[\d\s.,'\u2019]*(?:[eE][-+]?\d+)?\s*(?:\W{1,2}|[a-zA-Z]{1,3})?"  # 1,5  $3  4 kg
)


def generated_table(rows: int = 200) -> pd.DataFrame:
    """Three correlated inputs, and a target ``y`` that is a noisy sum of them."""
    rng = np.random.default_rng(0)
    inputs = rng.normal(size=(rows, 3)) + 0.7 * rng.normal(size=(rows, 1))
    target = inputs @ [1.0, -0.5, 0.25] + 0.4 * rng.normal(size=rows)
    return pd.DataFrame(inputs, columns=["x0", "x1", "x2"]).assign(y=target)


def column_named(target: str, names: Any) -> str:
    """The column that is meant, in whatever letter case it was typed."""
    alike = [name for name in names if name.casefold() == target.casefold()]
    if target not in alike and len(alike) > 1:
        raise ValueError(f"The columns {alike} differ only in letter case; type one exactly.")
    return target if target in alike or not alike else alike[0]


def require_header_first(path: str, target: str) -> None:
    """Raise ValueError if the target's name first appears below the first line."""
    with open(path, encoding="utf-8-sig") as file:
        lines = [line.strip() for line in itertools.islice(file, 50)]
    cell = re.compile(rf"(^|[,;\t])[\s\"']*{re.escape(target)}[\s\"']*($|[,;\t])", re.IGNORECASE)
    header = next((k for k, line in enumerate(lines) if cell.search(line)), 0)
    if above := [line for line in lines[:header] if line]:
        raise ValueError(
            f"In {path} the header seems to be line {header + 1}, under {above[0][:60]!r}. Delete "
            "the lines above it, such as a title or a sep= line."
        )


def read_table(path: str, target: str) -> pd.DataFrame:
    """The numeric columns of a file. Raises ValueError with one line that names any fault."""
    try:
        require_header_first(path, target)
        with warnings.catch_warnings(action="error", category=pd.errors.ParserWarning):
            cells = pd.read_csv(
                path,
                sep=None,
                engine="python",
                encoding="utf-8-sig",
                dtype=str,
                keep_default_na=False,
                index_col=False,
            )
    except UnicodeError as error:
        raise ValueError(f"{path} is not UTF-8 text; save it as 'CSV UTF-8'.") from error
    except (OSError, ValueError, csv.Error, pd.errors.ParserWarning) as error:
        raise ValueError(f"Cannot read {path} as a table under one header line: {error}") from error
    cells = cells.fillna("").map(str.strip).rename(columns=str.strip)
    cells = cells[(cells != "").any(axis=1)]
    if (target := column_named(target, cells)) not in cells:
        raise ValueError(f"{path} has no column {target!r}; its first line names {list(cells)}.")
    columns = {}
    for name, text in cells.items():
        numbers = pd.to_numeric(text, errors="coerce").astype(float)
        is_numeric = (numbers.notna() | text.str.fullmatch(LOOKS_NUMERIC))[text != ""]
        if name != target and (str(name).startswith("Unnamed:") or is_numeric.mean() < 0.5):
            print(f"Left out {name!r}: it is not a named column of numbers.")
            continue
        if len(bad := text[~np.isfinite(numbers)]):
            found = f"the text {bad.iloc[0]!r}" if bad.iloc[0] else "an empty cell"
            raise ValueError(
                f"Column {name!r} has {found} in data row {bad.index[0] + 1}; it needs a plain "
                "number, such as -1234.5."
            )
        if name in columns:
            raise ValueError(f"Two columns are named {name!r}; rename one.")
        columns[name] = numbers
    return pd.DataFrame(columns)


def build(
    table: pd.DataFrame | None = None, target: str = "y", rate: float | None = None
) -> mf.Ensemble:
    """LMS from zero weights. The default gain is 0.05 over the inputs' total power."""
    table = generated_table() if table is None else table
    table = table.loc[:, table.nunique() > 1]
    if target not in table or table.shape[1] < 2:
        raise ValueError(
            f"The target {target!r} and at least one other column must hold numbers that vary; "
            f"those that do are {list(table)}."
        )
    standard = (table - table.mean()) / table.std(ddof=0)
    inputs = standard.drop(columns=target)
    return mf.Ensemble(
        mf.rules.lms,
        mf.Empirical({"x": inputs.to_numpy(), "y": standard[target]}),
        mf.Constant(0.05 / inputs.shape[1] if rate is None else rate),
        initial=np.zeros(inputs.shape[1]),
        dims="feature",
        coords={"feature": inputs.columns},
    )


def rows_of(model: mf.Ensemble) -> Any:
    """The standardised table, with the target last."""
    assert isinstance(model.data, mf.Empirical)
    return np.column_stack([model.data.table["x"], model.data.table["y"]])


def study(model: mf.Ensemble, steps: int, members: int = 10_000) -> xr.Dataset:
    """The weights, and their mean square error over the table, by three propagators."""
    rows = rows_of(model)
    root = np.linalg.qr(rows, mode="r") / np.sqrt(len(rows))  # the same error, from far fewer rows
    with warnings.catch_warnings():
        # The simulation beside them shows how far the two theories are off.
        warnings.filterwarnings("ignore", ".*: uncertain", mf.AccuracyWarning)
        return mf.compare(
            model.evolve,
            [mf.MonteCarlo(members=members, seed=0), mf.PerturbativeOU(), mf.FluidLimit()],
            steps=np.unique(np.linspace(0, steps, 501).round()),
            observe={"error": lambda w: np.sum((root[:, :-1] @ w - root[:, -1]) ** 2)},
        )


def exact_moments(model: mf.Ensemble, steps: int) -> tuple[Any, Any]:
    """The weights' mean and variance. LMS is linear in z = (w, -1), so E z z' closes on itself."""
    rows = rows_of(model)
    kicks = model.schedule.rate * np.column_stack([rows[:, :-1], np.zeros(len(rows))])
    second = np.diag(np.append(np.zeros(rows.shape[1] - 1), 1.0))
    with np.errstate(all="ignore"):
        for _ in range(steps):  # z <- z - kick (row . z)
            pull = rows @ second
            cross, square = kicks.T @ pull, (kicks.T * np.vecdot(pull, rows)) @ kicks
            second = second + (square - cross - cross.T) / len(rows)
            second = (second + second.T) / 2
        return -second[-1, :-1], second.diagonal()[:-1] - second[-1, :-1] ** 2


def report(model: mf.Ensemble, result: xr.Dataset) -> None:
    """Print prediction beside simulation."""
    last, rows = result.isel(step=-1), rows_of(model)
    simulated = last.sel(propagator="MonteCarlo")
    some = result.isel(step=np.unique(np.linspace(0, result.sizes["step"] - 1, 11).astype(int)))
    errors = some.error_mean.to_pandas().T
    errors.insert(1, "+-", some.error_mean_stderr.sel(propagator="MonteCarlo").values)
    best = np.linalg.lstsq(rows[:, :-1], rows[:, -1])[0]
    mean, variance = exact_moments(model, int(last.step))
    weights = {
        "least squares": best,
        "exact mean": mean,
        "simulated mean": simulated.w_mean,
        "+-": simulated.w_mean_stderr,
        "exact variance": variance,
        "simulated variance": simulated.w_variance,
        "Gaussian variance": last.w_variance.sel(propagator="PerturbativeOU"),
    }
    print(f"LMS on {len(rows)} rows at gain {model.schedule.rate:.4g}.\n")
    print("Mean square error of the standardised target, simulated and predicted:")
    print(errors.rename_axis(columns=None).to_string(float_format="{:.5g}".format))
    print(f"Least squares reaches {np.mean((rows[:, :-1] @ best - rows[:, -1]) ** 2):.5g}.\n")
    print(f"Weights at step {int(last.step)}:")
    print(
        pd.DataFrame(weights, index=result.feature.values).to_string(float_format="{:.4g}".format)
    )


def main(arguments: list[str] | None = None) -> None:
    """Run the study from the command line."""
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("file", nargs="?", metavar="FILE")
    parser.add_argument("--target", metavar="COLUMN", help="the column to predict")
    parser.add_argument("--rate", type=float, metavar="A", help="the gain (default: 0.05 / inputs)")
    parser.add_argument("--steps", type=int, default=500, metavar="N", help="default: 500")
    parser.add_argument("--picture", default="table_regression.png", help="default: %(default)s")
    options = parser.parse_args(arguments)
    try:
        if options.file and options.target is None:
            raise ValueError("Name the column to predict with --target COLUMN.")
        if options.steps < 1:
            raise ValueError(f"--steps must be at least 1; got {options.steps}.")
        target = "y" if options.target is None else options.target
        table = read_table(options.file, target) if options.file else generated_table()
        target = column_named(target, table)
        for name in table.columns[table.nunique() == 1].drop(target, errors="ignore"):
            print(f"Left out {name!r}: it is constant.")
        model = build(table, target, options.rate)
        result = study(model, options.steps)
        report(model, result)
        axes = mf.plot.learning_curve(result, "error")
        axes.set_title(f"LMS for {target} at gain {model.schedule.rate:.4g}", parse_math=False)
        axes.set_ylabel("mean square error (standardised)")
        plt.savefig(options.picture, dpi=120)
        plt.close()
    except (OSError, ValueError, mf.MasterflowError) as error:
        sys.exit(f"error: {' '.join(str(error).split())}")
    print(f"\nSaved the learning curves as {options.picture}.")


if __name__ == "__main__":
    main()
