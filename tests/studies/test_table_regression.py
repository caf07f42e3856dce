import json

import numpy as np
import pandas as pd
import pytest
import table_regression as study

from support import assert_mean, assert_within_errors, simulation

CLEAN = "y,a,b\n1.5,2,3\n2,1,5\n4,7,-1\n0,3,2\n"


def test_simulation_agrees_with_all_sequences_of_rows_and_the_exact_recursion():
    model = study.build(study.generated_table(6), rate=0.1)
    rows, w = study.rows_of(model), np.zeros((1, 3))
    for _ in range(4):
        w = np.concatenate([w + 0.1 * np.outer(row[-1] - w @ row[:-1], row[:-1]) for row in rows])
    np.testing.assert_allclose(study.exact_moments(model, 4), [w.mean(axis=0), w.var(axis=0)])
    mean, variance = study.exact_moments(model, 60)
    run = model.evolve(
        simulation(50_000), steps=[60], observe={"square": lambda w: (w - mean) ** 2}
    )
    assert json.loads(run.runs)[0]["compiled"]
    assert_mean(run, "w", mean)
    assert_within_errors(run.w_variance, variance, run.square_mean_stderr)


def test_the_target_may_have_another_letter_case(tmp_path, capsys):
    (path := tmp_path / "table.csv").write_text(CLEAN)
    study.main([str(path), "--target", "Y", "--steps", "5", "--picture", str(tmp_path / "a.png")])
    assert "LMS on 4 rows" in capsys.readouterr().out
    with pytest.raises(ValueError, match="letter case"):
        study.column_named("ab", ["Ab", "AB"])


@pytest.mark.slow
def test_it_runs_without_a_file(tmp_path, capsys):
    study.main(["--steps", "50", "--picture", str(tmp_path / "curves.png")])
    assert "PerturbativeOU" in capsys.readouterr().out
    assert (tmp_path / "curves.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    "text",
    [
        CLEAN.replace(",", ";"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", ", "),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", ",\n"),
        "\ufeff" + CLEAN + "\n,,\n",
        ",y,a,b,town\n0,1.5,2,3,Pécs\n1,2,1,5,NA\n2,4,7,-1,Oslo\n3,0,3,2,\n",
    ],
)
def test_files_as_people_save_them(text, tmp_path):
    (path := tmp_path / "table.csv").write_bytes(text.encode())
    expected = pd.DataFrame({"y": [1.5, 2, 4, 0], "a": [2.0, 1, 7, 3], "b": [3.0, 5, -1, 2]})
    np.testing.assert_array_equal(table := study.read_table(path, "y"), expected)
    assert list(table) == list(expected)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (CLEAN.replace("y", "z"), r"no column 'y'.*\['z', 'a', 'b'\]"),
        ("Results of run 4\n" + CLEAN, "header seems to be line 2, under 'Results of run 4'"),
        ("sep=,\n" + CLEAN, "under 'sep=,'"),
        (CLEAN.replace("7", ""), "'a' has an empty cell in data row 3"),
        (CLEAN.replace("7", "n/a"), "'a' has the text 'n/a' in data row 3"),
        (CLEAN.replace("7", "inf"), "'a' has the text 'inf'"),
        (CLEAN.replace("7,-1", "7"), "'b' has an empty cell"),
        (CLEAN.replace("7", "7,7"), "Cannot read"),
        ("y;a;b\n1;2,5;1\n2;3,5;7\n", "'a' has the text '2,5'"),
        ("y,a\n1,1\n1,2\n", "numbers that vary"),
        ("y,a\n", "numbers that vary"),
        ("", "Cannot read"),
        (CLEAN.encode("utf-16"), "not UTF-8"),
        (None, "No such file"),
    ],
)
def test_a_bad_file_gets_one_line(content, cause, tmp_path):
    path = tmp_path / "table.csv"
    if content is not None:
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
    with pytest.raises(SystemExit, match=cause) as stop:
        study.main([str(path), "--target", "y"])
    assert "\n" not in str(stop.value)
