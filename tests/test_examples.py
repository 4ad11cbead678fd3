import pytest
import torch

from examples import epidemic
from examples.csv_files import read_table

ROWS = [f"2020-03-{day:02d},{10 * day * day}" for day in range(1, 17)]
HEADER = "date,cumulative_cases"


def read(tmp_path, lines, ending="\n", encoding="utf-8"):
    (tmp_path / "cases.csv").write_bytes(ending.join(lines).encode(encoding))
    return epidemic.read_cases(tmp_path / "cases.csv")


@pytest.mark.parametrize(
    "lines, options",
    [
        ([HEADER, *ROWS], {}),
        ([HEADER, *ROWS[::-1], ",", ""], {"ending": "\r\n", "encoding": "utf-8-sig"}),
        ([HEADER.replace(",", ", "), *(f"{row}.0 " for row in ROWS)], {}),
        ([line.replace(",", ";") for line in [HEADER.upper(), *ROWS]], {}),
        ([line.replace(",", "\t") for line in [HEADER, *ROWS[:-1], "2020-03-16,2.56E+03"]], {}),
    ],
)
def test_cases_are_read_as_daily_counts(tmp_path, lines, options):
    assert torch.equal(read(tmp_path, lines, **options), 10 * (2 * torch.arange(1.0, 15) + 1))


@pytest.mark.parametrize(
    "lines, cause",
    [
        (["day,total", *ROWS], r"must name date, cumulative_cases once each, but has \['day', 'total'\]"),
        ([HEADER, "01/03/2020,10", *ROWS[1:]], "'01/03/2020' is not written as YYYY-MM-DD"),
        ([HEADER, *ROWS[:-1], "2020-03-16,2.560"], "'2.560' is not a plain whole number"),
        ([HEADER, *ROWS[:5], *ROWS[6:]], "consecutive days"),
        ([HEADER, "2020-03-01,50", *ROWS[1:]], "falls on 2020-03-02"),
    ],
)
def test_a_file_that_cannot_be_read_rightly_says_why(tmp_path, lines, cause):
    with pytest.raises(ValueError, match=cause):
        read(tmp_path, lines)


def test_germanys_cases_are_read(reference_data):
    cases = epidemic.read_cases(reference_data / "covid_germany.csv")
    assert cases.shape == (14,) and (cases > 0).all()


def test_trials_are_read_with_their_subjects_names(tmp_path):
    path = tmp_path / "trials.csv"
    path.write_text("Subject;Level;SAID\n007;1.3E+02;1\nNA;-0.5;0\n;;\n")
    assert read_table(path, "subject", ["level", "said"]).to_numpy().tolist() == [
        ["007", 130, 1],
        ["NA", -0.5, 0],
    ]
    path.write_text("subject;level;said\na;0,5;1\n")
    with pytest.raises(ValueError, match="'0,5' is not a number"):
        read_table(path, "subject", ["level", "said"])


def test_missing_values_a_title_and_a_decimal_comma_are_left_to_pandas(tmp_path):
    path = tmp_path / "trials.csv"
    path.write_text("Study 1\nsubject;level;said\nNA;0,5;NA\nb;NaN;1\nb;-1,25;0\n")
    table = read_table(path, "subject", ["level", "said"], decimal=",", skiprows=1)
    assert table.fillna(-9).to_numpy().tolist() == [["NA", 0.5, -9], ["b", -9, 1], ["b", -1.25, 0]]
