"""Figures as data. A record stores them, and its report draws them with none of the finding's code."""

from typing import Annotated, Self

from pydantic import Field, model_validator

from circuit_claims.spec.constructed import Constructed

Label = Annotated[str, Field(coerce_numbers_to_str=True)]


def _check_shape(rows: tuple[tuple[object, ...], ...], width: int) -> None:
    if any(len(row) != width for row in rows):
        raise ValueError(f"each row needs {width} values, one for each column")


class _Chart(Constructed):
    caption: str
    claims: tuple[str, ...] = ()
    """For a finding's figure, the claims that it stands beside. One that a case shows is beside that case's."""


class Heatmap(_Chart):
    rows: tuple[Label, ...] = Field(min_length=1)
    columns: tuple[Label, ...] = Field(min_length=1)
    values: tuple[tuple[float, ...], ...]
    row_title: str = ""
    column_title: str = ""

    @model_validator(mode="after")
    def _rectangular(self) -> Self:
        if len(self.values) != len(self.rows):
            raise ValueError(f"values needs {len(self.rows)} rows, one for each label")
        _check_shape(self.values, len(self.columns))
        return self


class Table(_Chart):
    columns: tuple[Label, ...] = Field(min_length=1)
    cells: tuple[tuple[str | int | float | None, ...], ...]

    @model_validator(mode="after")
    def _rectangular(self) -> Self:
        _check_shape(self.cells, len(self.columns))
        return self


Chart = Heatmap | Table
