"""The base of what users build in Python: edits, watches, requests and charts."""

from typing import TYPE_CHECKING, Any

from pydantic import ValidationError

from circuit_claims.errors import Invalid
from circuit_claims.files import Frozen, first_problem
from circuit_claims.spec.stored import plain


class Constructed(Frozen):
    """Calling the class takes numpy's and torch's values too, and explains a mistake in one line."""

    @classmethod
    def _as_typed(cls, fields: dict[str, Any]) -> dict[str, Any]:
        """For whatever means one thing in Python, and another in a stored file."""
        return fields

    if not TYPE_CHECKING:  # which works out a better signature from the fields

        def __init__(self, /, **fields):
            fields = self._as_typed(fields)
            try:
                try:
                    super().__init__(**fields)
                except ValidationError:  # converting everything first would slow the usual case
                    super().__init__(**plain(fields))
            except ValidationError as error:
                raise Invalid(f"{type(self).__name__}: {first_problem(error)}") from None

        __init__.__pydantic_base_init__ = True  # so that reading a file does not come through here
