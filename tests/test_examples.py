import pytest
import torch

from examples import epidemic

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
    ],
)
def test_cases_are_read_as_daily_counts(tmp_path, lines, options):
    assert torch.equal(read(tmp_path, lines, **options), 10 * (2 * torch.arange(1.0, 15) + 1))


@pytest.mark.parametrize(
    "lines, cause",
    [
        ([line.replace(",", ";") for line in [HEADER, *ROWS]], "comma-separated"),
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
