import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import pyro_amortize as pa

FRAME = pd.DataFrame(
    {
        "subject": ["b", "a", "b", "c", "a"],
        "visit": [1, 1, 2, 1, 1],
        "level": [0.5, 1.0, 2.0, 3.0, 4.0],
        "said": [0, 1, 1, 0, 1],
    }
)


@given(st.lists(st.integers(0, 4), min_size=1, max_size=20), st.sampled_from([int, str, "category", "Int64"]))
def test_each_unit_gets_its_own_rows_in_order(units, dtype):
    frame = pd.DataFrame({"unit": units, "row": range(len(units))}, index=[7] * len(units))
    found = pa.split(frame.astype({"unit": dtype}), by="unit", row="row")
    assert [int(label) for label in found] == sorted(set(units))
    for label, arguments in found.items():
        assert arguments.kwargs["row"].tolist() == [i for i, unit in enumerate(units) if unit == int(label)]


def test_several_keys_an_index_level_and_a_matrix():
    found = pa.split(FRAME.set_index("subject"), by=["subject", "visit"], X=["level", "said"], y="said")
    assert list(found) == [("a", 1), ("b", 1), ("b", 2), ("c", 1)]
    torch.testing.assert_close(found["a", 1].kwargs["X"], torch.tensor([[1.0, 1.0], [4.0, 1.0]]))
    torch.testing.assert_close(found["c", 1].kwargs["y"], torch.tensor([0]))


def test_a_category_with_no_rows_is_no_unit():
    frame = FRAME.astype({"subject": pd.CategoricalDtype(["c", "none", "b", "a"])})
    assert list(pa.split(frame, by="subject", y="said")) == ["c", "b", "a"]


@pytest.mark.parametrize(
    ("column", "expected"),
    [
        (pd.array([1, 2], "Int64"), torch.tensor([1, 2])),
        (pd.array([1, None], "Int64"), torch.tensor([1, torch.nan])),
        (pd.array([0.5, None], "Float64"), torch.tensor([0.5, torch.nan])),
        (pd.array([True, False], "boolean"), torch.tensor([True, False])),
        (np.array([1, 2.5], object), torch.tensor([1, 2.5])),
        (np.array([1, 200], np.uint8), torch.tensor([1, 200])),
        (pd.Categorical(["yes", "no"]), torch.tensor([1, 0])),
        (pd.Categorical([10, 30]), torch.tensor([10, 30])),
        ([1.7e9, 1.7e9 + 1.5], torch.tensor([1.7e9, 1.7e9 + 1.5], dtype=torch.float64)),
    ],
)
def test_columns_keep_their_values(column, expected):
    found = pa.split(pd.DataFrame({"unit": 0, "y": column}), by="unit", y="y")[0].kwargs["y"]
    torch.testing.assert_close(found, expected, equal_nan=True, rtol=0, atol=0)


def test_with_no_columns_the_unit_s_frame_is_the_argument():
    (frame,) = pa.split(FRAME.convert_dtypes(), by="subject")["b"].args
    assert frame.index.tolist() == [0, 2] and frame["subject"].tolist() == ["b", "b"]
    torch.testing.assert_close(torch.tensor(frame["level"].to_numpy()), torch.tensor([0.5, 2.0]))


@pytest.mark.parametrize(
    ("frame", "options", "message"),
    [
        (FRAME, {"y": "Said"}, r"no column 'Said'. The columns are \['subject', 'visit', 'level', 'said'\]"),
        (FRAME, {"by": "person"}, "no column 'person'"),
        (FRAME, {"y": "subject"}, "'subject' holds string values"),
        (FRAME, {"y": []}, "empty"),
        (FRAME.assign(subject=["a", None, "b", "b", "b"]), {}, "'subject' names no unit in 1 rows"),
        (FRAME.rename(columns={"level": "said"}), {"y": "said"}, "Several columns"),
    ],
)
def test_a_table_that_cannot_be_split_says_why(frame, options, message):
    with pytest.raises(pa.DataError, match=message):
        pa.split(frame, **{"by": "subject"} | options)


@pytest.mark.parametrize(
    "values, dtype",
    [
        (1.7e9 + np.random.default_rng(0).uniform(0, 3e7, 400), torch.float64),
        (2.46e6 + np.arange(400) * 1.7, torch.float64),
        (np.repeat([1e4, 9e5], 200) + np.tile(np.arange(200) / 100, 2), torch.float64),
        (np.random.default_rng(0).normal(300, 1, 400), torch.float32),
        (np.random.default_rng(0).lognormal(20, 2, 400), torch.float32),
        (np.repeat([0.1, 0.3], 200), torch.float32),
    ],
)
def test_times_keep_their_steps_and_ordinary_columns_get_the_default_dtype(values, dtype):
    frame = pd.DataFrame({"unit": np.repeat(["a", "b"], 200), "t": values})
    assert pa.split(frame, by="unit", t="t")["b"].kwargs["t"].dtype == dtype
